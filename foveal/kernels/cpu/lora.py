"""Adds each row's own LoRA adapter to a linear layer's result, in vLLM's two steps.

`shrink` multiplies by A and `expand` by B. In both, a task takes a piece of the weights through
every row, so a piece is read from memory once for all the rows that share it.
"""

import numpy as np
from torch import Tensor

from foveal.kernels.cpu.dispatch import Run
from foveal.kernels.cpu.simd import LANES, Array, helper, kernel, lane_sum, load, span, splat, store
from foveal.kernels.lora import LoraWeights

_RANKS_AT_ONCE = 4
_COLUMNS_AT_ONCE = 4 * LANES
_BLOCK_COLUMNS = 512  # of B, which then stay in the cache


class CpuLora:
    """The AddLora of the CPU backend."""

    def __init__(self, weights: LoraWeights, run: Run) -> None:
        self._run = run
        self._lora_a = weights.lora_a.numpy()
        self._lora_b = weights.lora_b.numpy()
        self._ranks = weights.ranks.numpy()
        self._offsets = weights.offsets.numpy()

    def __call__(self, out: Tensor, x: Tensor, slots: Tensor) -> None:
        row_slots = slots.numpy()
        num_rows = len(row_slots)
        _, num_parts, max_rank, _ = self._lora_a.shape
        shrunk = np.empty((num_rows, num_parts, max_rank), np.float32)
        self._run(
            shrink,
            x.numpy(),
            self._lora_a,
            self._ranks,
            row_slots,
            shrunk,
            num_rows=num_rows,
            with_next=True,
        )
        self._run(
            expand,
            shrunk,
            self._lora_b,
            self._ranks,
            self._offsets,
            row_slots,
            out.numpy(),
            num_rows=num_rows,
        )


@kernel()
def shrink(
    x: Array, lora_a: Array, ranks: Array, slots: Array, shrunk: Array, task_id: int, num_tasks: int
) -> None:
    """Sets `shrunk` [rows, parts, max_rank] to each row's product with its own A."""
    num_rows, num_parts, _ = shrunk.shape
    num_groups = -(-ranks.max() // _RANKS_AT_ONCE)
    for item in range(*span(num_groups * num_parts * num_rows, task_id, num_tasks)):
        piece, row = divmod(item, num_rows)
        group, part = divmod(piece, num_parts)
        index = slots[row] - 1
        first = group * _RANKS_AT_ONCE
        if index >= 0 and first < ranks[index, part]:
            last = ranks[index, part] - 1
            _shrink_row(x[row], lora_a[index, part], first, last, shrunk[row, part])


@helper
def _shrink_row(x: Array, lora_a: Array, first: int, last: int, shrunk: Array) -> None:
    """Multiplies by four rows of A from the `first`. Any past the `last` repeat that one."""
    width = len(x)
    rows = (first, min(first + 1, last), min(first + 2, last), min(first + 3, last))
    sum_0 = sum_1 = sum_2 = sum_3 = splat(0.0)
    num_whole = width - width % LANES
    for i in range(0, num_whole, LANES):
        inputs = load(x, i)
        sum_0 = sum_0 + inputs * load(lora_a, rows[0] * width + i)
        sum_1 = sum_1 + inputs * load(lora_a, rows[1] * width + i)
        sum_2 = sum_2 + inputs * load(lora_a, rows[2] * width + i)
        sum_3 = sum_3 + inputs * load(lora_a, rows[3] * width + i)
    totals = (lane_sum(sum_0), lane_sum(sum_1), lane_sum(sum_2), lane_sum(sum_3))
    for j in range(_RANKS_AT_ONCE):
        total = totals[j]
        for i in range(num_whole, width):
            total += x[i] * lora_a[rows[j], i]
        shrunk[rows[j]] = total


@kernel()
def expand(
    shrunk: Array,
    lora_b: Array,
    ranks: Array,
    offsets: Array,
    slots: Array,
    out: Array,
    task_id: int,
    num_tasks: int,
) -> None:
    """Adds to `out` the product of each row of `shrunk` with its own B."""
    num_rows, num_parts, _ = shrunk.shape
    num_blocks = -(-out.shape[1] // _BLOCK_COLUMNS)
    for item in range(*span(num_blocks * num_rows, task_id, num_tasks)):
        block, row = divmod(item, num_rows)
        index = slots[row] - 1
        if index < 0:
            continue
        for part in range(num_parts):
            start = max(block * _BLOCK_COLUMNS, offsets[part])
            stop = min((block + 1) * _BLOCK_COLUMNS, offsets[part + 1])
            rank = ranks[index, part]
            if rank and start < stop:
                _expand_row(shrunk[row, part], rank, lora_b[index], start, stop, out[row])


@helper
def _expand_row(shrunk: Array, rank: int, lora_b: Array, start: int, stop: int, out: Array) -> None:
    width = len(out)
    rest = stop - (stop - start) % _COLUMNS_AT_ONCE
    for column in range(start, rest, _COLUMNS_AT_ONCE):
        sum_0 = sum_1 = sum_2 = sum_3 = splat(0.0)
        for r in range(rank):
            at = r * width + column
            factor = splat(shrunk[r])
            sum_0 = sum_0 + factor * load(lora_b, at)
            sum_1 = sum_1 + factor * load(lora_b, at + LANES)
            sum_2 = sum_2 + factor * load(lora_b, at + 2 * LANES)
            sum_3 = sum_3 + factor * load(lora_b, at + 3 * LANES)
        store(out, column, load(out, column) + sum_0)
        store(out, column + LANES, load(out, column + LANES) + sum_1)
        store(out, column + 2 * LANES, load(out, column + 2 * LANES) + sum_2)
        store(out, column + 3 * LANES, load(out, column + 3 * LANES) + sum_3)
    for column in range(rest, stop):
        total = np.float32(0)
        for r in range(rank):
            total += shrunk[r] * lora_b[r, column]
        out[column] += total
