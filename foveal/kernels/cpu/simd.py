"""A vector of sixteen float32 lanes for Numba, which LLVM maps onto the CPU's own registers.

Numba's auto-vectoriser will not keep a block of sums in registers, so the kernels spell their
vectors out. Arrays are addressed by flat offset and nothing here checks bounds.
"""

import operator
from collections.abc import Callable, Iterator
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from foveal.kernels.cpu import disk_cache, formats
from foveal.kernels.cpu.formats import FLOATS, INT, INTS, broadcast, format_of
from foveal.kernels.cpu.target import has

LANES = formats.LANES
_CACHE_LINE = 64
_SHIFTER = 1.5 * 2**23 + 127  # a float32 this large has no fraction, so adding it rounds


def kernel(*, parallel: bool = False) -> Callable[[Callable[..., Any]], Any]:
    """Compiles a function for this CPU, and caches the machine code if any folder is writable."""

    def decorate(function: Callable[..., Any]) -> Any:
        jitted = numba.njit(parallel=parallel, nogil=True, error_model="numpy")(function)
        disk_cache.enable(jitted)
        return jitted

    return decorate


# Helpers count no references to their arrays, or the threads would contend for the counters.
helper: Any = numba.njit(forceinline=True, error_model="numpy", _nrt=False)


@helper
def span(count: int, task_id: int, num_tasks: int) -> tuple[int, int]:
    """Returns the start and stop of one task's part of `count` items."""
    return count * task_id // num_tasks, count * (task_id + 1) // num_tasks


class _VectorType(types.Type):
    def __init__(self) -> None:
        super().__init__("Vector")


vector = _VectorType()


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, FLOATS)


def _call(builder: Any, name: str, *args: Any, returns: Any = FLOATS) -> Any:
    return formats.call(builder, f"{name}.v{LANES}f32", returns, *args)


def _as_vector(context: Any, builder: Any, kind: Any, value: Any) -> Any:
    if kind == vector:
        return value
    return broadcast(builder, context.cast(builder, value, kind, types.float32))


def address(context: Any, builder: Any, kind: Any, array: Any, offset: Any) -> Any:
    return builder.gep(context.make_array(kind)(context, builder, array).data, [offset])


def emit_prefetch(builder: Any, at: Any, is_read_once: bool = False) -> None:
    """Only AMD's cores stream faster when told that a line is read once, so others are not told."""
    locality = INT(0 if is_read_once and has("sse4a") else 3)
    line = builder.bitcast(at, cgutils.voidptr_t)
    formats.call(builder, "prefetch.p0", ir.VoidType(), line, INT(0), locality, INT(1))


def _define_operator(function: Any, emit: Callable[[Any, Any, Any], Any]) -> None:
    """Lets `function` take two vectors, or a vector and a number."""

    @type_callable(function)
    def infer(context: Any) -> Any:
        return lambda left, right: vector if vector in (left, right) else None

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pairs = zip(signature.args, args, strict=True)
        return emit(builder, *(_as_vector(context, builder, *pair) for pair in pairs))

    for kinds in [(vector, vector), (vector, types.Number), (types.Number, vector)]:
        lower_builtin(function, *kinds)(lower)


def larger(left: Any, right: Any) -> Any:
    """Returns the larger of each pair of lanes, or `right` where either is NaN."""
    raise TypeError("larger() exists only inside a kernel")


def smaller(left: Any, right: Any) -> Any:
    """Returns the smaller of each pair of lanes, or `right` where either is NaN."""
    raise TypeError("smaller() exists only inside a kernel")


_define_operator(operator.add, lambda b, x, y: b.fadd(x, y, flags=["contract"]))
_define_operator(operator.sub, lambda b, x, y: b.fsub(x, y, flags=["contract"]))
_define_operator(operator.mul, lambda b, x, y: b.fmul(x, y, flags=["contract"]))
_define_operator(operator.truediv, lambda b, x, y: b.fdiv(x, y))
_define_operator(larger, lambda b, x, y: b.select(b.fcmp_ordered(">", x, y), x, y))
_define_operator(smaller, lambda b, x, y: b.select(b.fcmp_ordered("<", x, y), x, y))


@intrinsic
def splat(_: Any, value: Any) -> Any:
    """Returns a vector with one number in every lane."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _as_vector(context, builder, value, args[0])

    return vector(value), emit


@intrinsic
def load(_: Any, array: Any, offset: Any) -> Any:
    """Reads sixteen adjacent numbers, in the format that the array's type stands for."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return formats.read(builder, address(context, builder, array, *args), format_of(array))

    return vector(array, types.intp), emit


@intrinsic
def store(_: Any, array: Any, offset: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        formats.write(builder, address(context, builder, array, args[0], args[1]), args[2])

    return types.void(array, types.intp, vector), emit


@intrinsic
def as_element(_: Any, array: Any, value: Any) -> Any:
    """Rounds a float32 to the format of `array`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return formats.narrow(builder, args[1], format_of(array))

    return array.dtype(array, types.float32), emit


@intrinsic
def prefetch(_: Any, array: Any, starts: Any, offset: Any) -> Any:
    """Starts reading the line at `offset` from each of `starts`. One past the end is harmless."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        for start in cgutils.unpack_tuple(builder, args[1]):
            at = address(context, builder, array, args[0], builder.add(start, args[2]))
            emit_prefetch(builder, at)

    return types.void(array, starts, types.intp), emit


@intrinsic
def _transpose_square(_: Any, source: Any, row: Any, column: Any, target: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        def lines(kind: Any, array: Any, first: Any, start: Any) -> Iterator[Any]:
            width = builder.extract_value(
                context.make_array(kind)(context, builder, array).shape, 1
            )
            for i in range(LANES):
                offset = builder.add(builder.mul(builder.add(first, first.type(i)), width), start)
                yield address(context, builder, kind, array, offset)

        rows = [formats.read_as(builder, at, FLOATS) for at in lines(source, *args[:3])]
        zips = [[h + i + side for i in range(8) for side in (0, LANES)] for h in (0, 8)]
        for _ in range(4):  # four perfect shuffles transpose sixteen rows
            rows = [formats.pick(builder, z, rows[i], rows[i + 8]) for i in range(8) for z in zips]
        for at, own in zip(lines(target, args[3], args[2], args[1]), rows, strict=True):
            formats.write(builder, at, own)

    return types.void(source, types.intp, types.intp, target), emit


@helper
def transpose(source: Any, target: Any) -> None:
    """Takes float32 matrices whose widths are multiples of LANES. Further rows are left alone."""
    for row in range(0, target.shape[1], LANES):
        for column in range(0, source.shape[1], LANES):
            _transpose_square(source, row, column, target)


@numba.njit
def scratch(shape: Any, dtype: Any) -> Any:
    """Returns an uninitialised array that starts at a cache line, so no vector straddles two."""
    size = 1
    for length in shape:
        size *= length
    whole = np.empty(size + _CACHE_LINE, dtype)
    start = -np.int64(whole.ctypes.data) % _CACHE_LINE // whole.itemsize
    return whole[start : start + size].reshape(shape)


def _define_reduction(combine: Callable[[Any, Any, Any], Any]) -> Any:
    """Halves a vector until one lane is left. LLVM's own reductions go lane by lane."""

    @intrinsic
    def reduce(_: Any, value: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            result = args[0]
            for half in (8, 4, 2, 1):
                parts = (formats.pick(builder, range(i, i + half), result) for i in (0, half))
                result = combine(builder, *parts)
            return builder.extract_element(result, INT(0))

        return types.float32(vector), emit

    return reduce


lane_sum = _define_reduction(lambda b, x, y: b.fadd(x, y))
lane_max = _define_reduction(lambda b, x, y: b.select(b.fcmp_ordered(">", x, y), x, y))


@intrinsic
def _power_of_two(_: Any, shifted: Any) -> Any:
    """Takes n + `_SHIFTER`, whose last bits are n's biased exponent. It gives 0 for -127."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.bitcast(builder.shl(builder.bitcast(args[0], INTS), INTS(23)), FLOATS)

    return vector(vector), emit


@helper
def exp(x: Any) -> Any:
    """Computes e**x to float32 precision, as 2**n times a Taylor series. NaN stays NaN."""
    x = larger(-88.0, smaller(88.0, x))
    shifted = x * 1.4426950408889634 + _SHIFTER
    whole = shifted - _SHIFTER
    # ln 2 in two parts, so that the first product is exact.
    r = x - whole * 0.693359375 + whole * 2.1219444005469057e-4
    tail = 1 / 24 + r * (1 / 120 + r * (1 / 720 + r * (1 / 5040)))
    return _power_of_two(shifted) * (1.0 + r * (1.0 + r * (1 / 2 + r * (1 / 6 + r * tail))))


@helper
def softmax_weight(x: Any, is_rough: bool) -> Any:
    """Computes 2**x for x up to 0, to float32 precision or, if it `is_rough`, to bfloat16's."""
    x = larger(-127.0, x)
    shifted = x + _SHIFTER
    r = x - (shifted - _SHIFTER)
    tail = splat(0.0555041087)
    if not is_rough:
        tail = tail + r * (0.0096181291 + r * (0.0013333558 + r * 0.000154035304))
    return _power_of_two(shifted) * (1.0 + r * (0.6931471806 + r * (0.240226507 + r * tail)))


@intrinsic
def add_outer(_: Any, sums: Any, a: Any, rows: Any, i: Any, b: Any, columns: Any, j: Any) -> Any:
    """Adds `a[row + i] * load(b, column + j)` to `sums`, for each row and then each column.

    `rows` and `columns` are tuples of offsets, so their lengths fix the block's shape when it is
    compiled, and the sums stay in registers. Rows beyond those that have sums are left out.
    """

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        def addresses(kind: Any, array: Any, starts: Any, step: Any) -> list[Any]:
            offsets = [builder.add(s, step) for s in cgutils.unpack_tuple(builder, starts)]
            return [address(context, builder, kind, array, offset) for offset in offsets]

        loaded = [formats.read(builder, at, format_of(b)) for at in addresses(b, *args[4:])]
        before, after = iter(cgutils.unpack_tuple(builder, args[0])), []
        for at in addresses(a, *args[1:4])[: len(sums) // len(columns)]:
            factor = broadcast(builder, builder.load(at))
            after += [_call(builder, "fmuladd", factor, own, next(before)) for own in loaded]
        return context.make_tuple(builder, sums, after)

    return sums(sums, a, rows, types.intp, b, columns, types.intp), emit


@intrinsic(prefer_literal=True)
def zero_sums(_: Any, count: Any) -> Any:
    """Returns a tuple of vectors of zeros, for `add_outer` to begin with."""
    kind = types.UniTuple(vector, count.literal_value)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return context.make_tuple(builder, kind, [FLOATS(0)] * len(kind))

    return kind(count), emit


@intrinsic
def store_sums(_: Any, array: Any, offset: Any, sums: Any, columns: Any) -> Any:
    """Writes the block that `add_outer` has summed into a matrix."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        width = builder.extract_value(context.make_array(array)(context, builder, args[0]).shape, 1)
        for i, own in enumerate(cgutils.unpack_tuple(builder, args[2])):
            row, column = (width.type(n) for n in (i // len(columns), i % len(columns) * LANES))
            at = builder.add(args[1], builder.add(builder.mul(row, width), column))
            formats.write(builder, address(context, builder, array, args[0], at), own)

    return types.void(array, types.intp, sums, columns), emit
