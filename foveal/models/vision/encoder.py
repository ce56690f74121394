"""The VisionEncoder: transformers' own vision tower, with its heavy layers on foveal's kernels."""

from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from transformers import AttentionInterface

from foveal.errors import ConfigError
from foveal.kernels.segments import Segments
from foveal.kernels.transfer import upload
from foveal.kernels.weights import Dense
from foveal.models.layers.linear import LinearFactory
from foveal.models.vision.families import TileInputs, VisionAdapter
from foveal.models.vision.splitter import Splitter
from foveal.protocol.prompt import Tile

Operation = Callable[[Tensor], Tensor]

# With "flash" in the name, a tower passes all its windows and images in one call.
_ATTENTION = "foveal_flash"


class _KernelModule(nn.Module):
    """Stands in for one of transformers' modules, and offers a pause before each call."""

    def __init__(self, operation: Operation, encoder: "TransformersEncoder") -> None:
        super().__init__()
        self._operation, self._pause = operation, encoder.pause
        # Towers read a module's weight to learn which type to compute in.
        self.weight = nn.Parameter(encoder.kernels.place(torch.empty(0)), requires_grad=False)

    def forward(self, x: Tensor) -> Tensor:
        self._pause()
        return self._operation(x)


def _attention(
    module: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attention_mask: None,
    scaling: float,
    cu_seq_lens_q: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """Attends without a mask. transformers builds none for this name, and tiles have no padding."""
    batch, length = len(q), q.shape[2]
    if cu_seq_lens_q is None:
        segments = _equal_segments(batch, length, q.device)
    else:
        segments = _read_segments(cu_seq_lens_q)
    packed = (x.transpose(1, 2).flatten(0, 1) for x in (q, k, v))
    return module.foveal_splitter.attention(*packed, segments, scaling).unflatten(
        0, (batch, -1)
    ), None


@lru_cache(8)
def _equal_segments(count: int, length: int, device: torch.device) -> Segments:
    return Segments.of([length] * count, device)


@lru_cache(8)
def _read_segments(cu_seqlens: Tensor) -> Segments:
    """Waits for the device, but only in the first of the layers that are given this tensor."""
    return Segments(np.diff(cu_seqlens.tolist()).tolist(), cu_seqlens.long())


AttentionInterface.register(_ATTENTION, _attention)


def _patch_embedding(convolution: Any, linears: LinearFactory) -> Operation:
    """Runs a convolution whose patches do not overlap as a matrix product.

    The result has its channels last in memory. Otherwise the tower's residual would stay
    transposed, and be copied before every norm.
    """
    projection = linears.read(convolution)._replace(weight=Dense(convolution.weight.flatten(1)))
    linear, sides = linears.build_for_encoder(projection), convolution.kernel_size

    def apply(images: Tensor) -> Tensor:
        for axis, side in enumerate(sides, 2):
            images = images.unfold(axis, side, side)
        return linear(images.movedim(1, 1 + len(sides)).flatten(1 + len(sides))).movedim(-1, 1)

    return apply


def _replacement(module: Any, linears: LinearFactory, splitter: Splitter) -> Operation | None:
    """Returns the kernel that does this module's work, if there is one."""
    kernels = linears.kernels
    if type(module) is nn.Linear:
        linear = linears.build_for_encoder(linears.read(module))
        return partial(splitter.linear, linear, module.out_features)
    if type(module) in (nn.Conv2d, nn.Conv3d):
        is_padded = module.padding != "valid" and any(module.padding)
        if module.kernel_size == module.stride and not is_padded:
            return _patch_embedding(module, linears)
    if type(module).__name__ in ("GELUTanh", "PytorchGELUTanh"):
        return kernels.gelu
    if type(module) is nn.LayerNorm and module.bias is not None:
        weight, bias, eps = kernels.place(module.weight), kernels.place(module.bias), module.eps
        return lambda x: kernels.layer_norm(x, weight, bias, eps)
    return None


class TransformersEncoder:
    """Takes over what is left of `hf_model` once the decoder has been removed from it.

    Its embeddings are [tokens, levels, hidden], with one level unless the model uses DeepStack.
    """

    def __init__(
        self,
        hf_model: Any,
        adapter: VisionAdapter,
        linears: LinearFactory,
        pause: Callable[[], None],
        release_pages: Callable[[], None],
    ) -> None:
        self.kernels, self.pause, self._adapter = linears.kernels, pause, adapter
        self.splitter = Splitter(self.kernels, pause)
        hf_model.config.vision_config._attn_implementation = _ATTENTION
        self._model = self._convert(hf_model, linears, release_pages)

    def encode(self, tiles: list[Tile]) -> list[Tensor]:
        outputs = self._adapter.get_image_features(
            self._model, [self._inputs(t.inputs) for t in tiles]
        )
        return [_checked(*pair) for pair in zip(tiles, outputs, strict=True)]

    def merge(self, tile: Tile, parts: list[Tensor]) -> Tensor:
        parts = [part.squeeze(1) for part in parts]
        return _checked(tile, self._adapter.merge(self._model, self._inputs(tile.inputs), parts))

    def encode_blank(self, num_pixels: int) -> None:
        scaling = {"mean": np.zeros(1, np.float32), "std": np.ones(1, np.float32)}
        tiles = [self._inputs(own | scaling) for own in self._adapter.blank_inputs(num_pixels)]
        self._adapter.get_image_features(self._model, tiles)

    def _inputs(self, arrays: Mapping[str, NDArray[Any]]) -> TileInputs:
        # The arrays are copied because they may be read-only, which torch's tensors cannot be.
        inputs = {name: upload(a.copy(), self.kernels.device) for name, a in arrays.items()}
        if "pixels" in inputs:
            pixels = (inputs["pixels"] - inputs.pop("mean")) / inputs.pop("std")
            inputs["pixels"] = pixels.to(self.kernels.activation_dtype)
        return inputs

    def _convert(
        self, module: Any, linears: LinearFactory, release_pages: Callable[[], None], path: str = ""
    ) -> Any:
        """Swaps in the kernels throughout `module`, and moves the rest to the device."""
        for name, parameter in module.named_parameters(recurse=False):
            _check_finite(parameter, f"{path}.{name}".lstrip("."))
        if operation := _replacement(module, linears, self.splitter):
            return _KernelModule(operation, self)
        module.foveal_splitter = self.splitter
        for parameter in module.parameters(recurse=False):
            parameter.data = self.kernels.place(parameter)
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, buffer.to(self.kernels.device))
        for name in [name for name, _ in module.named_children()]:
            child = self._convert(getattr(module, name), linears, release_pages, f"{path}.{name}")
            setattr(module, name, child)
            if isinstance(module, nn.ModuleList):
                release_pages()
        return module


def _check_finite(weight: Tensor, name: str) -> None:
    """Refuses a corrupt weight. Warming the encoder up instead would take seconds on a CPU."""
    if (
        weight.numel()
        and not weight.is_meta
        and not all(bound.isfinite() for bound in weight.aminmax())
    ):
        raise ConfigError(
            f"The weight {name} is not finite, so the checkpoint is corrupt; download it again."
        )


def _checked(tile: Tile, embeddings: Tensor) -> Tensor:
    if len(embeddings) != tile.num_embeddings:
        raise ValueError(
            f"the vision encoder made {len(embeddings)} embeddings for {tile.num_embeddings} "
            "placeholders"
        )
    # A view would keep the whole batch alive for as long as this tile is cached.
    return embeddings.reshape(len(embeddings), -1, embeddings.shape[-1]).clone()
