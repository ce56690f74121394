"""The native VisionEncoder: transformers' own tower, called through its family's adapter."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from foveal.errors import ConfigError
from foveal.kernels.transfer import upload
from foveal.kernels.weights import Dense, Weight
from foveal.models.layers.linear import LinearFactory
from foveal.models.loading.lazy import LazyWeight
from foveal.models.vision.adapters import TileInputs, VisionAdapter
from foveal.models.vision.tower import TowerConverter
from foveal.protocol.prompt import Tile

_HOST = torch.device("cpu")
_SIZES = ("grid", "size")  # the inputs that Python reads, which would have to wait for a GPU


class TransformersEncoder:
    """Runs what is left of the store's model once the decoder has been taken out of it.

    Its embeddings are [tokens, levels, hidden], with one level unless the model uses DeepStack.
    """

    def __init__(
        self, adapter: VisionAdapter, linears: LinearFactory, pause: Callable[[], None]
    ) -> None:
        store = linears.store
        self._kernels = linears.kernels
        self._adapter = adapter
        self._model = store.model
        self._loras = linears.loras
        # While a tile is paused, another may be encoded with another adapter.
        converter = TowerConverter(linears, self._loras.keeping_slots(pause), is_native=True)
        self.splitter = converter.splitter
        for path, module in store.walk():
            if store.has(module):
                store.update(module, "weight", partial(_with_check, name=f"{path}.weight"))
            for name, parameter in module.named_parameters(path, recurse=False):
                _check_finite(parameter, name)
        adapter.fuse_layers(linears, self.splitter)
        for _, module in store.walk():
            converter.convert(module)
            self._move_to_device(module)

    def encode(self, tiles: list[Tile], lora_slot: int = 0) -> list[Tensor]:
        self._loras.slots = None
        if lora_slot:
            self._loras.slots = torch.full([1], lora_slot, device=self._kernels.device)
        inputs = [self._inputs(tile.inputs) for tile in tiles]
        outputs = self._adapter.get_image_features(self._model, inputs)
        return [_checked(tile, output) for tile, output in zip(tiles, outputs, strict=True)]

    def merge(self, tile: Tile, parts: list[Tensor]) -> Tensor:
        parts = [part.squeeze(1) for part in parts]
        return _checked(tile, self._adapter.merge(self._model, self._inputs(tile.inputs), parts))

    def encode_blank(self, num_pixels: int) -> None:
        scaling = {"mean": np.zeros(1, np.float32), "std": np.ones(1, np.float32)}
        blanks = self._adapter.blank_inputs(num_pixels)
        tiles = [self._inputs(arrays | scaling) for arrays in blanks]
        self._adapter.get_image_features(self._model, tiles)

    def _inputs(self, arrays: Mapping[str, NDArray[Any]]) -> TileInputs:
        # The arrays are copied because they may be read-only, which torch's tensors cannot be.
        inputs = {}
        for name, array in arrays.items():
            device = _HOST if name in _SIZES else self._kernels.device
            inputs[name] = upload(array.copy(), device)
        if "pixels" in inputs:
            pixels = (inputs["pixels"] - inputs.pop("mean")) / inputs.pop("std")
            inputs["pixels"] = pixels.to(self._kernels.activation_dtype)
        return inputs

    def _move_to_device(self, module: nn.Module) -> None:
        for parameter in module.parameters(recurse=False):
            parameter.data = self._kernels.place(parameter)
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, buffer.to(self._kernels.device))


def _with_check(lazy_weight: LazyWeight, name: str) -> LazyWeight:
    """Has a dense weight checked when it is read. A packed one's reader checks its scales."""

    def check(weight: Weight) -> Weight:
        if isinstance(weight, Dense):
            _check_finite(weight.values, name)
        return weight

    return lazy_weight.then(check)


def _check_finite(weight: Tensor, name: str) -> None:
    """Refuses a corrupt weight. Warming the encoder up instead would take seconds on a CPU."""
    if weight.is_meta or not weight.numel():
        return
    if not all(bound.isfinite() for bound in weight.aminmax()):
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
