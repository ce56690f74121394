"""Describes sequences that lie end to end along the rows of one tensor."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import accumulate, pairwise

import numpy as np
import torch
from torch import Tensor

from foveal.kernels.transfer import upload


class Segments:
    """Where each sequence lies among a tensor's rows.

    The lengths are on the host too, so that a launch is sized without reading the device.
    """

    def __init__(self, lengths: Sequence[int], start_loc: Tensor) -> None:
        self.lengths = lengths
        self.max_length = max(lengths)
        self.start_loc = start_loc  # [segments + 1] where each begins: flash attention's cu_seqlens
        self._blocks: dict[tuple[int, int, int], Tensor] = {}

    @classmethod
    def of(cls, lengths: Sequence[int], device: torch.device) -> "Segments":
        return cls(lengths, upload(np.cumsum([0, *lengths]), device))

    @cached_property
    def decode_span(self) -> int:
        """Counts the segments up to the last that has one row. The scheduler puts those first."""
        return max((i for i, length in enumerate(self.lengths, 1) if length == 1), default=0)

    def take_last(self, rows: Tensor) -> Tensor:
        """Returns each segment's last row. Nothing is copied if that is every row."""
        return rows if self.max_length == 1 else rows[self.start_loc[1:] - 1]

    def take_mean(self, rows: Tensor) -> Tensor:
        """Returns the mean of each segment's rows, which is summed in float32."""
        # `unsafe` leaves out a check of the offsets, which would wait for a GPU.
        means = torch.segment_reduce(rows.float(), "mean", offsets=self.start_loc, unsafe=True)
        return means.to(rows.dtype)

    def repeat(self, values: Tensor) -> Tensor:
        """Returns each segment's value once for each of its rows."""
        return values.repeat_interleave(self.start_loc.diff(), output_size=sum(self.lengths))

    def spans(self) -> Iterator[tuple[int, int]]:
        """Yields each segment's first row, and the row after its last."""
        return pairwise(accumulate(self.lengths, initial=0))

    def blocks(self, size: int, rows_per_token: int = 1, min_length: int = 1) -> Tensor:
        """Cuts each segment of `min_length` or more into blocks of `size` rows.

        Returns [blocks, 2]: each one's segment, and its first row within that. A kernel launches a
        program for each. The list is made once for all the layers, and lives as long as this does.
        """
        key = size, rows_per_token, min_length
        if key not in self._blocks:
            lengths = np.array(self.lengths)
            counts = -(-lengths * rows_per_token // size)
            counts[lengths < min_length] = 0
            segments = np.repeat(np.arange(len(counts)), counts)
            first_rows = (np.arange(len(segments)) - (counts.cumsum() - counts)[segments]) * size
            self._blocks[key] = upload(np.stack([segments, first_rows], 1), self.start_loc.device)
        return self._blocks[key]
