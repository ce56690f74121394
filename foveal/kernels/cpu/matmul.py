"""Matrix products on packed weights. A plain layer is a mixture with one expert."""

from collections.abc import Callable

import numpy as np
from numba import types
from numba.extending import overload

from foveal.kernels.cpu.numba_internals import NO_REFERENCE_COUNTS
from foveal.kernels.cpu.simd import (
    LANES,
    Array,
    gelu_tanh,
    helper,
    kernel,
    load,
    scratch,
    span,
    store,
)
from foveal.kernels.cpu.tile import (
    HEIGHT,
    MAX_SUMS,
    PANELS,
    WIDTH,
    Panels,
    Rows,
    dense_panels,
    multiply,
    widen,
)

FEW_ROWS = 16  # up to which a product waits for memory, and not for arithmetic
_TALLEST = 8 if MAX_SUMS >= 16 else 4  # of the tiles for a few rows
# A band is the rows of one item of work. A taller one reads the weight less often.
_MIN_BAND_ROWS = 96
_MAX_BAND_ROWS = 576
_BLOCK_BYTES = 2048  # of each row, for which four panels stay in the cache


def _for_many_rows(weight: Panels, block: Array, start: int, stop: int) -> Panels:
    """Returns the panels that a large product reads: a widened copy, or the weight's own."""
    raise TypeError("_for_many_rows() exists only inside a kernel")


@overload(_for_many_rows, jit_options={"forceinline": True, **NO_REFERENCE_COUNTS}, strict=False)
def _choose_panels(
    weight: types.Type, block: types.Type, start: types.Type, stop: types.Type
) -> Callable[..., Panels]:
    def in_place(weight: Panels, block: Array, start: int, stop: int) -> Panels:
        return weight

    def copied(weight: Panels, block: Array, start: int, stop: int) -> Panels:
        widen(block, weight, start, stop)
        panels: Panels = dense_panels(block, start)
        return panels

    is_ready = block.dtype in (types.int8, weight.types[0].dtype)
    return in_place if is_ready else copied


@helper
def _multiply_band(
    x: Rows, first: int, stop: int, weight: Panels, block: Array, totals: Array
) -> None:
    """Sets `totals` to the product of some rows and four panels.

    A few rows unpack the weight as they read it. Many share a copy of it in `block`.
    """
    depth = x.values.shape[1]
    step = block.shape[1] * 4 // x.values.itemsize
    if stop - first <= _TALLEST // 2:
        step = depth
    for start in range(0, depth, step):
        inputs = (start, min(start + step, depth))
        adds = start > 0
        if stop - first > FEW_ROWS:
            panels = _for_many_rows(weight, block, start, inputs[1])
            for row in range(first, stop, HEIGHT):
                multiply(HEIGHT, totals[row - first :], adds, x, (row, stop), panels, inputs)
            continue
        for row in range(first, stop, _TALLEST):
            sums = totals[row - first :]
            rows = (row, stop)
            if stop - row == 1:
                multiply(1, sums, adds, x, rows, weight, inputs)
            elif stop - row == 2:
                multiply(2, sums, adds, x, rows, weight, inputs)
            elif _TALLEST == 4 or stop - row <= 4:
                multiply(4, sums, adds, x, rows, weight, inputs)
            else:
                multiply(_TALLEST, sums, adds, x, rows, weight, inputs)


@helper
def write_row(
    totals: Array,
    first_panel: int,
    gap: int,
    output_scales: Array,
    bias: Array,
    applies_gelu: bool,
    out: Array,
) -> None:
    """Scales a row's 64 totals, adds the bias, and writes those that `out` has room for."""
    for p in range(PANELS):
        at = (first_panel + p * gap) * LANES
        values = load(totals, p * LANES) * load(output_scales, at) + load(bias, at)
        if applies_gelu:
            values = gelu_tanh(values)
        if at + LANES <= len(out):
            store(out, at, values)
        else:
            store(totals, 0, values)
            for i in range(len(out) - at):
                out[at + i] = totals[i]


@helper
def choose_band_rows(num_rows: int, num_tiles: int, num_tasks: int) -> int:
    """Returns the tallest band that leaves each task an item."""
    return min(max(num_rows * num_tiles // num_tasks, _MIN_BAND_ROWS), _MAX_BAND_ROWS)


@helper
def _count_bands(offsets: Array, expert: int, band_rows: int) -> int:
    return int(-((offsets[expert] - offsets[expert + 1]) // band_rows))


@kernel()
def matmul(
    values: Array,
    row_scales: Array,
    row_sums: Array,
    words: Array,
    scales: Array,
    zeros: Array,
    high_bytes: Array,
    group_size: int,
    output_scales: Array,
    bias: Array,
    applies_gelu: bool,
    order: Array,
    offsets: Array,
    out: Array,
    task_id: int,
    num_tasks: int,
) -> None:
    """Multiplies each expert's rows, which begin at its entry in `offsets`, by its weight.

    The weight's arrays have a leading axis of experts. Row i's result goes to `out[order[i]]`.
    """
    x = Rows(values, row_scales, row_sums)
    num_tiles = words.shape[1] // PANELS
    num_groups = max(1, _BLOCK_BYTES // (group_size * values.itemsize))
    num_words = num_groups * group_size * values.itemsize // 4
    block = scratch((PANELS, num_words, 4 * LANES // values.itemsize), values.dtype)
    band_rows = choose_band_rows(len(values), num_tiles, num_tasks)
    totals = scratch((min(len(values), band_rows) + 2 * HEIGHT, WIDTH), np.float32)
    num_items = 0
    for expert in range(len(words)):
        num_items += _count_bands(offsets, expert, band_rows) * num_tiles
    start, stop = span(num_items, task_id, num_tasks)

    for expert in range(len(words)):
        low = offsets[expert]
        high = offsets[expert + 1]
        num_bands = _count_bands(offsets, expert, band_rows)
        for item in range(max(start, 0), min(stop, num_bands * num_tiles)):
            band, tile = divmod(item, num_tiles)
            # Bands are whole tiles high and nearly equal, so that the threads finish together.
            above, below = span(-((low - high) // HEIGHT), band, num_bands)
            first = low + above * HEIGHT
            last = min(low + below * HEIGHT, high)
            if high - low <= FEW_ROWS:
                # A few rows wait for memory, so each of the four reads goes on in the next item.
                panel = tile
                gap = num_tiles
            else:
                panel = tile * PANELS
                gap = 1
            weight = Panels(
                words=words[expert],
                scales=scales[expert],
                zeros=zeros[expert],
                high_bytes=high_bytes,
                group_size=group_size,
                first=panel,
                gap=gap,
                origin=0,
            )
            _multiply_band(x, first, last, weight, block, totals)
            for row in range(first, last):
                target = out[order[row] if len(order) else row]
                sums = totals[row - first]
                write_row(sums, panel, gap, output_scales[expert], bias, applies_gelu, target)
        start -= num_bands * num_tiles
        stop -= num_bands * num_tiles
