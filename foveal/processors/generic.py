"""The family of any other image-text model: its own processor, run on one image at a time."""

import math
import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from os.path import commonprefix
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from foveal.config.checkpoint import Checkpoint
from foveal.config.generic import (
    find_image_text,
    find_placeholder,
    read_image_token_ids,
    read_model_config,
    refusing,
    run_processor,
)
from foveal.errors import RequestError, brief, is_out_of_memory
from foveal.mm.decode import Pixels
from foveal.processors.base import VisionFamily, as_tensor, not_too_long, resized
from foveal.processors.generic_positions import RopeIndex
from foveal.protocol.prompt import Indices, PreparedImage, Tile

_LOW_DETAIL_TOKENS = 256
_MAX_SOURCE_PIXELS = 4096**2  # the most that any of transformers' processors keeps by default
_SMALLEST_SIDE = 32
# The options by which image processors are told not to cut an image into tiles.
_ONE_TILE = {"do_image_splitting": False, "crop_to_patches": False, "slice_mode": False}


class Generic(VisionFamily):
    title = "Generic"
    template = "missing"
    # Those that a test compares with transformers. Any other may be tried.
    model_types = (
        *("aria", "aya_vision", "cohere2_vision", "cohere_compass", "cosmos3_edge"),
        *("cosmos3_omni", "deepseek_ocr2", "deepseek_vl", "deepseek_vl_hybrid", "exaone4_5"),
        *("glm46v", "glm4v_moe", "glm_ocr", "glmga", "got_ocr2", "granite_docling"),
        *("hunyuan_vl", "hyperclovax_vision_v2", "janus", "kimi_k25", "lfm2_vl", "lfm3_vl"),
        *("lighton_ocr", "llava_next_video", "llava_onevision1_5", "minicpm_ocr", "minicpmv4_6"),
        *("minicpmv4_7", "mistral3", "muse_glimmer", "muse_spark", "nemotron_h_omni", "ovis2"),
        *("ovis2_5", "paddleocr_vl", "qianfan_ocr", "step3p7", "video_llama_3", "video_llava"),
        "vipllava",
    )

    def __init__(self, checkpoint: Checkpoint, hf_config: Any) -> None:
        self.checkpoint, self.hf_config = checkpoint, hf_config
        self.model_config = read_model_config(hf_config)
        self._image_token_ids = read_image_token_ids(hf_config)
        self.placeholder = find_placeholder(self.processor)
        with refusing("its processor cannot prepare one image alone"):
            self.image_text = find_image_text(self.processor)
            self._rope_index = RopeIndex.find(hf_config, self.processor)
            self._smallest = self._process(_blank(_SMALLEST_SIDE), self.one_tile_options)
            self.image_markers = self._find_markers(self._process(_blank(512), {}).text)
        with refusing("its processor fails on a prompt with two pictures"):
            self._before_number = self._find_numbering()

    @property
    def min_tokens(self) -> int:
        return self._smallest.num_embeddings

    @property
    def tile_pixels(self) -> None:
        return None

    @property
    def image_token_ids(self) -> list[int]:
        return self._image_token_ids

    def numbered(self, text: str, number: int) -> str:
        if (before := self._before_number) is None:
            return text
        return text.replace(f"{before}0", f"{before}{number}", 1)

    def find_positions(
        self, token_ids: list[int], images: Sequence[PreparedImage]
    ) -> Indices | None:
        return self._rope_index(token_ids, images) if self._rope_index and images else None

    def max_pixels(self, is_low: bool, max_tokens: int) -> int:
        return _MAX_SOURCE_PIXELS

    def preprocess(self, image: Tensor, is_low: bool, max_tokens: int) -> PreparedImage:
        most = min(max_tokens, max(_LOW_DETAIL_TOKENS, self.min_tokens)) if is_low else max_tokens
        try:
            choices = self._ever_smaller(not_too_long(image), is_low, most)
            return next(prepared for prepared in choices if prepared.num_embeddings <= most)
        except (ValueError, RuntimeError, ArithmeticError, IndexError) as error:
            if is_out_of_memory(error):
                raise
            raise RequestError(
                f"this model's processor cannot take an image of {image.shape[2]}x{image.shape[1]} "
                f"pixels ({brief(error)}). Resize or crop it.",
                code="invalid_value",
            ) from error

    def _ever_smaller(self, image: Tensor, is_low: bool, most: int) -> Iterator[PreparedImage]:
        """Yields the image as it is, as one tile, shrunk towards `most` tokens, and then square.

        The last one is the size that `min_tokens` was measured at.
        """
        options = self.one_tile_options
        if options and not is_low:
            yield self._process(image, {})
        yield (prepared := self._process(image, options))
        for sides in (
            np.array(image.shape[1:]),
            np.full(2, max(*image.shape[1:], 2 * _SMALLEST_SIDE)),
        ):
            while sides.min() > _SMALLEST_SIDE:
                scale = min(0.85, math.sqrt(most / prepared.num_embeddings))
                sides = np.maximum(sides * scale, _SMALLEST_SIDE)
                yield (prepared := self._process(resized(image, *sides), options))

    def as_one_tile(self, pixels: Pixels) -> PreparedImage:
        return self._process(as_tensor(pixels), self.one_tile_options)

    @cached_property
    def one_tile_options(self) -> dict[str, Any]:
        if self.hf_config.model_type == "deepseek_ocr2":  # its processor would then miscount
            return {}
        known = self.processor.image_processor.valid_kwargs.__annotations__
        return {name: value for name, value in _ONE_TILE.items() if name in known}

    def _process(self, image: Tensor, options: dict[str, Any]) -> PreparedImage:
        inputs, texts = self._run([image], options)
        token_ids = inputs["input_ids"][0]
        if not (count := int(np.isin(token_ids, self._image_token_ids).sum())):
            raise ValueError("it made no placeholders")
        text = texts[0] if texts else self.tokenizer.decode(token_ids)
        return PreparedImage(text, (Tile.of(inputs, count),))

    def _run(self, images: list[Tensor], options: dict[str, Any]) -> tuple[Any, list[str]]:
        """Returns the model's inputs for these images alone, and their texts if those are told."""
        # In an array, a side of 1 or 3 pixels could be taken for the channels.
        pictures = [Image.fromarray(image.permute(1, 2, 0).numpy()) for image in images]
        options = options | {"add_special_tokens": False, "return_text_replacement_offsets": True}
        text = " ".join([self.image_text.format(self.placeholder)] * len(images))
        made = dict(run_processor(self.processor, text, pictures, **options))
        (replacements,) = made.pop("text_replacement_offsets", None) or [[]]
        inputs = {name: value for name, value in made.items() if value is not None}
        return inputs, [replacement["replacement"] for replacement in replacements]

    def _find_numbering(self) -> str | None:
        """Returns what comes before an image's number, if the processor writes one in its text."""
        _, texts = self._run([_blank(_SMALLEST_SIDE)] * 2, self.one_tile_options)
        return commonprefix(texts) if len(set(texts)) > 1 else None  # noqa: RUF071

    def _find_markers(self, expansion: str) -> str:
        """Returns a regex for the tokens in an image's text, and those named for other media.

        Any digits match, because a larger image has markers for more rows and columns.
        """
        is_media = re.compile(r"image|video|audio|vision|img").search
        named = {str(v) for k, v in vars(self.processor).items() if is_media(k) and "token" in k}
        ids = [v for k, v in vars(self.hf_config).items() if is_media(k) and "token_i" in k]
        markers = [
            re.sub(r"\d+", r"\\d+", re.escape(token)) if token in expansion else re.escape(token)
            for token, token_id in self.tokenizer.get_added_vocab().items()
            if token.strip() and (token in expansion or token in named or token_id in ids)
        ]
        return "|".join([re.escape(self.placeholder), *markers])


def _blank(side: int) -> Tensor:
    return torch.full((3, side, side), 128, dtype=torch.uint8)
