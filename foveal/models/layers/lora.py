"""Adds LoRA adapters to a model's layers. Each row of a batch takes the adapter in its own slot."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from foveal.kernels.lora import LoraWeights
from foveal.kernels.reference import Kernels, Linear
from foveal.models.layers.embedding import Embedding
from foveal.models.loading.store import Origin

# Returns a module's A [rank, inputs] and scaled B [outputs, rank], or None if it is not adapted.
ReadPair = Callable[[str], tuple[Tensor, Tensor] | None]


class LoraLayers:
    """The layers of one decoder or one encoder that have slots for adapters.

    `slots` says which adapter each row of the next layers takes, or has one slot for every row.
    It is None if no row has an adapter. The layers read it here, so no other layer passes it on.
    """

    def __init__(self, num_slots: int = 0, max_rank: int = 0) -> None:
        self.num_slots = num_slots
        self.max_rank = max_rank
        self.slots: Tensor | None = None
        self.module_names: set[str] = set()
        self._layers: list[_LoraLinear | _LoraEmbedding] = []

    def adapt_linear(
        self, base: Linear, origins: Sequence[Origin], num_inputs: int, kernels: Kernels
    ) -> Linear:
        """Returns the layer with slots. It has an origin for each projection that it fuses."""
        if not self.num_slots:
            return base
        weights = self.allocate(num_inputs, [len(origin.outputs) for origin in origins], kernels)
        layer = _LoraLinear(self, base, origins, weights, kernels)
        self._layers.append(layer)
        self.module_names.update(origin.module_name for origin in origins)
        return layer

    def adapt_embedding(
        self, base: Embedding, module_name: str, kernels: Kernels
    ) -> Callable[[Tensor], Tensor]:
        if not self.num_slots:
            return base
        layer = _LoraEmbedding(self, base, module_name, kernels)
        self._layers.append(layer)
        self.module_names.add(module_name)
        return layer

    def allocate(self, num_inputs: int, sizes: Sequence[int], kernels: Kernels) -> LoraWeights:
        return LoraWeights.empty(
            num_slots=self.num_slots,
            max_rank=self.max_rank,
            num_inputs=num_inputs,
            sizes=sizes,
            device=kernels.device,
            dtype=kernels.activation_dtype,
        )

    def load(self, slot: int, read_pair: ReadPair) -> None:
        for layer in self._layers:
            layer.load(slot, read_pair)

    def keep_rows(self, take: Callable[[Tensor], Tensor]) -> None:
        """Follows a model that goes on with only some of its rows."""
        if self.slots is not None:
            self.slots = take(self.slots)

    def keeping_slots(self, pause: Callable[[], None]) -> Callable[[], None]:
        """Returns a pause that restores `slots`, which other work may have changed during it."""

        def pause_and_restore() -> None:
            slots = self.slots
            pause()
            self.slots = slots

        return pause_and_restore


class _LoraLinear:
    def __init__(
        self,
        layers: LoraLayers,
        base: Linear,
        origins: Sequence[Origin],
        weights: LoraWeights,
        kernels: Kernels,
    ) -> None:
        self._layers = layers
        self._base = base
        self._origins = origins
        self._weights = weights
        self._add_lora = kernels.lora(weights)

    def __call__(self, x: Tensor) -> Tensor:
        out = self._base(x)
        slots = self._layers.slots
        if slots is not None:
            rows = x.reshape(-1, x.shape[-1]).contiguous()
            out = out.contiguous()
            self._add_lora(out.view(len(rows), -1), rows, slots.expand(len(rows)).contiguous())
        return out

    def load(self, slot: int, read_pair: ReadPair) -> None:
        """Cuts and reorders each projection's A and B as its weight was."""
        self._weights.clear(slot)
        for part, origin in enumerate(self._origins):
            pair = read_pair(origin.module_name)
            if pair:
                lora_a, lora_b = pair
                self._weights.put(slot, part, lora_a[:, origin.inputs], lora_b[origin.outputs])


class _LoraEmbedding:
    """Looks each token up in A. The kernel then applies B, with the identity in place of A."""

    def __init__(
        self, layers: LoraLayers, base: Embedding, module_name: str, kernels: Kernels
    ) -> None:
        vocab_size, hidden_size = base.weight.shape
        self._layers = layers
        self._base = base
        self._module_name = module_name
        self._weights = layers.allocate(layers.max_rank, [hidden_size], kernels)
        self._tables = self._weights.lora_a.new_empty(layers.num_slots, vocab_size, layers.max_rank)
        self._add_lora = kernels.lora(self._weights)
        self._used_slots: set[int] = set()

    def __call__(self, token_ids: Tensor) -> Tensor:
        embeds = self._base(token_ids)
        slots = self._layers.slots
        if slots is not None and self._used_slots:
            # The kernel reads no row whose slot has no table.
            self._add_lora(embeds, self._tables[slots - 1, token_ids], slots)
        return embeds

    def load(self, slot: int, read_pair: ReadPair) -> None:
        self._weights.clear(slot)
        self._used_slots.discard(slot)
        pair = read_pair(self._module_name)
        if not pair:
            return
        lora_a, lora_b = pair
        rank = len(lora_a)
        self._tables[slot - 1].zero_()
        self._tables[slot - 1, :, :rank] = lora_a.T
        self._weights.put(
            slot, 0, torch.eye(rank, self._layers.max_rank), lora_b * self._base.scale
        )
        self._used_slots.add(slot)
