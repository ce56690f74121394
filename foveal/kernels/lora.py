"""The weights of the LoRA adapters that one batch can use, and their product in plain torch."""

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

# Takes `out` [rows, outputs], `x` [rows, inputs] and each row's slot, and adds B @ A @ x to `out`.
# Slots are counted from 1. A row of slot 0 has no adapter, and stays as it is.
AddLora = Callable[[Tensor, Tensor, Tensor], None]


class LoraWeights(NamedTuple):
    """A linear layer's A and B for each slot. They are overwritten in place, as graphs hold them.

    A fused layer has a part for each projection, with an A and a rank of its own. What lies past
    a part's rank is never read.
    """

    lora_a: Tensor  # [slots, parts, max_rank, inputs]
    lora_b: Tensor  # [slots, max_rank, outputs] transposed, with the adapter's scaling in it
    ranks: Tensor  # [slots, parts] 0 where the adapter leaves a part alone
    offsets: Tensor  # [parts + 1] each part's first output
    sizes: Sequence[int]  # each part's number of outputs, on the host

    @classmethod
    def empty(
        cls,
        num_slots: int,
        max_rank: int,
        num_inputs: int,
        sizes: Sequence[int],
        device: torch.device,
        dtype: torch.dtype,
    ) -> "LoraWeights":
        lora_a = torch.empty(
            num_slots, len(sizes), max_rank, num_inputs, dtype=dtype, device=device
        )
        return cls(
            lora_a=lora_a,
            lora_b=lora_a.new_empty(num_slots, max_rank, sum(sizes)),
            ranks=torch.zeros(num_slots, len(sizes), dtype=torch.int32, device=device),
            offsets=torch.tensor([0, *accumulate(sizes)], dtype=torch.int32, device=device),
            sizes=tuple(sizes),
        )

    def clear(self, slot: int) -> None:
        self.ranks[slot - 1].zero_()

    def put(self, slot: int, part: int, lora_a: Tensor, lora_b: Tensor) -> None:
        """Writes one part's A [rank, inputs] and B [outputs, rank]."""
        rank = len(lora_a)
        start = sum(self.sizes[:part])
        self.lora_a[slot - 1, part, :rank] = lora_a
        self.lora_b[slot - 1, :rank, start : start + self.sizes[part]] = lora_b.T
        self.ranks[slot - 1, part].fill_(rank)


def add_lora(weights: LoraWeights, out: Tensor, x: Tensor, slots: Tensor) -> None:
    spans = list(pairwise(accumulate(weights.sizes, initial=0)))
    for index, ranks in enumerate(weights.ranks.tolist()):
        rows = (slots == index + 1).nonzero()[:, 0]
        for part, (start, stop) in enumerate(spans):
            rank = ranks[part]
            shrunk = x[rows] @ weights.lora_a[index, part, :rank].T
            out[rows, start:stop] += shrunk @ weights.lora_b[index, :rank, start:stop]
