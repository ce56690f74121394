"""Multiplies a few float32 rows by integer codes, without unpacking the codes to float32.

Each group of a row is written as three int8 digits, which keep 24 bits of its largest input. That
is as fine as float32's own sum, and three 8-bit products take a third of the instructions.
"""

from typing import Any

import numpy as np

from foveal.kernels.cpu.matmul import BLOCK_BYTES, write_row
from foveal.kernels.cpu.rows import nearest_whole, store_bytes
from foveal.kernels.cpu.simd import (
    LANES,
    kernel,
    lane_max,
    lane_sum,
    larger,
    load,
    scratch,
    span,
    splat,
    store,
)
from foveal.kernels.cpu.tile import PANELS, WIDTH, Panels, Rows, multiply

NUM_DIGITS = 3


@kernel()
def split(
    x: Any, group_size: int, largest: int, splits: bool, out: Any, scales: Any, sums: Any
) -> None:
    """Writes a row of `out` for each digit. A value that is not finite makes its sums NaN."""
    depth, rest, base = x.shape[1], scratch((group_size,), np.float32), np.float32(2 * largest)
    for row in range(len(x)):
        for group, start in enumerate(range(0, depth, group_size)):
            size, peaks = min(group_size, depth - start), splat(1e-20)
            for i in range(0, size, LANES):
                inputs = load(x[row], start + i)
                peaks = larger(peaks, larger(inputs, 0.0 - inputs))
                store(rest, i, inputs)
            scale = lane_max(peaks) / np.float32(largest)
            factor = np.float32(1) / scale
            for digit in range(row * NUM_DIGITS, (row + 1) * NUM_DIGITS):
                total = splat(0.0)
                for i in range(0, size, LANES):
                    whole = nearest_whole(load(rest, i) * factor)
                    store_bytes(out[digit], start + i, whole, splits)
                    store(rest, i, load(rest, i) * factor - whole)
                    total = total + whole
                scales[digit, group], sums[digit, group] = scale, lane_sum(total)
                scale, factor = scale / base, base


@kernel()
def matmul(
    values: Any,
    row_scales: Any,
    row_sums: Any,
    words: Any,
    scales: Any,
    zeros: Any,
    high_bytes: Any,
    output_scales: Any,
    bias: Any,
    group_size: int,
    order: Any,
    offsets: Any,
    out: Any,
    task_id: int,
    num_tasks: int,
) -> None:
    """Does what `matmul.matmul` does, with rows that `split` has written."""
    x, num_tiles, depth = (
        Rows(values, row_scales, row_sums),
        words.shape[1] // PANELS,
        values.shape[1],
    )
    totals, used = scratch((len(values), WIDTH), np.float32), np.flatnonzero(np.diff(offsets))
    for item in range(*span(len(used) * num_tiles, task_id, num_tasks)):
        expert, tile = used[item // num_tiles], item % num_tiles
        low, high = offsets[expert], offsets[expert + 1]
        weight = Panels(
            words[expert], scales[expert], zeros[expert], high_bytes, group_size, tile, num_tiles, 0
        )
        step = depth if high - low == 1 else max(1, BLOCK_BYTES // 4 // group_size) * group_size
        for start in range(0, depth, step):
            inputs = start, min(start + step, depth)
            for first in range(low * NUM_DIGITS, high * NUM_DIGITS, NUM_DIGITS):
                rows = first, first + NUM_DIGITS
                multiply(NUM_DIGITS, totals[first:], start > 0, x, rows, weight, inputs)
        for row in range(low, high):
            own = totals[row * NUM_DIGITS]
            for at in range(0, WIDTH, LANES):
                store(own, at, load(own, at) + (load(own, at + WIDTH) + load(own, at + 2 * WIDTH)))
            target = out[order[row] if len(order) else row]
            write_row(own, weight, output_scales[expert], bias, target)
