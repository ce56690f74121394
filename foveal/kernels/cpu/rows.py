"""Prepares the rows of a product: in the weight's order of inputs, and in the arithmetic's type."""

from collections.abc import Sequence

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from foveal.kernels.cpu import formats
from foveal.kernels.cpu.formats import BYTE, FLOATS, INTS
from foveal.kernels.cpu.numba_internals import Context, Signature, TypingContext
from foveal.kernels.cpu.simd import (
    LANES,
    Array,
    Intrinsic,
    Vector,
    address,
    as_element,
    helper,
    kernel,
    lane_max,
    lane_sum,
    larger,
    load,
    scratch,
    span,
    splat,
    store,
    vector,
)
from foveal.kernels.weights import ROTATED_BLOCK

BYTE_ZERO = 128  # what an unsigned byte holds for zero
_ROUNDER = 1.5 * 2**23  # a float32 this large has no fraction


@helper
def _nearest_whole(value: Vector) -> Vector:
    return value + _ROUNDER - _ROUNDER


@helper
def _source(x: Array, order: Array, row: int) -> int:
    """Returns the index in `x` of a sorted row. `x` has a row for each token or each choice."""
    if len(order):
        return int(order[row] // (len(order) // len(x)))
    return row


@helper
def _copy_padded(source: Array, target: Array) -> None:
    for i in range(len(source)):
        target[i] = as_element(target, source[i])
    for i in range(len(source), len(target)):
        target[i] = 0


@helper
def _reorder(source: Array, columns: Array, target: Array) -> None:
    """Copies a row in the order of `columns`, if there are any, and pads it with zeros."""
    if not len(columns):
        _copy_padded(source, target)
        return
    for i, column in enumerate(columns):
        target[i] = as_element(target, source[column]) if column < len(source) else 0
    for i in range(len(columns), len(target)):
        target[i] = 0


@kernel()
def gather(
    x: Array, order: Array, offsets: Array, columns: Array, out: Array, task_id: int, num_tasks: int
) -> None:
    """Sorts the rows by their expert, and their inputs by its `columns`, where those are given."""
    start, stop = span(len(out), task_id, num_tasks)
    for expert in range(len(columns)):
        for row in range(max(start, offsets[expert]), min(stop, offsets[expert + 1])):
            _reorder(x[_source(x, order, row)], columns[expert], out[row])


@intrinsic
def _transform_lanes(_: TypingContext, value: types.Type) -> Intrinsic:
    """Multiplies a vector by the Hadamard matrix of its size."""

    def emit(
        context: Context, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]
    ) -> ir.Value:
        result = args[0]
        for gap in (1, 2, 4, 8):
            partners = formats.pick(builder, [lane ^ gap for lane in range(LANES)], result)
            signs = FLOATS([-1.0 if lane & gap else 1.0 for lane in range(LANES)])
            result = formats.multiply_add(builder, result, signs, partners)
        return result

    return vector(vector), emit


@intrinsic
def _store_bytes(
    _: TypingContext,
    array: types.Type,
    offset: types.Type,
    value: types.Type,
    evens_first: types.Type,
) -> Intrinsic:
    """Stores whole numbers as int8, or above BYTE_ZERO as uint8.

    `evens_first` orders each eight as int4's codes are read.
    """

    def emit(
        context: Context, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]
    ) -> None:
        octets = builder.trunc(builder.fptosi(args[2], INTS), ir.VectorType(BYTE, LANES))
        if array.dtype == types.uint8:
            octets = builder.add(octets, octets.type(BYTE_ZERO))
        lanes = [first + i for first in (0, 1, 8, 9) for i in (0, 2, 4, 6)]
        chosen = builder.select(args[3], formats.pick(builder, lanes, octets), octets)
        formats.write(builder, address(context, builder, array, args[0], args[1]), chosen)

    return types.void(array, types.intp, vector, types.boolean), emit


@helper
def _rotate_block(source: Array, factors: Array, at: int, target: Array, to: int) -> Vector:
    """Applies the factors and Hadamard's matrix, and returns each lane's largest magnitude."""
    a = load(source, at) * load(factors, at)
    b = load(source, at + 16) * load(factors, at + 16)
    c = load(source, at + 32) * load(factors, at + 32)
    d = load(source, at + 48) * load(factors, at + 48)
    a, b = a + b, a - b
    c, d = c + d, c - d
    peaks = splat(0.0)
    for i, part in enumerate((a + c, b + d, a - c, b - d)):
        turned = _transform_lanes(part)
        store(target, to + i * LANES, turned)
        peaks = larger(peaks, larger(turned, 0.0 - turned))
    return peaks


@kernel()
def rotate_and_round(
    x: Array,
    order: Array,
    factors: Array,
    group_size: int,
    largest: int,
    evens_first: bool,
    out: Array,
    scales: Array,
    sums: Array,
    task_id: int,
    num_tasks: int,
) -> None:
    """Rounds each group of each row to bytes. A value that is not finite makes its scale NaN."""
    depth = out.shape[1]
    rotated = scratch((group_size,), np.float32)
    padded = np.empty(depth, np.float32)
    for row in range(*span(len(scales), task_id, num_tasks)):
        source = x[_source(x, order, row)]
        if len(source) < depth:
            _copy_padded(source, padded)
            source = padded
        for group, start in enumerate(range(0, depth, group_size)):
            size = min(group_size, depth - start)
            peaks = splat(1e-30)
            total = splat(0.0)
            for i in range(0, size, ROTATED_BLOCK):
                peaks = larger(peaks, _rotate_block(source, factors, start + i, rotated, i))
            scale = lane_max(peaks) / np.float32(largest)
            factor = np.float32(1) / scale
            for i in range(0, size, LANES):
                whole = _nearest_whole(load(rotated, i) * factor)
                _store_bytes(out, row * depth + start + i, whole, evens_first)
                total = total + whole
            sums[row, group] = lane_sum(total)
            scales[row, group] = np.nan if np.isnan(sums[row, group]) else scale


@intrinsic
def _store_bfloat16(
    _: TypingContext, array: types.Type, offset: types.Type, value: types.Type
) -> Intrinsic:
    """Rounds a vector to bfloat16, and stores it."""

    def emit(
        context: Context, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]
    ) -> None:
        rounded = formats.to_bfloat16(builder, args[2])
        formats.write(builder, address(context, builder, array, args[0], args[1]), rounded)

    return types.void(array, types.intp, vector), emit


@kernel()
def to_bfloat16(
    x: Array,
    order: Array,
    offsets: Array,
    columns: Array,
    factors: Array,
    out: Array,
    task_id: int,
    num_tasks: int,
) -> None:
    """Does what `gather` does, rotates the rows if there are `factors`, and rounds them for oneDNN.

    `out` is [parts, rows, inputs]. A second part gets what rounding took from the first, so the
    two add up to sixteen bits of each number.
    """
    width = out.shape[2]
    padded = scratch((width,), np.float32)
    start, stop = span(offsets[-1], task_id, num_tasks)
    for expert in range(len(columns)):
        for row in range(max(start, offsets[expert]), min(stop, offsets[expert + 1])):
            _reorder(x[_source(x, order, row)], columns[expert], padded)
            for i in range(0, len(factors), ROTATED_BLOCK):
                _rotate_block(padded, factors, i, padded, i)
            for i in range(0, width, LANES):
                _store_bfloat16(out[0, row], i, load(padded, i))
            if len(out) > 1:
                for i in range(0, width, LANES):
                    _store_bfloat16(out[1, row], i, load(padded, i) - load(out[0, row], i))
