"""Matrix products on packed weights. A plain layer is a mixture with one expert."""

from typing import Any

import numpy as np
from numba import types
from numba.extending import overload

from foveal.kernels.cpu.simd import LANES, helper, kernel, load, scratch, span, store
from foveal.kernels.cpu.tile import HEIGHT, MAX_SUMS, PANELS, WIDTH, Panels, Rows, multiply, widen

FEW_ROWS = 16  # for which a weight is unpacked as it is read, and not into a block
_TALLEST = 8 if MAX_SUMS >= 16 else 4
_MIN_BAND_ROWS, _MAX_BAND_ROWS = 96, 576  # a taller band reads the weight less often
BLOCK_BYTES = 2048  # of each row, for which four panels stay in the cache


def _for_many_rows(weight: Any, block: Any, start: int, stop: int) -> Any:
    """Returns the panels that a large product reads: a widened copy, or the weight's own."""
    raise TypeError("_for_many_rows() exists only inside a kernel")


@overload(_for_many_rows, jit_options={"forceinline": True, "_nrt": False}, strict=False)
def _choose_panels(weight: Any, block: Any, start: Any, stop: Any) -> Any:
    def copied(weight: Any, block: Any, start: int, stop: int) -> Any:
        widen(block, weight, start, stop)
        return Panels(block, weight.scales, weight.zeros, weight.high_bytes, 0, 0, 1, start)

    is_ready = block.dtype in (types.int8, weight.types[0].dtype)
    return (lambda weight, block, start, stop: weight) if is_ready else copied


@helper
def _multiply_band(x: Any, first: int, stop: int, weight: Any, block: Any, totals: Any) -> None:
    """Sets `totals` to the product of some rows and four panels."""
    depth, step = x.values.shape[1], block.shape[1] * 4 // x.values.itemsize
    if stop - first <= _TALLEST // 2:
        step = depth
    for start in range(0, depth, step):
        inputs, adds = (start, min(start + step, depth)), start > 0
        if stop - first > FEW_ROWS:
            panels = _for_many_rows(weight, block, start, inputs[1])
            for row in range(first, stop, HEIGHT):
                multiply(HEIGHT, totals[row - first :], adds, x, (row, stop), panels, inputs)
            continue
        for row in range(first, stop, _TALLEST):
            own, rows = totals[row - first :], (row, stop)
            if stop - row == 1:
                multiply(1, own, adds, x, rows, weight, inputs)
            elif stop - row == 2:
                multiply(2, own, adds, x, rows, weight, inputs)
            elif _TALLEST == 4 or stop - row <= 4:
                multiply(4, own, adds, x, rows, weight, inputs)
            else:
                multiply(_TALLEST, own, adds, x, rows, weight, inputs)


@helper
def write_row(totals: Any, weight: Any, output_scales: Any, bias: Any, out: Any) -> None:
    for p in range(PANELS):
        at = (weight.first + p * weight.gap) * LANES
        values = load(totals, p * LANES) * load(output_scales, at) + load(bias, at)
        if at + LANES <= len(out):
            store(out, at, values)
        else:
            store(totals, 0, values)
            for i in range(len(out) - at):
                out[at + i] = totals[i]


@helper
def _count_bands(offsets: Any, expert: int, band_rows: int) -> int:
    return int(-((offsets[expert] - offsets[expert + 1]) // band_rows))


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
    """Multiplies each expert's rows, which begin at its entry in `offsets`, by its weight.

    The weight's arrays have a leading axis of experts. Row i's result goes to `out[order[i]]`.
    """
    x, num_tiles = Rows(values, row_scales, row_sums), words.shape[1] // PANELS
    num_groups = max(1, BLOCK_BYTES // (group_size * values.itemsize))
    sizes = (PANELS, num_groups * group_size * values.itemsize // 4, 4 * LANES // values.itemsize)
    block = scratch(sizes, values.dtype)
    band_rows = min(max(len(values) * num_tiles // num_tasks, _MIN_BAND_ROWS), _MAX_BAND_ROWS)
    totals = scratch((min(len(values), band_rows) + 2 * HEIGHT, WIDTH), np.float32)
    num_items = 0
    for expert in range(len(words)):
        num_items += _count_bands(offsets, expert, band_rows) * num_tiles
    start, stop = span(num_items, task_id, num_tasks)

    for expert in range(len(words)):
        low, high = offsets[expert], offsets[expert + 1]
        num_bands = _count_bands(offsets, expert, band_rows)
        for item in range(max(start, 0), min(stop, num_bands * num_tiles)):
            band, tile = divmod(item, num_tiles)
            # Bands are whole tiles high and nearly equal, so that the threads finish together.
            above, below = span(-((low - high) // HEIGHT), band, num_bands)
            first, last = low + above * HEIGHT, min(low + below * HEIGHT, high)
            # A few rows are bound by memory, so each of the four reads goes on in the next item.
            panel, gap = (tile, num_tiles) if high - low <= FEW_ROWS else (tile * PANELS, 1)
            weight = Panels(
                words[expert], scales[expert], zeros[expert], high_bytes, group_size, panel, gap, 0
            )
            _multiply_band(x, first, last, weight, block, totals)
            for row in range(first, last):
                target = out[order[row] if len(order) else row]
                write_row(totals[row - first], weight, output_scales[expert], bias, target)
        start, stop = start - num_bands * num_tiles, stop - num_bands * num_tiles
