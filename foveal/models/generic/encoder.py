"""The generic VisionEncoder: the model's own forward pass on one image, as far as its decoder."""

import inspect
from collections.abc import Mapping
from functools import cached_property
from typing import NamedTuple

import torch
import transformers
from PIL import Image
from torch import Tensor

from foveal.config.checkpoint import Checkpoint
from foveal.config.generic import (
    find_image_text,
    find_placeholder,
    read_image_token_ids,
    run_processor,
)
from foveal.config.model import UnsupportedError
from foveal.config.pretrained import load_pretrained
from foveal.models.generic.model import SplitModel
from foveal.protocol.prompt import Tile

_LARGE_SIDE = 2048
_HUGE_SIDE = 4608  # past the 16,384 tokens of Qwen's processors, the highest limit in use
# The arguments of a decoder that the engine supplies itself.
_UNDERSTOOD = {
    "inputs_embeds",
    "position_ids",
    "attention_mask",
    "visual_pos_masks",
    "deepstack_visual_embeds",
}


class _ProcessedSize(NamedTuple):
    num_pixels: int
    num_tokens: int


class GenericEncoderConfig:
    """Sizes the encoder from its config, and from what its processor makes of a large image."""

    overflows_float16 = False
    max_bidirectional_tokens = 1

    def __init__(self, checkpoint: Checkpoint, hf_config: transformers.PreTrainedConfig) -> None:
        self._processor = load_pretrained(checkpoint, transformers.AutoProcessor, "processor")
        self.image_token_ids = torch.tensor(read_image_token_ids(hf_config))
        vision = getattr(hf_config, "vision_config", None)
        self._width = _first_integer(vision, "embed_dim", "hidden_size") or 1024
        self._patch_pixels = (_first_integer(vision, "patch_size") or 14) ** 2
        num_heads = _first_integer(vision, "num_heads", "num_attention_heads")
        self.head_dim = self._width // num_heads if num_heads else 64

    def estimate_bytes_per_pixel(self, dtype: torch.dtype) -> float:
        """Allows for every layer's output being kept, and for RoPE in float32."""
        return (40 * dtype.itemsize + 24) * self._width / self._patch_pixels + 24

    def max_tile_pixels(self, max_tokens: int) -> int:
        """Returns the pixels at which the processor stops, or else those that `max_tokens` take."""
        size = self._large_image
        if size.num_pixels <= 0.9 * _LARGE_SIDE**2:
            return size.num_pixels
        num_pixels = size.num_pixels * max_tokens // size.num_tokens
        if max_tokens <= size.num_tokens:
            return num_pixels
        huge = self._huge_image
        grows_further = huge.num_pixels > 0.9 * size.num_pixels * (_HUGE_SIDE / _LARGE_SIDE) ** 2
        return num_pixels if grows_further else min(num_pixels, huge.num_pixels)

    def blank_inputs(self, side: int) -> transformers.BatchFeature:
        image = Image.new("RGB", (side, side), "grey")
        text = find_image_text(self._processor).format(find_placeholder(self._processor))
        return run_processor(self._processor, text, [image])

    @cached_property
    def _large_image(self) -> _ProcessedSize:
        return self._measure(_LARGE_SIDE)

    @cached_property
    def _huge_image(self) -> _ProcessedSize:
        return self._measure(_HUGE_SIDE)

    def _measure(self, side: int) -> _ProcessedSize:
        inputs = self.blank_inputs(side)
        num_values = max(x.numel() for x in inputs.values() if isinstance(x, Tensor))
        return _ProcessedSize(num_pixels=num_values // 3, num_tokens=inputs["input_ids"].shape[1])


def _first_integer(config: transformers.PreTrainedConfig | None, *names: str) -> int | None:
    values = (getattr(config, name, None) for name in names)
    return next((value for value in values if isinstance(value, int)), None)


class GenericEncoder:
    """Embeds whole images. A tile holds all that the processor made for one placeholder."""

    def __init__(self, model: SplitModel, config: GenericEncoderConfig) -> None:
        self._model = model
        self._config = config
        parameters = inspect.signature(model.run_decoder).parameters
        self._other_parameters = parameters.keys() - _UNDERSTOOD

    def encode(self, tiles: list[Tile], lora_slot: int = 0) -> list[Tensor]:
        # The arrays are copied because they may be read-only, which torch's tensors cannot be.
        return [
            self._embed({name: torch.tensor(array) for name, array in tile.inputs.items()})
            for tile in tiles
        ]

    def merge(self, tile: Tile, parts: list[Tensor]) -> Tensor:
        raise ValueError("a generic model's tiles have no parts")

    def encode_blank(self, num_pixels: int) -> None:
        self._embed(self._config.blank_inputs(max(_LARGE_SIDE, int(num_pixels**0.5))))

    def _embed(self, inputs: Mapping[str, Tensor]) -> Tensor:
        """Returns [placeholders, levels, hidden], with one level unless the model has DeepStack."""
        arguments = self._model.run_to_decoder(inputs)
        for name in self._other_parameters:
            if isinstance(arguments.get(name), Tensor | list | tuple | dict):
                raise UnsupportedError(f"its decoder takes {name}, which the engine does not keep")
        embeds = arguments["inputs_embeds"][0]
        rows = torch.isin(inputs["input_ids"][0], self._config.image_token_ids).to(embeds.device)
        deepstack = arguments.get("deepstack_visual_embeds") or ()
        return torch.stack([embeds[rows], *deepstack], 1)
