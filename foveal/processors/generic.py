"""The family of any other image-text model: its own processor, run on one image at a time."""

import json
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
from transformers import PreTrainedConfig

from foveal.config.checkpoint import Checkpoint
from foveal.config.families import GENERIC, GENERIC_WITH_TEMPLATE
from foveal.config.generic import (
    find_image_text,
    find_placeholder,
    read_image_token_ids,
    read_token_limits,
    refusing,
    run_processor,
)
from foveal.config.transformers_internals import get_janus_system_prompt, list_options
from foveal.errors import RequestError, brief, is_out_of_memory
from foveal.mm.decode import Pixels
from foveal.processors.base import Sample, VisionFamily, as_tensor, not_too_long, resized
from foveal.processors.generic_positions import RopeIndex
from foveal.processors.generic_sample import make_sample
from foveal.protocol.prompt import ImageSize, Indices, PreparedImage, Tile

_LOW_DETAIL_TOKENS = 256
_MAX_SOURCE_PIXELS = 4096**2  # the most that any of transformers' processors keeps by default
_SMALLEST_SIDE = 32
# The options by which image processors are told not to cut an image into tiles.
_ONE_TILE = {"do_image_splitting": False, "crop_to_patches": False, "slice_mode": False}


class Generic(VisionFamily):
    model_impl = "transformers"

    def __init__(self, checkpoint: Checkpoint, hf_config: PreTrainedConfig) -> None:
        self.checkpoint = checkpoint
        self.hf_config = hf_config
        self.spec = GENERIC_WITH_TEMPLATE.get(hf_config.model_type, GENERIC)
        self.model_config = read_token_limits(hf_config)
        self._image_token_ids = read_image_token_ids(hf_config)
        self.placeholder = find_placeholder(self.processor)
        self._system_prompt = self._take_system_prompt()
        with refusing("its processor cannot prepare one image alone"):
            self.image_text = find_image_text(self.processor)
            self._rope_index = RopeIndex.find(hf_config, self.processor)
            self._smallest = self._process(_blank(_SMALLEST_SIDE), self.one_tile_options)
            self.image_markers = self._find_markers(self._process(_blank(512), {}).text)
        with refusing("its processor fails on a prompt with two pictures"):
            self._before_number = self._find_numbering()

    def make_sample(self, chat_template: str | None) -> Sample:
        return make_sample(self, chat_template)

    @property
    def chat_template(self) -> Any:
        source = super().chat_template
        if self._system_prompt and isinstance(source, str):
            return "{{ " + json.dumps(self._system_prompt) + " }}" + source
        return source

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
        before = self._before_number
        if before is None:
            return text
        return text.replace(f"{before}0", f"{before}{number}", 1)

    def find_positions(
        self, token_ids: list[int], images: Sequence[PreparedImage]
    ) -> Indices | None:
        return self._rope_index(token_ids, images) if self._rope_index and images else None

    def max_pixels(self, is_low: bool, max_tokens: int) -> int:
        return _MAX_SOURCE_PIXELS

    def preprocess(self, image: Tensor, is_low: bool, max_tokens: int) -> PreparedImage:
        budget = max_tokens
        if is_low:
            budget = min(max_tokens, max(_LOW_DETAIL_TOKENS, self.min_tokens))
        try:
            choices = self._ever_smaller(not_too_long(image), is_low, budget)
            fitting = next((one for one in choices if one.num_embeddings <= budget), None)
        except (ValueError, RuntimeError, ArithmeticError, IndexError) as error:
            if is_out_of_memory(error):
                raise
            raise RequestError(
                f"this model's processor cannot take an image of {image.shape[2]}x{image.shape[1]} "
                f"pixels ({brief(error)}). Resize or crop it.",
                code="invalid_value",
            ) from error
        if not fitting:
            raise RequestError(
                f"an image may cost {budget:,} tokens here, and with these mm_processor_kwargs it "
                "costs more at any size. Lower their min_pixels.",
                code="invalid_value",
            )
        return fitting

    def _ever_smaller(self, image: Tensor, is_low: bool, budget: int) -> Iterator[PreparedImage]:
        """Yields the image as it is, as one tile, shrunk towards `budget` tokens, and then square.

        The last one is the size that `min_tokens` was measured at.
        """
        options = self.one_tile_options
        if options and not is_low:
            yield self._process(image, {})
        prepared = self._process(image, options)
        yield prepared
        original = np.array(image.shape[1:])
        square = np.full(2, max(original.max(), 2 * _SMALLEST_SIDE))
        for sides in (original, square):
            while sides.min() > _SMALLEST_SIDE:
                scale = min(0.85, math.sqrt(budget / prepared.num_embeddings))
                sides = np.maximum(sides * scale, _SMALLEST_SIDE)
                prepared = self._process(resized(image, *sides), options)
                yield prepared

    def as_one_tile(self, pixels: Pixels) -> PreparedImage:
        return self._process(as_tensor(pixels), self.one_tile_options)

    @cached_property
    def one_tile_options(self) -> dict[str, Any]:
        if self.hf_config.model_type == "deepseek_ocr2":  # its processor would then miscount
            return {}
        known = list_options(self.processor.image_processor)
        return {name: value for name, value in _ONE_TILE.items() if name in known}

    def _take_system_prompt(self) -> str:
        """Returns the text that Janus's processor puts before every prompt, and turns that off.

        The template writes it instead, since the processor never sees a request's whole prompt.
        """
        if not getattr(self.processor, "use_default_system_prompt", False):
            return ""
        self.processor.use_default_system_prompt = False
        return get_janus_system_prompt()

    def _process(self, image: Tensor, options: dict[str, Any]) -> PreparedImage:
        inputs, texts = self._run([image], options)
        token_ids = inputs["input_ids"][0]
        count = int(np.isin(token_ids, self._image_token_ids).sum())
        if not count:
            raise ValueError("it made no placeholders")
        text = texts[0] if texts else self.tokenizer.decode(token_ids)
        return PreparedImage(text, (Tile.of(inputs, count),), size=self._find_size(inputs))

    def _find_size(self, inputs: Any) -> ImageSize | None:
        """Reads an image's size from the model's inputs, if it is a grid of patches or one tile."""
        patch_size = getattr(self.processor.image_processor, "patch_size", None)
        if "image_grid_thw" in inputs and isinstance(patch_size, int):
            _, rows, columns = inputs["image_grid_thw"][0]
            return ImageSize(patch_size * int(rows), patch_size * int(columns))
        shape = np.shape(inputs.get("pixel_values"))
        is_one_tile = len(shape) > 3 and math.prod(shape[:-3]) == 1 and shape[-3] == 3
        return ImageSize(*shape[-2:]) if is_one_tile else None

    def _run(self, images: list[Tensor], options: dict[str, Any]) -> tuple[Any, list[str]]:
        """Returns the model's inputs for these images alone, and their texts if those are told."""
        # In an array, a side of 1 or 3 pixels could be taken for the channels.
        pil_images = [Image.fromarray(image.permute(1, 2, 0).numpy()) for image in images]
        options = options | {"add_special_tokens": False, "return_text_replacement_offsets": True}
        text = " ".join([self.image_text.format(self.placeholder)] * len(images))
        features = dict(run_processor(self.processor, text, pil_images, **options))
        (replacements,) = features.pop("text_replacement_offsets", None) or [[]]
        inputs = {name: value for name, value in features.items() if value is not None}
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
        media_tokens = {
            str(value)
            for name, value in vars(self.processor).items()
            if is_media(name) and "token" in name
        }
        media_ids = [
            value
            for name, value in vars(self.hf_config).items()
            if is_media(name) and "token_i" in name
        ]
        markers = [re.escape(self.placeholder)]
        for token, token_id in self.tokenizer.get_added_vocab().items():
            if not token.strip():
                continue
            if token in expansion:
                markers.append(re.sub(r"\d+", r"\\d+", re.escape(token)))
            elif token in media_tokens or token_id in media_ids:
                markers.append(re.escape(token))
        return "|".join(markers)


def _blank(side: int) -> Tensor:
    return torch.full((3, side, side), 128, dtype=torch.uint8)
