"""Runs transformers' own vision tower, with its heavy parts swapped for our kernels."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from foveal.engine.runner.time_slicing import TimeSlicer
from foveal.kernels.reference import Kernels
from foveal.processors.base import Inputs, VisionFamily
from foveal.protocol.prompt import Tile

_CPU_SLICE_SECONDS = 0.1


class _Call(nn.Module):
    def __init__(self, function: Callable[[Tensor], Tensor], tower: "Tower") -> None:
        super().__init__()
        self._function, self._slices = function, tower.slices
        # Towers ask their weights which type to compute in.
        self.weight = nn.Parameter(tower.kernels.place(torch.empty(0)), requires_grad=False)

    def forward(self, x: Tensor) -> Tensor:
        self._slices.pause()
        return self._function(x)


def _attend(
    module: Any, q: Tensor, k: Tensor, v: Tensor, attention_mask: None, scaling: float, **_: Any
) -> tuple[Tensor, None]:
    """transformers makes no mask for an attention it does not know. Tiles have no padding."""
    module.tower.slices.pause()
    return module.tower.kernels.encoder_attention(
        *(x.transpose(1, 2) for x in (q, k, v)), scaling
    ), None


AttentionInterface.register("foveal", _attend)


def _patch_product(convolution: Any, kernels: Kernels) -> Callable[[Tensor], Tensor]:
    """A convolution whose patches do not overlap, as a matrix product.

    Its result has the channels last in memory. Otherwise the tower's residual stream would stay
    transposed, and be copied before every norm.
    """
    linear = kernels.encoder_linear(convolution.weight.flatten(1), convolution.bias)
    sides = convolution.kernel_size

    def apply(images: Tensor) -> Tensor:
        for axis, side in enumerate(sides, 2):
            images = images.unfold(axis, side, side)
        return linear(images.movedim(1, 1 + len(sides)).flatten(1 + len(sides))).movedim(-1, 1)

    return apply


def _replacement(module: Any, kernels: Kernels) -> Callable[[Tensor], Tensor] | None:
    if type(module) is nn.Linear:
        return kernels.encoder_linear(module.weight, module.bias)
    if type(module) in (nn.Conv2d, nn.Conv3d):
        is_padded = module.padding != "valid" and any(module.padding)
        if module.kernel_size == module.stride and not is_padded:
            return _patch_product(module, kernels)
    if type(module).__name__ in ("GELUTanh", "PytorchGELUTanh"):
        return kernels.gelu
    if type(module) is nn.LayerNorm and module.bias is not None:
        weight, bias, eps = kernels.place(module.weight), kernels.place(module.bias), module.eps
        return lambda x: kernels.layer_norm(x, weight, bias, eps)
    return None


class Tower:
    """Takes what is left of `model` once the decoder has been built from it.

    Embeddings are [tokens, levels, hidden].
    """

    def __init__(
        self, model: Any, family: VisionFamily, kernels: Kernels, tidy: Callable[[], None]
    ) -> None:
        self.kernels = kernels
        on_cpu = kernels.device.type == "cpu"
        self.slices: TimeSlicer[Any] = TimeSlicer(_CPU_SLICE_SECONDS) if on_cpu else TimeSlicer()
        model.config.vision_config._attn_implementation = "foveal"
        self._model, self._family = self._adapt(model, tidy), family

    def encode(self, tiles: list[Tile]) -> list[Tensor]:
        outputs = self._family.encode(self._model, [self._inputs(tile) for tile in tiles])
        return [_checked(*pair) for pair in zip(tiles, outputs, strict=True)]

    def merge(self, tile: Tile, parts: list[Tensor]) -> Tensor:
        parts = [part.squeeze(1) for part in parts]
        return _checked(tile, self._family.merge(self._model, self._inputs(tile), parts))

    def _inputs(self, tile: Tile) -> Inputs:
        device = self.kernels.device
        inputs = {name: torch.tensor(array, device=device) for name, array in tile.inputs.items()}
        if not tile.parts:
            pixels = (inputs["pixels"] - inputs.pop("mean")) / inputs.pop("std")
            inputs["pixels"] = pixels.to(self.kernels.activation_dtype)
        return inputs

    def _adapt(self, module: Any, tidy: Callable[[], None]) -> Any:
        if function := _replacement(module, self.kernels):
            return _Call(function, self)
        module.tower = self
        for parameter in module.parameters(recurse=False):
            parameter.data = self.kernels.place(parameter)
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, buffer.to(self.kernels.device))
        for name in [name for name, _ in module.named_children()]:
            setattr(module, name, self._adapt(getattr(module, name), tidy))
            if isinstance(module, nn.ModuleList):
                tidy()
        return module


def _checked(tile: Tile, embeddings: Tensor) -> Tensor:
    if len(embeddings) != tile.num_embeddings:
        raise ValueError(
            f"the tower made {len(embeddings)} embeddings for {tile.num_embeddings} slots"
        )
    if not embeddings.isfinite().all():
        raise ValueError("the tower's output is not finite")
    # A copy, or one cached tile would keep its whole batch alive.
    return embeddings.reshape(len(embeddings), -1, embeddings.shape[-1]).clone()
