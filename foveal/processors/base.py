"""The base classes of a family: its tokenizer, its template, and how it preprocesses images."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from copy import copy
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import torch
import transformers
from torch import Tensor
from torchvision.transforms.v2.functional import InterpolationMode, resize

from foveal.config.checkpoint import Checkpoint
from foveal.config.families import NATIVE_TYPES, FamilySpec
from foveal.config.image_limits import with_limits
from foveal.config.model import ModelConfig, TokenLimits, UnsupportedError
from foveal.config.pretrained import load_pretrained
from foveal.errors import RequestError
from foveal.mm.decode import Pixels
from foveal.protocol.chat import Detail
from foveal.protocol.prompt import Indices, PreparedImage, Prompt, Tile

MAX_ASPECT_RATIO = 200


class Sample(NamedTuple):
    """A prompt on which the engine's answer is compared with the model's own forward pass."""

    prompt: Prompt  # as the server makes it, one image at a time
    inputs: dict[str, Any]  # as transformers' processor makes them, all at once


class Family:
    """A family that takes text. Making one raises UnsupportedError if it cannot be served."""

    model_impl: ClassVar[str] = "native"  # the `--model-impl` that runs it

    def __init__(self, checkpoint: Checkpoint, hf_config: transformers.PreTrainedConfig) -> None:
        self.checkpoint = checkpoint
        self.hf_config = hf_config
        config = ModelConfig.from_hf_config(hf_config)
        max_positions = checkpoint.limit_context(config.max_positions)
        self.model_config = TokenLimits(config.vocab_size, max_positions)

    @cached_property
    def spec(self) -> FamilySpec:
        """The family's row in the registry."""
        return NATIVE_TYPES[self.checkpoint.read_json("config.json")["model_type"]]

    @cached_property
    def embedding_size(self) -> int:
        """The length of its vectors, if it is used to embed."""
        config = self.hf_config.get_text_config()
        return int(getattr(config, "embedding_dim", config.hidden_size))

    def make_sample(self, chat_template: str | None) -> Sample | None:
        """Returns the prompt for a parity check at start-up. A native family's is in the tests."""
        return None

    @cached_property
    def tokenizer(self) -> transformers.PreTrainedTokenizerBase:
        return load_pretrained(self.checkpoint, transformers.AutoTokenizer, "tokenizer")

    @property
    def chat_template(self) -> Any:
        return self.tokenizer.chat_template


class VisionFamily(Family, ABC):
    """A family that takes images. It makes tiles, which `foveal.models.vision` embeds."""

    # The supported vision model types, if the config may name any.
    encoder_types: ClassVar[tuple[str, ...]] = ()
    placeholder: str  # the token that `preprocess` expands
    image_text = "{}"  # what a chat template writes around it
    image_markers: str  # a regex for every token that an image expands to

    def __init__(self, checkpoint: Checkpoint, hf_config: transformers.PreTrainedConfig) -> None:
        super().__init__(checkpoint, hf_config)
        if self.encoder_types and hf_config.vision_config.model_type not in self.encoder_types:
            raise UnsupportedError(
                f"its vision encoder is of type {hf_config.vision_config.model_type}"
            )

    @cached_property
    def processor(self) -> transformers.ProcessorMixin:
        return load_pretrained(
            self.checkpoint, transformers.AutoProcessor, "tokenizer or image processor"
        )

    @cached_property
    def tokenizer(self) -> transformers.PreTrainedTokenizerBase:
        return self.processor.tokenizer

    @property
    def chat_template(self) -> Any:
        return self.processor.chat_template or self.tokenizer.chat_template

    @property
    @abstractmethod
    def min_tokens(self) -> int:
        """The number of tokens in the smallest image."""

    @property
    def tile_pixels(self) -> int | None:
        """The pixels of the tile that `min_tokens` stands for, if tiles have one size."""
        side = getattr(self.hf_config.vision_config, "image_size", None)
        return int(np.broadcast_to(side, 2).prod()) if side else None

    def detail_among(self, detail: Detail, num_images: int) -> Detail:
        """Returns the detail that an image gets in a prompt with this many images."""
        return detail

    @property
    def image_token_ids(self) -> list[int]:
        """The tokens whose embeddings come from the vision encoder."""
        return [self.hf_config.image_token_id]

    def numbered(self, text: str, number: int) -> str:
        """Returns an image's text as it is written after `number` other images."""
        return text

    def find_positions(
        self, token_ids: list[int], images: Sequence[PreparedImage]
    ) -> Indices | None:
        """Returns a whole prompt's RoPE positions, unless its images state their own."""
        return None

    def min_source_side(self, detail: Detail, max_tokens: int | None) -> int:
        """Returns how short a huge photo's sides may be made before `prepare` sees it.

        That leaves the processor at least a halving to do, so its own filter decides the result.
        """
        return 2 * math.ceil(math.sqrt(self.max_pixels(detail == "low", max_tokens or 2**31)))

    @abstractmethod
    def max_pixels(self, is_low: bool, max_tokens: int) -> int:
        """Returns the largest area that `preprocess` first resizes an image to."""

    def with_limits(self, limits: Mapping[str, int], param: str) -> tuple[Self, int | None]:
        """Returns the family under `mm_processor_kwargs`, and any cap on tokens that they mean.

        No limit rises above the server's, for which the engine has planned its memory.
        """
        served = self.processor.image_processor
        image_processor, unapplied = with_limits(served, limits)
        if getattr(image_processor, "max_soft_tokens", 0) > getattr(served, "max_soft_tokens", 0):
            raise RequestError(
                f"max_soft_tokens is at most {served.max_soft_tokens} here. Lower it, or raise it "
                "in the server's --mm-processor-kwargs.",
                param=param,
                code="invalid_value",
            )
        longest_edge = dict(getattr(served, "size", None) or {}).get("longest_edge")
        if longest_edge:
            longest_edge = min(longest_edge, image_processor.size["longest_edge"])
            image_processor, _ = with_limits(image_processor, {"longest_edge": longest_edge})
        cap = None
        tile_pixels = self.tile_pixels if unapplied else None
        if tile_pixels:
            if "max_pixels" in unapplied:
                cap = self.min_tokens * max(1, unapplied.pop("max_pixels") // tile_pixels)
            if unapplied.get("min_pixels", math.inf) <= tile_pixels:
                del unapplied["min_pixels"]  # any image is enlarged to a tile
        if unapplied:
            name = next(iter(unapplied))
            raise RequestError(
                f"this model's image processor has no {name}. Use max_image_tokens.",
                param=param,
                code="unsupported_parameter",
            )
        limited = copy(self)
        limited.processor = copy(self.processor)
        limited.processor.image_processor = image_processor
        return limited, cap

    def prepare(self, pixels: Pixels, detail: Detail, max_tokens: int | None) -> PreparedImage:
        self.check_max_tokens(max_tokens)
        return self.preprocess(as_tensor(pixels), detail == "low", max_tokens or 2**31)

    def check_max_tokens(self, max_tokens: int | None) -> None:
        if max_tokens and max_tokens < self.min_tokens:
            raise RequestError(
                f"an image costs this model at least {self.min_tokens} tokens. Raise "
                "max_image_tokens to that.",
                code="invalid_value",
            )

    @abstractmethod
    def preprocess(self, image: Tensor, is_low: bool, max_tokens: int) -> PreparedImage:
        """Turns [3, height, width] bytes into tiles with at most `max_tokens` embeddings in all."""

    def process(self, image: Tensor, **options: Any) -> transformers.BatchFeature:
        """Runs the checkpoint's image processor, but stops before it normalises the pixels.

        Bytes are a quarter of the size to hash and send. The vision encoder normalises them.
        """
        return self.processor.image_processor(
            [[image]],
            input_data_format="channels_first",
            do_rescale=False,
            do_normalize=False,
            **options,
        )

    def tile(self, pixels: Tensor, num_embeddings: int, made_by: Any = None, **inputs: Any) -> Tile:
        """Makes a tile of `pixels` [..., 3, height, width], with the values that normalise them."""
        processor = made_by or self.processor.image_processor
        factor = np.float32(1 / processor.rescale_factor if processor.do_rescale else 1)
        mean = processor.image_mean if processor.do_normalize else 0
        std = processor.image_std if processor.do_normalize else 1
        scaling = {
            "mean": np.array(mean, np.float32).reshape(-1, 1, 1) * factor,
            "std": np.array(std, np.float32).reshape(-1, 1, 1) * factor,
        }
        inputs = {"pixels": pixels.to(torch.uint8), **scaling, **inputs}
        return Tile.of(inputs, num_embeddings, num_pixels=pixels.numel() // 3)


def as_tensor(pixels: Pixels) -> Tensor:
    return torch.from_numpy(pixels).permute(2, 0, 1)


def resized(image: Tensor, height: float, width: float) -> Tensor:
    size = [max(1, int(height)), max(1, int(width))]
    return resize(image, size, InterpolationMode.BICUBIC)  # type: ignore[no-any-return]


def not_too_long(image: Tensor) -> Tensor:
    """Limits the aspect ratio, for processors that refuse a sliver or enlarge it to gigabytes."""
    height, width = image.shape[1:]
    longest = MAX_ASPECT_RATIO * min(height, width)
    return resized(image, min(height, longest), min(width, longest))
