"""Splits the vision encoder's largest operations on a CPU, so that it can pause inside them.

One layer's attention over a 4-megapixel image takes seconds, and every other request would wait.
"""

import sys
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from foveal.kernels.reference import Kernels
from foveal.kernels.segments import Segments

_FLOPS_PER_THREAD = 2**32  # about 70 ms
_ROW_MULTIPLE = 96  # so that the kernels' blocks of rows stay whole


class Splitter:
    """Runs products and attention in parts of at most `max_flops`, with a pause after each."""

    def __init__(self, kernels: Kernels, pause: Callable[[], None]) -> None:
        self._kernels = kernels
        self._pause = pause
        on_cpu = kernels.device.type == "cpu"
        self.max_flops = _FLOPS_PER_THREAD * torch.get_num_threads() if on_cpu else sys.maxsize

    def linear(self, linear: Callable[[Tensor], Tensor], width: int, x: Tensor) -> Tensor:
        """Applies a linear layer with `width` outputs to some rows of `x` at a time."""
        flops_per_row = 2 * x.shape[-1] * width
        if x.numel() // x.shape[-1] <= self._rows_at_once(flops_per_row):
            return linear(x)
        rows = x.reshape(-1, x.shape[-1])
        out = x.new_empty(len(rows), width)
        for part in self.split_rows(len(rows), flops_per_row):
            out[part] = linear(rows[part])
        return out.view(*x.shape[:-1], width)

    def split_rows(self, num_rows: int, flops_per_row: int) -> Iterator[slice]:
        """Yields the rows of some work in parts, and pauses before each."""
        step = self._rows_at_once(flops_per_row)
        for start in range(0, num_rows, step):
            self._pause()
            yield slice(start, start + step)

    def attention(
        self, queries: Tensor, keys: Tensor, values: Tensor, segments: Segments, scale: float
    ) -> Tensor:
        """Computes `Kernels.encoder_attention` for some segments at a time, or for part of one."""
        attend = self._kernels.encoder_attention
        flops_per_score = 4 * queries.shape[1] * queries.shape[2]
        self._pause()
        if flops_per_score * len(queries) * segments.max_length <= self.max_flops:
            return attend(queries, keys, values, segments, segments, scale)
        out = queries.new_empty(queries.shape)
        start = 0
        for lengths in _runs(segments, self.max_flops // flops_per_score):
            span = slice(start, start + sum(lengths))
            start = span.stop
            run = Segments.of(lengths, queries.device)
            q = queries[span]
            k = keys[span]
            v = values[span]
            if flops_per_score * run.max_length**2 <= self.max_flops:
                out[span] = attend(q, k, v, run, run, scale)
                self._pause()
            else:
                self._attend_in_parts(q, k, v, run, scale, out[span])
        return out

    def _attend_in_parts(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        segment: Segments,
        scale: float,
        out: Tensor,
    ) -> None:
        """Attends within one long segment, for one head and some queries at a time."""
        length, num_heads, head_dim = queries.shape
        step = self._rows_at_once(4 * length * head_dim)
        for head in range(num_heads):
            k, v = (x[:, head : head + 1].contiguous() for x in (keys, values))
            for start in range(0, length, step):
                part = (slice(start, start + step), slice(head, head + 1))
                q = queries[part]
                rows = Segments.of([len(q)], q.device)
                out[part] = self._kernels.encoder_attention(q, k, v, rows, segment, scale)
                self._pause()

    def _rows_at_once(self, flops_per_row: int) -> int:
        return max(1, self.max_flops // flops_per_row // _ROW_MULTIPLE) * _ROW_MULTIPLE


def _runs(segments: Segments, max_scores: int) -> Iterator[list[int]]:
    """Yields the lengths of as many segments at a time as have `max_scores`, or of a single one."""
    run: list[int] = []
    num_scores = 0
    for length in segments.lengths:
        if run and num_scores + length**2 > max_scores:
            yield run
            run = []
            num_scores = 0
        run.append(length)
        num_scores += length**2
    yield run
