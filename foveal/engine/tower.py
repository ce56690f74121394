"""Runs transformers' own vision tower, with its heavy parts swapped for our kernels."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from foveal.kernels.reference import Kernels
from foveal.processors.family import Family
from foveal.prompt import Tile


class _Call(nn.Module):
    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.forward = function


def _attend(
    module: Any, q: Tensor, k: Tensor, v: Tensor, mask: None, scaling: float, **_: Any
) -> tuple[Tensor, None]:
    """transformers makes no mask for an attention it does not know. Tiles have no padding."""
    return module.kernels.attend_all(*(x.transpose(1, 2) for x in (q, k, v)), scaling), None


AttentionInterface.register("foveal", _attend)


def _patch_product(convolution: Any, kernels: Kernels) -> Callable[[Tensor], Tensor]:
    """A convolution whose patches do not overlap, as a matrix product.

    Its result has the channels last in memory. Otherwise the tower's residual stream would stay
    transposed, and be copied before every norm.
    """
    linear = kernels.linear(convolution.weight.flatten(1), convolution.bias)
    height, width = convolution.kernel_size

    def apply(images: Tensor) -> Tensor:
        patches = images.unfold(2, height, height).unfold(3, width, width)
        return linear(patches.permute(0, 2, 3, 1, 4, 5).flatten(3)).permute(0, 3, 1, 2)

    return apply


def _adapt(module: Any, kernels: Kernels) -> Any:
    if type(module) is nn.Linear:
        return _Call(kernels.linear(module.weight, module.bias))
    is_plain_convolution = type(module) is nn.Conv2d and module.padding in ("valid", (0, 0))
    if is_plain_convolution and module.kernel_size == module.stride:
        return _Call(_patch_product(module, kernels))
    if type(module).__name__ in ("GELUTanh", "PytorchGELUTanh"):
        return _Call(kernels.gelu)
    if type(module) is nn.LayerNorm and module.bias is not None:
        weight, bias, eps = kernels.place(module.weight), kernels.place(module.bias), module.eps
        return _Call(lambda x: kernels.layer_norm(x, weight, bias, eps))
    module.kernels = kernels
    for parameter in module.parameters(recurse=False):
        parameter.data = kernels.place(parameter)
    for name, buffer in module.named_buffers(recurse=False):
        setattr(module, name, buffer.to(kernels.device))
    for name in [name for name, _ in module.named_children()]:
        setattr(module, name, _adapt(getattr(module, name), kernels))
    return module


class Tower:
    """Takes what is left of `model` once the decoder has been built from it."""

    def __init__(self, model: Any, family: Family, kernels: Kernels) -> None:
        model.config.vision_config._attn_implementation = "foveal"
        self._model = _adapt(model, kernels)
        self._family, self._device = family, kernels.device

    def encode(self, tiles: list[Tile]) -> list[Tensor]:
        inputs = [
            {name: torch.tensor(array, device=self._device) for name, array in tile.inputs.items()}
            for tile in tiles
        ]
        outputs = self._family.encode(self._model, inputs)
        for tile, embeddings in zip(tiles, outputs, strict=True):
            if len(embeddings) != tile.num_embeddings:
                raise ValueError(
                    f"the tower made {len(embeddings)} embeddings for {tile.num_embeddings} slots"
                )
            if not embeddings.isfinite().all():
                raise ValueError("the tower's output is not finite")
        # Copies, or one cached tile would keep its whole batch alive.
        return [embeddings.clone() for embeddings in outputs]
