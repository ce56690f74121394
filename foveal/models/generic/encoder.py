"""The generic VisionEncoder: the model's own forward pass on one image, as far as its decoder."""

import inspect
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import torch
import transformers
from PIL import Image
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from foveal.config.checkpoint import Checkpoint
from foveal.config.generic import (
    find_image_text,
    find_placeholder,
    read_image_token_ids,
    run_processor,
)
from foveal.config.model import UnsupportedError
from foveal.config.pretrained import load_pretrained
from foveal.kernels.segments import Segments
from foveal.models.generic.model import SplitModel
from foveal.models.generic.modules import set_attention
from foveal.models.vision.splitter import Splitter
from foveal.protocol.prompt import Tile

_ATTENTION = "foveal_encoder"
_LARGE_SIDE = 2048
# The arguments of a decoder that the engine supplies itself.
_UNDERSTOOD = {
    *("inputs_embeds", "position_ids", "attention_mask"),
    *("visual_pos_masks", "deepstack_visual_embeds"),
}


class GenericEncoderConfig:
    """Sizes the encoder from its config, and from what its processor makes of a large picture."""

    overflows_float16 = False
    max_bidirectional_tokens = 1

    def __init__(self, checkpoint: Checkpoint, hf_config: Any) -> None:
        self._processor = load_pretrained(checkpoint, transformers.AutoProcessor, "processor")
        self.image_token_ids = torch.tensor(read_image_token_ids(hf_config))
        vision = getattr(hf_config, "vision_config", None)
        self._width = _first_stated(vision, "embed_dim", "hidden_size") or 1024
        self._patch_pixels = (_first_stated(vision, "patch_size") or 14) ** 2
        num_heads = _first_stated(vision, "num_heads", "num_attention_heads")
        self.head_dim = self._width // num_heads if num_heads else 64

    def estimate_bytes_per_pixel(self, dtype: torch.dtype) -> float:
        """Allows for every layer's output being kept, and for RoPE in float32."""
        return (40 * dtype.itemsize + 24) * self._width / self._patch_pixels + 24

    def max_tile_pixels(self, max_tokens: int) -> int:
        num_pixels, num_tokens = self._large_picture
        grows_further = num_pixels > 0.9 * _LARGE_SIDE**2
        return num_pixels * max_tokens // num_tokens if grows_further else num_pixels

    def blank_inputs(self, side: int) -> Any:
        picture = Image.new("RGB", (side, side), "grey")
        text = find_image_text(self._processor).format(find_placeholder(self._processor))
        return run_processor(self._processor, text, [picture])

    @cached_property
    def _large_picture(self) -> tuple[int, int]:
        inputs = self.blank_inputs(_LARGE_SIDE)
        num_pixels = max(x.numel() for x in inputs.values() if isinstance(x, Tensor)) // 3
        return num_pixels, inputs["input_ids"].shape[1]


def _first_stated(config: Any, *names: str) -> int | None:
    values = (getattr(config, name, None) for name in names)
    return next((value for value in values if isinstance(value, int)), None)


class GenericEncoder:
    """Its tiles are whole images, and hold all that the processor made for one placeholder."""

    def __init__(self, model: SplitModel, config: GenericEncoderConfig, splitter: Splitter) -> None:
        self._model, self._config = model, config
        self._other_parameters = (
            inspect.signature(model.run_decoder).parameters.keys() - _UNDERSTOOD
        )
        in_decoder = set(model.decoder.modules())
        modules = [module for module in model.hf_model.modules() if module not in in_decoder]
        for module in modules:
            module.foveal_splitter = splitter
        configs = {module: getattr(module, "config", None) for module in modules}
        uses_sdpa = [
            m for m in modules if getattr(configs[m], "_attn_implementation", "") == "sdpa"
        ]
        set_attention(uses_sdpa, _ATTENTION)

    def encode(self, tiles: list[Tile]) -> list[Tensor]:
        # The arrays are copied because they may be read-only, which torch's tensors cannot be.
        return [self._embed({k: torch.tensor(a) for k, a in t.inputs.items()}) for t in tiles]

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
        return torch.stack([embeds[rows], *(arguments.get("deepstack_visual_embeds") or ())], 1)


def _attention(
    module: Any, q: Tensor, k: Tensor, v: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    """Runs plain attention on the kernels, and leaves a masked or causal call to transformers."""
    is_causal = options.get("is_causal")
    is_causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    is_plain = attention_mask is None and not is_causal and options.get("position_bias") is None
    if not (is_plain and q.shape == k.shape == v.shape and hasattr(module, "foveal_splitter")):
        return AttentionInterface()["sdpa"](module, q, k, v, attention_mask, **options)  # type: ignore[no-any-return]
    segments = Segments.of([q.shape[2]] * len(q), q.device)
    packed = (x.transpose(1, 2).flatten(0, 1) for x in (q, k, v))
    scale = float(options.get("scaling") or q.shape[3] ** -0.5)
    output = module.foveal_splitter.attention(*packed, segments, scale)
    return output.unflatten(0, (len(q), -1)), None


AttentionInterface.register(_ATTENTION, _attention)
AttentionMaskInterface.register(_ATTENTION, AttentionMaskInterface()["sdpa"])
