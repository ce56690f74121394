"""Large products through oneDNN. Each block of a packed weight is expanded for it, and dropped."""

from collections.abc import Sequence

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from foveal.kernels.cpu import formats, onednn
from foveal.kernels.cpu.formats import FLOATS, INTS
from foveal.kernels.cpu.matmul import choose_band_rows, write_row
from foveal.kernels.cpu.numba_internals import Context, Signature, TypingContext
from foveal.kernels.cpu.onednn import DEPTH_MULTIPLE, ROW_MULTIPLE
from foveal.kernels.cpu.rows import BYTE_ZERO
from foveal.kernels.cpu.simd import (
    LANES,
    Array,
    Intrinsic,
    address,
    helper,
    kernel,
    load,
    round_up,
    scratch,
    span,
    store,
    vector,
)
from foveal.kernels.cpu.tile import PANELS, WIDTH, Panels, widen

_BLOCK_INPUTS = 512  # of bfloat16
# oneDNN compiles a function for each size that it is called with, so the sizes are few.
_ROWS_AT_ONCE = 6 * ROW_MULTIPLE


@numba.njit
def _list_bands(offsets: Array, band_rows: int) -> Array:
    """Divides each expert's rows into nearly equal bands. Returns each one's expert and rows."""
    bands = np.empty((len(offsets) + offsets[-1] // band_rows, 3), np.int64)
    count = 0
    for expert in range(len(offsets) - 1):
        low = offsets[expert]
        high = offsets[expert + 1]
        num_bands = -((low - high) // band_rows)
        for band in range(num_bands):
            above, below = span(-((low - high) // ROW_MULTIPLE), band, num_bands)
            bands[count, 0] = expert
            bands[count, 1] = low + above * ROW_MULTIPLE
            bands[count, 2] = min(low + below * ROW_MULTIPLE, high)
            count += 1
    return bands[:count]


@helper
def _multiply_bfloat16(
    functions: Array, x: Array, weight: Panels, depth: int, block: Array, totals: Array
) -> None:
    """Sets `totals` to the product of four panels and `x`, which is [parts, rows, inputs]."""
    step = _count_block_inputs(weight.group_size)
    for start in range(0, depth, step):
        count = min(step, depth - start)
        padded = round_up(count, DEPTH_MULTIPLE)
        widen(block, weight, start, start + count)
        block[count // 2 : padded // 2] = 0
        for row in range(0, x.shape[1], _ROWS_AT_ONCE):
            height = round_up(min(_ROWS_AT_ONCE, x.shape[1] - row), ROW_MULTIPLE)
            for part in range(len(x)):
                adds = start > 0 or part > 0
                left = x[part, row:, start:]
                onednn.multiply(functions, totals[row:], adds, left, height, block, padded)


@helper
def _count_block_inputs(group_size: int) -> int:
    return max(1, _BLOCK_INPUTS // group_size) * group_size


@kernel()
def matmul_bfloat16(
    functions: Array,
    values: Array,
    words: Array,
    scales: Array,
    zeros: Array,
    high_bytes: Array,
    group_size: int,
    depth: int,
    output_scales: Array,
    bias: Array,
    applies_gelu: bool,
    order: Array,
    offsets: Array,
    out: Array,
    task_id: int,
    num_tasks: int,
) -> None:
    """Does what `matmul.matmul` does, for the rows that `rows.to_bfloat16` has written."""
    num_tiles = words.shape[1] // PANELS
    band_rows = choose_band_rows(offsets[-1], num_tiles, num_tasks)
    bands = _list_bands(offsets, band_rows)
    num_words = round_up(_count_block_inputs(group_size), DEPTH_MULTIPLE) // 2
    block = scratch((num_words, 2 * WIDTH), np.int16)
    totals = scratch((band_rows + 2 * ROW_MULTIPLE, WIDTH), np.float32)
    for item in range(*span(len(bands) * num_tiles, task_id, num_tasks)):
        band, tile = divmod(item, num_tiles)
        expert, first, last = bands[band]
        weight = Panels(
            words=words[expert],
            scales=scales[expert],
            zeros=zeros[expert],
            high_bytes=high_bytes,
            group_size=group_size,
            first=tile * PANELS,
            gap=1,
            origin=0,
        )
        _multiply_bfloat16(functions, values[:, first:last], weight, depth, block, totals)
        for row in range(first, last):
            target = out[order[row] if len(order) else row]
            sums = totals[row - first]
            write_row(sums, weight.first, 1, output_scales[expert], bias, applies_gelu, target)
    onednn.release(functions)


@intrinsic
def _load_difference(
    _: TypingContext, sums: types.Type, i: types.Type, excess: types.Type, j: types.Type
) -> Intrinsic:
    """Returns sixteen int32 of `sums` less sixteen of `excess`, as float32."""

    def emit(
        context: Context, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]
    ) -> ir.Value:
        left = formats.read_as(builder, address(context, builder, sums, args[0], args[1]), INTS)
        right = formats.read_as(builder, address(context, builder, excess, args[2], args[3]), INTS)
        return builder.sitofp(builder.sub(left, right), FLOATS)

    return vector(sums, types.intp, excess, types.intp), emit


@helper
def _center_codes(panels: Array, start: int, count: int, block: Array) -> None:
    """Copies some inputs of four panels into `block`, as signed bytes."""
    for word in range(count // 4):
        for p in range(PANELS):
            source = panels[p, start // 4 + word]
            target = block[word, 4 * LANES * p :]
            for i in range(4 * LANES):
                target[i] = source[i] ^ BYTE_ZERO


@helper
def _add_group(
    sums: Array, excess: Array, row_scales: Array, scales: Array, group: int, totals: Array
) -> None:
    """Scales one group's sums, and adds them to `totals`. `scales` are those of four panels."""
    for p in range(PANELS):
        scale = load(scales[p], group * LANES)
        for row in range(len(row_scales)):
            at = row * WIDTH + p * LANES
            total = _load_difference(sums, at, excess, p * LANES) * scale * row_scales[row, group]
            if group:
                total = total + load(totals, at)
            store(totals, at, total)


@kernel()
def matmul_int8(
    functions: Array,
    values: Array,
    row_scales: Array,
    words: Array,
    scales: Array,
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
    """Does what `matmul.matmul` does, for rows and codes that both have BYTE_ZERO as their zero.

    oneDNN takes the rows unsigned. So each sum is too large by the product of a row of zeros.
    """
    depth = values.shape[1]
    num_tiles = words.shape[1] // PANELS
    band_rows = choose_band_rows(offsets[-1], num_tiles, num_tasks)
    bands = _list_bands(offsets, band_rows)
    block = scratch((group_size // 4, 4 * WIDTH), np.int8)
    zero_rows = np.full((ROW_MULTIPLE, group_size), BYTE_ZERO, np.uint8)
    excess = scratch((ROW_MULTIPLE, WIDTH), np.int32)
    sums = scratch((_ROWS_AT_ONCE, WIDTH), np.int32)
    totals = scratch((band_rows + ROW_MULTIPLE, WIDTH), np.float32)
    for item in range(*span(len(bands) * num_tiles, task_id, num_tasks)):
        band, tile = divmod(item, num_tiles)
        expert, first, last = bands[band]
        panel = tile * PANELS
        for group, start in enumerate(range(0, depth, group_size)):
            count = min(group_size, depth - start)
            _center_codes(words[expert, panel:], start, count, block)
            onednn.multiply(functions, excess, False, zero_rows, ROW_MULTIPLE, block, count)
            for row in range(first, last, _ROWS_AT_ONCE):
                stop = min(row + _ROWS_AT_ONCE, last)
                height = round_up(stop - row, ROW_MULTIPLE)
                onednn.multiply(functions, sums, False, values[row:, start:], height, block, count)
                _add_group(
                    sums=sums,
                    excess=excess,
                    row_scales=row_scales[row:stop],
                    scales=scales[expert, panel:],
                    group=group,
                    totals=totals[row - first :],
                )
        for row in range(first, last):
            target = out[order[row] if len(order) else row]
            write_row(
                totals[row - first], panel, 1, output_scales[expert], bias, applies_gelu, target
            )
    onednn.release(functions)
