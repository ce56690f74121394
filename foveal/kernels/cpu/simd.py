"""A vector of sixteen float32 lanes for Numba, which LLVM maps onto the CPU's own registers.

Numba's auto-vectoriser will not keep a block of sums in registers, so the kernels spell their
vectors out. Arrays are addressed by flat offset and nothing here checks bounds.
"""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from foveal.kernels.cpu import disk_cache

LANES = 16

_SHORT, _INT = ir.IntType(16), ir.IntType(32)
_FLOATS = ir.VectorType(ir.FloatType(), LANES)
_INTS = ir.VectorType(_INT, LANES)
_BYTES = ir.VectorType(ir.IntType(8), 2 * LANES)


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


_vector = _VectorType()


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _FLOATS)


def _call(builder: Any, name: str, *args: Any, returns: Any = _FLOATS) -> Any:
    signature = ir.FunctionType(returns, [arg.type for arg in args])
    function = cgutils.get_or_insert_function(builder.module, signature, f"llvm.{name}.v{LANES}f32")
    return builder.call(function, args)


def _pick(builder: Any, first: Any, second: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.VectorType(_INT, len(lanes))(lanes))


def _splat(builder: Any, value: Any) -> Any:
    single = builder.insert_element(ir.VectorType(value.type, LANES)(None), value, _INT(0))
    return _pick(builder, single, single, [0] * LANES)


def _as_vector(context: Any, builder: Any, kind: Any, value: Any) -> Any:
    if kind == _vector:
        return value
    return _splat(builder, context.cast(builder, value, kind, types.float32))


def _address(context: Any, builder: Any, kind: Any, array: Any, offset: Any) -> Any:
    return builder.gep(context.make_array(kind)(context, builder, array).data, [offset])


def _read_as(builder: Any, address: Any, vector: Any) -> Any:
    return builder.load(builder.bitcast(address, vector.as_pointer()), align=2, typ=vector)


def _converts_float16(context: Any) -> bool:
    """Says whether the CPU does. If not, LLVM calls a library that Numba lacks, and aborts."""
    triple, _, features = context.codegen().magic_tuple()
    flags = features.split(",")
    return triple.startswith(("aarch64", "arm64")) or ("+f16c" in flags and "-avx" not in flags)


def _widen_float16(context: Any, builder: Any, bits: Any) -> Any:
    """Converts sixteen float16, given as their bits, to float32."""
    if _converts_float16(context):
        return builder.fpext(builder.bitcast(bits, ir.VectorType(ir.HalfType(), LANES)), _FLOATS)
    bits = builder.zext(bits, _INTS)
    size, sign = builder.and_(bits, _INTS(0x7FFF)), builder.and_(bits, _INTS(0x8000))
    # The exponent's bias goes from 15 to 127, and that of infinity and NaN from 31 to 255.
    is_finite = builder.icmp_signed("<", size, _INTS(0x7C00))
    bias = builder.select(is_finite, _INTS(112 << 23), _INTS(224 << 23))
    normal = builder.add(builder.shl(size, _INTS(13)), bias)
    subnormal = builder.bitcast(builder.fmul(builder.sitofp(size, _FLOATS), _FLOATS(2**-24)), _INTS)
    wide = builder.select(builder.icmp_signed("<", size, _INTS(0x400)), subnormal, normal)
    return builder.bitcast(builder.or_(wide, builder.shl(sign, _INTS(16))), _FLOATS)


def _round_to_float16(context: Any, builder: Any, value: Any) -> Any:
    """Returns the bits of the float16 nearest to a float32. A tie goes to the even one."""
    if _converts_float16(context):
        return builder.bitcast(builder.fptrunc(value, ir.HalfType()), _SHORT)
    bits = builder.bitcast(value, _INT)
    size = builder.and_(bits, _INT(0x7FFFFFFF))
    sign = builder.and_(builder.lshr(bits, _INT(16)), _INT(0x8000))
    is_odd = builder.and_(builder.lshr(size, _INT(13)), _INT(1))
    narrow = builder.lshr(
        builder.add(builder.add(size, is_odd), _INT(0xFFF - (112 << 23))), _INT(13)
    )
    # A float32 from 0.5 to 1 has a subnormal float16's step, so adding 0.5 does the rounding.
    shifted = builder.fadd(builder.bitcast(size, value.type), value.type(0.5))
    subnormal = builder.sub(builder.bitcast(shifted, _INT), _INT(126 << 23))
    for comparison, exponent, special in [
        ("<", 113, subnormal),  # below 2**-14
        (">=", 143, _INT(0x7C00)),  # infinity, from 2**16
        (">", 255, _INT(0x7E00)),  # NaN
    ]:
        applies = builder.icmp_signed(comparison, size, _INT(exponent << 23))
        narrow = builder.select(applies, special, narrow)
    return builder.trunc(builder.or_(narrow, sign), _SHORT)


def _read(context: Any, builder: Any, address: Any, dtype: Any) -> Any:
    """Loads sixteen numbers as float32. NumPy has no bfloat16, so int16 stands for it here."""
    read_as = partial(_read_as, builder, address)
    if dtype == types.float32:
        return read_as(_FLOATS)
    if dtype == types.uint16:
        return _widen_float16(context, builder, read_as(ir.VectorType(_SHORT, LANES)))
    # A bfloat16 is the top half of a float32. Lanes i and i + 8 share a word, so one shift and
    # one mask widen all sixteen.
    words = ir.VectorType(_INT, LANES // 2)
    pairs = read_as(words)
    low, high = builder.shl(pairs, words(16)), builder.and_(pairs, words(-65536))
    return builder.bitcast(_pick(builder, low, high, list(range(LANES))), _FLOATS)


def _define_operator(function: Any, emit: Callable[[Any, Any, Any], Any]) -> None:
    """Lets `function` take two vectors, or a vector and a number."""

    @type_callable(function)
    def infer(context: Any) -> Any:
        return lambda left, right: _vector if _vector in (left, right) else None

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pairs = zip(signature.args, args, strict=True)
        return emit(builder, *(_as_vector(context, builder, *pair) for pair in pairs))

    for kinds in [(_vector, _vector), (_vector, types.Number), (types.Number, _vector)]:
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

    return _vector(value), emit


@intrinsic
def load(_: Any, array: Any, offset: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _read(context, builder, _address(context, builder, array, *args), array.dtype)

    return _vector(array, types.intp), emit


@intrinsic
def store(_: Any, array: Any, offset: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        address = _address(context, builder, array, args[0], args[1])
        builder.store(args[2], builder.bitcast(address, _FLOATS.as_pointer()), align=4)

    return types.void(array, types.intp, _vector), emit


@intrinsic
def as_element(_: Any, array: Any, value: Any) -> Any:
    """Converts a float32 to `array`'s element: itself, or the bits of a float16."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if array.dtype == types.float32:
            return args[1]
        return _round_to_float16(context, builder, args[1])

    return array.dtype(array, types.float32), emit


@intrinsic
def prefetch(_: Any, array: Any, offset: Any) -> Any:
    """Starts reading a cache line. An offset past the array's end is harmless."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        address = builder.bitcast(_address(context, builder, array, *args), cgutils.voidptr_t)
        kind = ir.FunctionType(ir.VoidType(), [address.type, _INT, _INT, _INT])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [address, _INT(0), _INT(3), _INT(1)])

    return types.void(array, types.intp), emit


@intrinsic
def lane_sum(_: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        zero = ir.FloatType()(0)
        return _call(builder, "vector.reduce.fadd", zero, args[0], returns=zero.type)

    return types.float32(_vector), emit


@intrinsic
def lane_max(_: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _call(builder, "vector.reduce.fmax", args[0], returns=ir.FloatType())

    return types.float32(_vector), emit


@intrinsic
def _split_power(_: Any, value: Any) -> Any:
    """Returns the nearest whole number n to each lane, and 2**n, which is 0 for -127."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        whole = _call(builder, "rint", args[0])
        exponent = builder.add(builder.fptosi(whole, _INTS), _INTS(127))
        power = builder.bitcast(builder.shl(exponent, _INTS(23)), _FLOATS)
        return context.make_tuple(builder, signature.return_type, [whole, power])

    return types.UniTuple(_vector, 2)(_vector), emit


@helper
def exp(x: Any) -> Any:
    """Computes e**x to float32 precision, as 2**n times a Taylor series. NaN stays NaN."""
    x = larger(-88.0, smaller(88.0, x))
    whole, power = _split_power(x * 1.4426950408889634)
    # ln 2 in two parts, so that the first product is exact.
    r = x - whole * 0.693359375 + whole * 2.1219444005469057e-4
    tail = 1 / 24 + r * (1 / 120 + r * (1 / 720 + r * (1 / 5040)))
    return power * (1.0 + r * (1.0 + r * (1 / 2 + r * (1 / 6 + r * tail))))


@intrinsic
def from_integers(_: Any, value: Any) -> Any:
    """Converts a vector that holds int32 bits to float32 values."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.sitofp(builder.bitcast(args[0], _INTS), _FLOATS)

    return _vector(value), emit


def _add_product(builder: Any, factor: Any, vector: Any, sums: Any) -> Any:
    return _call(builder, "fmuladd", _splat(builder, factor), vector, sums)


def _add_pairs(context: Any, builder: Any, pair: Any, weights: Any, sums: Any) -> Any:
    """Multiplies two int16 by each lane's two int8, and adds both to sums that hold int32 bits."""
    shorts, half = ir.VectorType(ir.IntType(16), 2 * LANES), ir.VectorType(_INT, LANES // 2)
    factors = [builder.bitcast(_splat(builder, pair), shorts), builder.sext(weights, shorts)]
    if "+avx2" in context.codegen().magic_tuple()[2]:
        # With VNNI, LLVM makes this and the sum one instruction.
        kind = ir.FunctionType(half, [ir.VectorType(ir.IntType(16), LANES)] * 2)
        madd = cgutils.get_or_insert_function(builder.module, kind, "llvm.x86.avx2.pmadd.wd")
        low, high = (
            builder.call(madd, [_pick(builder, f, f, list(range(i, i + LANES))) for f in factors])
            for i in (0, LANES)
        )
        products = _pick(builder, low, high, list(range(LANES)))
    else:
        wide = builder.mul(*(builder.sext(f, ir.VectorType(_INT, 2 * LANES)) for f in factors))
        even, odd = (_pick(builder, wide, wide, list(range(i, 2 * LANES, 2))) for i in (0, 1))
        products = builder.add(even, odd)
    return builder.bitcast(builder.add(builder.bitcast(sums, _INTS), products), _FLOATS)


@intrinsic
def add_outer(_: Any, sums: Any, a: Any, rows: Any, i: Any, b: Any, columns: Any, j: Any) -> Any:
    """Add `a[row + i] * load(b, column + j)` to `sums`, for each row and then each column.

    `rows` and `columns` are tuples of offsets, so their lengths fix the block's shape when it is
    compiled, and the sums stay in registers. Rows beyond those that have sums are left out.
    If `a` is int32, see `_add_pairs`.
    """

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        def addresses(kind: Any, array: Any, starts: Any, step: Any) -> list[Any]:
            offsets = [builder.add(s, step) for s in cgutils.unpack_tuple(builder, starts)]
            return [_address(context, builder, kind, array, offset) for offset in offsets]

        in_pairs = a.dtype == types.int32
        vectors = [
            _read_as(builder, at, _BYTES) if in_pairs else _read(context, builder, at, b.dtype)
            for at in addresses(b, *args[4:])
        ]
        add = partial(_add_pairs, context, builder) if in_pairs else partial(_add_product, builder)
        before, after = iter(cgutils.unpack_tuple(builder, args[0])), []
        for address in addresses(a, *args[1:4])[: len(sums) // len(columns)]:
            factor = builder.load(address)
            after += [add(factor, vector, next(before)) for vector in vectors]
        return context.make_tuple(builder, sums, after)

    return sums(sums, a, rows, types.intp, b, columns, types.intp), emit
