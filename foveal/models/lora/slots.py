"""Sizes a model's slots for adapters, and reads an adapter's file into one of them."""

import math
from functools import partial

from safetensors import safe_open
from torch import Tensor, nn

from foveal.config.settings import Settings
from foveal.errors import EngineError
from foveal.models.layers.lora import LoraLayers
from foveal.protocol.lora import FileStamp, Lora, PlacedLora


class LoraSlots:
    """The slots of one rank's decoder and encoder. There are none without `--enable-lora`."""

    def __init__(self, settings: Settings, meta_model: nn.Module) -> None:
        """`meta_model` has only the modules that this rank runs, cut down to its part of them."""
        self.decoder = LoraLayers(settings.num_lora_slots, settings.max_lora_rank)
        self.encoder = LoraLayers(settings.num_lora_slots, settings.max_lora_rank)
        self._module_names = {name for name, _ in meta_model.named_modules()}
        self.num_elements = (
            settings.num_lora_slots * settings.max_lora_rank * _count_inputs_and_outputs(meta_model)
        )

    def load(self, placed: PlacedLora) -> None:
        """Replaces what a slot holds. If that raises, the slot is not to be used."""
        lora = placed.lora
        # A module that never runs here, such as an audio tower, changes no answer.
        wanted = lora.pairs.keys() & self._module_names
        lacking = wanted - self.decoder.module_names - self.encoder.module_names
        if lacking:
            raise _failure(lora, f"adapts {min(lacking)}, which has no slot for it")
        _check_unchanged(lora)
        with safe_open(lora.path, "pt") as stored:
            read_pair = partial(_read_pair, lora, stored)
            self.decoder.load(placed.slot, read_pair)
            self.encoder.load(placed.slot, read_pair)
        _check_unchanged(lora)


def _count_inputs_and_outputs(meta_model: nn.Module) -> int:
    """Adds up the inputs and the outputs of every layer that may get slots."""
    kinds = (nn.Linear, nn.Embedding, nn.Conv2d, nn.Conv3d)
    shapes = [module.weight.shape for module in meta_model.modules() if isinstance(module, kinds)]
    return sum(shape[0] + math.prod(shape[1:]) for shape in shapes)


def _read_pair(lora: Lora, stored: safe_open, module_name: str) -> tuple[Tensor, Tensor] | None:
    """Returns a module's A and scaled B as matrices, even if it is a convolution."""
    pair = lora.pairs.get(module_name)
    if not pair:
        return None
    lora_a = stored.get_tensor(pair.a_name).flatten(1)
    lora_b = stored.get_tensor(pair.b_name).flatten(1)
    return lora_a, lora_b.float() * pair.scaling


def _check_unchanged(lora: Lora) -> None:
    """Refuses other weights under the same key, since the caches would mix the two."""
    if not lora.path.is_file() or FileStamp.of(lora.path) != lora.stamp:
        raise _failure(lora, "has been changed or removed on disk. Restart the server")


def _failure(lora: Lora, fault: str) -> EngineError:
    return EngineError(f"The adapter {lora.name} {fault}.", code="load_failed")
