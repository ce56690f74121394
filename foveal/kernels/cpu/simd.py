"""A vector of sixteen float32 lanes for Numba, which LLVM maps onto the CPU's own registers.

Numba's auto-vectoriser will not keep a block of sums in registers, so the kernels spell their
vectors out. Arrays are addressed by flat offset and nothing here checks bounds.
"""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import numba
import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.extending import (
    intrinsic,
    lower_builtin,
    models,
    register_jitable,
    register_model,
    type_callable,
)
from numpy.typing import NDArray

from foveal.kernels.cpu import formats
from foveal.kernels.cpu.formats import BYTE_POINTER, FLOATS, INT, INTS, broadcast, format_of
from foveal.kernels.cpu.numba_internals import (
    NO_REFERENCE_COUNTS,
    Context,
    Kernel,
    Signature,
    TypingContext,
    array_fields,
    enable_disk_cache,
    unpack_tuple,
)
from foveal.kernels.cpu.target import has

Array: TypeAlias = NDArray[Any]
Vector: TypeAlias = Any  # sixteen float32 lanes, which exist only inside a kernel
# What an `intrinsic` returns: its signature, and the function that emits its code.
Intrinsic: TypeAlias = tuple[Signature, Callable[..., ir.Value | None]]
Combine: TypeAlias = Callable[[ir.IRBuilder, ir.Value, ir.Value], ir.Value]

LANES = formats.LANES
_CACHE_LINE = 64
_SHIFTER = 1.5 * 2**23 + 127  # a float32 this large has no fraction, so adding it rounds


def kernel(*, parallel: bool = False) -> Callable[[Callable[..., object]], Kernel]:
    """Compiles a function for this CPU, and caches the machine code if any folder is writable."""

    def decorate(function: Callable[..., object]) -> Kernel:
        jitted = numba.njit(parallel=parallel, nogil=True, error_model="numpy")(function)
        enable_disk_cache(jitted)
        return jitted

    return decorate


# Helpers count no references to their arrays, or the threads would contend for the counters.
helper: Any = numba.njit(forceinline=True, error_model="numpy", **NO_REFERENCE_COUNTS)


@helper
def span(count: int, task_id: int, num_tasks: int) -> tuple[int, int]:
    """Returns the start and stop of one task's part of `count` items."""
    return count * task_id // num_tasks, count * (task_id + 1) // num_tasks


@register_jitable(forceinline=True, error_model="numpy")  # so that Python can call it too
def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


class _VectorType(types.Type):
    def __init__(self) -> None:
        super().__init__("Vector")


vector = _VectorType()


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: object, numba_type: types.Type) -> None:
        super().__init__(manager, numba_type, FLOATS)


def _as_vector(
    context: Context, builder: ir.IRBuilder, kind: types.Type, value: ir.Value
) -> ir.Value:
    if kind == vector:
        return value
    return broadcast(builder, context.cast(builder, value, kind, types.float32))


def address(
    context: Context, builder: ir.IRBuilder, kind: types.Type, array: ir.Value, offset: ir.Value
) -> ir.Value:
    """Returns the address of an array's element, by its flat offset."""
    return builder.gep(array_fields(context, builder, kind, array).data, [offset])


def emit_prefetch(builder: ir.IRBuilder, at: ir.Value, is_read_once: bool = False) -> None:
    """Emits a hint to start reading a cache line.

    Only AMD's cores stream faster when told that a line is read once, so others are not told.
    """
    locality = INT(0 if is_read_once and has("sse4a") else 3)
    line = builder.bitcast(at, BYTE_POINTER)
    formats.call(builder, "prefetch.p0", ir.VoidType(), line, INT(0), locality, INT(1))


def _define_operator(function: Callable[..., object], emit: Combine) -> None:
    """Lets `function` take two vectors, or a vector and a number."""

    @type_callable(function)
    def infer(context: TypingContext) -> Callable[[types.Type, types.Type], types.Type | None]:
        return lambda left, right: vector if vector in (left, right) else None

    def lower(
        context: Context, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]
    ) -> ir.Value:
        left = _as_vector(context, builder, signature.args[0], args[0])
        right = _as_vector(context, builder, signature.args[1], args[1])
        return emit(builder, left, right)

    lower_builtin(function, vector, vector)(lower)
    lower_builtin(function, vector, types.Number)(lower)
    lower_builtin(function, types.Number, vector)(lower)


def larger(left: Vector, right: Vector) -> Vector:
    """Returns the larger of each pair of lanes, or `right` where either is NaN."""
    raise TypeError("larger() exists only inside a kernel")


def smaller(left: Vector, right: Vector) -> Vector:
    """Returns the smaller of each pair of lanes, or `right` where either is NaN."""
    raise TypeError("smaller() exists only inside a kernel")


_define_operator(operator.add, lambda b, x, y: b.fadd(x, y, flags=["contract"]))
_define_operator(operator.sub, lambda b, x, y: b.fsub(x, y, flags=["contract"]))
_define_operator(operator.mul, lambda b, x, y: b.fmul(x, y, flags=["contract"]))
_define_operator(operator.truediv, lambda b, x, y: b.fdiv(x, y))
_define_operator(larger, lambda b, x, y: b.select(b.fcmp_ordered(">", x, y), x, y))
_define_operator(smaller, lambda b, x, y: b.select(b.fcmp_ordered("<", x, y), x, y))


@intrinsic
def splat(_: TypingContext, value: types.Type) -> Intrinsic:
    """Returns a vector with one number in every lane."""

    def emit(
        context: Context, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]
    ) -> ir.Value:
        return _as_vector(context, builder, value, args[0])

    return vector(value), emit


@intrinsic
def load(_: TypingContext, array: types.Type, offset: types.Type) -> Intrinsic:
    """Reads sixteen adjacent numbers, in the format that the array's type stands for."""

    def emit(
        context: Context, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]
    ) -> ir.Value:
        at = address(context, builder, array, args[0], args[1])
        return formats.read(builder, at, format_of(array))

    return vector(array, types.intp), emit


@intrinsic
def store(_: TypingContext, array: types.Type, offset: types.Type, value: types.Type) -> Intrinsic:
    """Writes a vector to sixteen adjacent elements of a float32 array."""

    def emit(
        context: Context, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]
    ) -> None:
        formats.write(builder, address(context, builder, array, args[0], args[1]), args[2])

    return types.void(array, types.intp, vector), emit


@intrinsic
def as_element(_: TypingContext, array: types.Type, value: types.Type) -> Intrinsic:
    """Rounds a float32 to the format of `array`."""

    def emit(
        context: Context, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]
    ) -> ir.Value:
        return formats.narrow(builder, args[1], format_of(array))

    return array.dtype(array, types.float32), emit


@intrinsic
def prefetch(
    _: TypingContext, array: types.Type, starts: types.Type, offset: types.Type
) -> Intrinsic:
    """Starts reading the line at `offset` from each of `starts`. One past the end is harmless."""

    def emit(
        context: Context, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]
    ) -> None:
        for start in unpack_tuple(builder, args[1]):
            at = address(context, builder, array, args[0], builder.add(start, args[2]))
            emit_prefetch(builder, at)

    return types.void(array, starts, types.intp), emit


@intrinsic
def _transpose_square(
    _: TypingContext, source: types.Type, row: types.Type, column: types.Type, target: types.Type
) -> Intrinsic:
    """Copies the 16 by 16 square at [row, column] of `source` to [column, row] of `target`."""

    def emit(
        context: Context, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]
    ) -> None:
        source_value, row_value, column_value, target_value = args

        def lines(
            kind: types.Type, array: ir.Value, first: ir.Value, start: ir.Value
        ) -> Iterator[ir.Value]:
            width = builder.extract_value(array_fields(context, builder, kind, array).shape, 1)
            for i in range(LANES):
                offset = builder.add(builder.mul(builder.add(first, first.type(i)), width), start)
                yield address(context, builder, kind, array, offset)

        sources = lines(source, source_value, row_value, column_value)
        rows = [formats.read_as(builder, at, FLOATS) for at in sources]
        zips = [[h + i + side for i in range(8) for side in (0, LANES)] for h in (0, 8)]
        for _ in range(4):  # four perfect shuffles transpose sixteen rows
            rows = [formats.pick(builder, z, rows[i], rows[i + 8]) for i in range(8) for z in zips]
        targets = lines(target, target_value, column_value, row_value)
        for at, line in zip(targets, rows, strict=True):
            formats.write(builder, at, line)

    return types.void(source, types.intp, types.intp, target), emit


@helper
def transpose(source: Array, target: Array) -> None:
    """Transposes a float32 matrix into `target`.

    Both widths are multiples of LANES. Further rows are left alone.
    """
    for row in range(0, target.shape[1], LANES):
        for column in range(0, source.shape[1], LANES):
            _transpose_square(source, row, column, target)


def aligned_empty(shape: tuple[int, ...], dtype: type[np.generic]) -> Array:
    """Does what `scratch` does, outside a kernel. AMX loads rows slowly unless they are aligned."""
    num_bytes = math.prod(shape) * np.dtype(dtype).itemsize
    return torch.empty(num_bytes, dtype=torch.uint8).numpy().view(dtype).reshape(shape)


@numba.njit
def scratch(shape: tuple[int, ...], dtype: type[np.generic]) -> Array:
    """Returns an uninitialised array that starts at a cache line, so no vector straddles two."""
    size = 1
    for length in shape:
        size *= length
    whole = np.empty(size + _CACHE_LINE, dtype)
    start = -np.int64(whole.ctypes.data) % _CACHE_LINE // whole.itemsize
    return whole[start : start + size].reshape(shape)


def _define_reduction(combine: Combine) -> Kernel:
    """Halves a vector until one lane is left. LLVM's own reductions go lane by lane."""

    @intrinsic
    def reduce(_: TypingContext, value: types.Type) -> Intrinsic:
        def emit(
            context: Context, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]
        ) -> ir.Value:
            result = args[0]
            for half in (8, 4, 2, 1):
                low = formats.pick(builder, range(half), result)
                high = formats.pick(builder, range(half, 2 * half), result)
                result = combine(builder, low, high)
            return builder.extract_element(result, INT(0))

        return types.float32(vector), emit

    return reduce


lane_sum = _define_reduction(lambda b, x, y: b.fadd(x, y))
lane_max = _define_reduction(lambda b, x, y: b.select(b.fcmp_ordered(">", x, y), x, y))


@intrinsic
def _power_of_two(_: TypingContext, shifted: types.Type) -> Intrinsic:
    """Returns 2**n, or 0 for -127. It takes n + `_SHIFTER`, which ends in n's biased exponent."""

    def emit(
        context: Context, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]
    ) -> ir.Value:
        return builder.bitcast(builder.shl(builder.bitcast(args[0], INTS), INTS(23)), FLOATS)

    return vector(vector), emit


@helper
def exp(x: Vector) -> Vector:
    """Computes e**x to float32 precision, as 2**n times a Taylor series. NaN stays NaN."""
    x = larger(-88.0, smaller(88.0, x))
    shifted = x * 1.4426950408889634 + _SHIFTER
    whole = shifted - _SHIFTER
    # ln 2 in two parts, so that the first product is exact.
    r = x - whole * 0.693359375 + whole * 2.1219444005469057e-4
    tail = 1 / 24 + r * (1 / 120 + r * (1 / 720 + r * (1 / 5040)))
    return _power_of_two(shifted) * (1.0 + r * (1.0 + r * (1 / 2 + r * (1 / 6 + r * tail))))


@helper
def gelu_tanh(x: Vector) -> Vector:
    # (1 + tanh(u)) / 2 is the sigmoid of 2u.
    return x / (1.0 + exp(x * (-1.5957691216057308 - 0.07135481627260025 * x * x)))


@helper
def softmax_weight(x: Vector, is_rough: bool) -> Vector:
    """Computes 2**x for x up to 0, to float32 precision or, if it `is_rough`, to bfloat16's."""
    x = larger(-127.0, x)
    shifted = x + _SHIFTER
    r = x - (shifted - _SHIFTER)
    tail = splat(0.0555041087)
    if not is_rough:
        tail = tail + r * (0.0096181291 + r * (0.0013333558 + r * 0.000154035304))
    return _power_of_two(shifted) * (1.0 + r * (0.6931471806 + r * (0.240226507 + r * tail)))


@intrinsic
def add_outer(
    _: TypingContext,
    sums: types.Type,
    a: types.Type,
    rows: types.Type,
    i: types.Type,
    b: types.Type,
    columns: types.Type,
    j: types.Type,
) -> Intrinsic:
    """Adds `a[row + i] * load(b, column + j)` to `sums`, for each row and then each column.

    `rows` and `columns` are tuples of offsets, so their lengths fix the block's shape when it is
    compiled, and the sums stay in registers. Rows beyond those that have sums are left out.
    """

    def emit(
        context: Context, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]
    ) -> ir.Value:
        def addresses(
            kind: types.Type, array: ir.Value, starts: ir.Value, step: ir.Value
        ) -> list[ir.Value]:
            offsets = [builder.add(start, step) for start in unpack_tuple(builder, starts)]
            return [address(context, builder, kind, array, offset) for offset in offsets]

        sums_value, a_value, rows_value, i_value, b_value, columns_value, j_value = args
        in_b = addresses(b, b_value, columns_value, j_value)
        vectors = [formats.read(builder, at, format_of(b)) for at in in_b]
        before = iter(unpack_tuple(builder, sums_value))
        after = []
        num_rows = len(sums) // len(columns)
        for at in addresses(a, a_value, rows_value, i_value)[:num_rows]:
            factor = broadcast(builder, builder.load(at))
            after += [formats.multiply_add(builder, factor, v, next(before)) for v in vectors]
        return context.make_tuple(builder, sums, after)

    return sums(sums, a, rows, types.intp, b, columns, types.intp), emit


@intrinsic(prefer_literal=True)
def zero_sums(_: TypingContext, count: types.Type) -> Intrinsic:
    """Returns a tuple of vectors of zeros, for `add_outer` to begin with."""
    kind = types.UniTuple(vector, count.literal_value)

    def emit(
        context: Context, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]
    ) -> ir.Value:
        return context.make_tuple(builder, kind, [FLOATS(0)] * len(kind))

    return kind(count), emit


@intrinsic
def store_sums(
    _: TypingContext, array: types.Type, offset: types.Type, sums: types.Type, columns: types.Type
) -> Intrinsic:
    """Writes the block that `add_outer` has summed into a matrix."""

    def emit(
        context: Context, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]
    ) -> None:
        width = builder.extract_value(array_fields(context, builder, array, args[0]).shape, 1)
        for i, total in enumerate(unpack_tuple(builder, args[2])):
            row = width.type(i // len(columns))
            column = width.type(i % len(columns) * LANES)
            at = builder.add(args[1], builder.add(builder.mul(row, width), column))
            formats.write(builder, address(context, builder, array, args[0], at), total)

    return types.void(array, types.intp, sums, columns), emit
