"""Emits LLVM's code for converting between float32 and the narrow number formats.

NumPy and Numba lack most of those formats, so an array's integer type says which one it holds.
"""

from collections.abc import Sequence

import torch
from llvmlite import ir
from numba import types

from foveal.kernels.cpu.numba_internals import get_or_insert_function
from foveal.kernels.cpu.target import has

LANES = 16

BYTE = ir.IntType(8)
SHORT = ir.IntType(16)
INT = ir.IntType(32)
FLOATS = ir.VectorType(ir.FloatType(), LANES)
INTS = ir.VectorType(INT, LANES)
BYTE_POINTER = BYTE.as_pointer()
_SHORTS = ir.VectorType(SHORT, LANES)
_PAIRS = ir.VectorType(SHORT, 2 * LANES)

STORAGE = {
    "float32": torch.float32,
    "bfloat16": torch.int16,
    "compressed": torch.int64,  # see `compression.py`
    "float16": torch.uint16,
    "fp8": torch.int8,
    "int8": torch.uint8,
    "int4": torch.int32,
    "fp4": torch.uint32,
}
_FORMATS = {
    getattr(types, str(kind).removeprefix("torch.")): name for name, kind in STORAGE.items()
}
# The bits of each small floating-point number, and those of its exponent.
_MINIFLOATS = {"float16": (16, 5), "fp8": (8, 4), "fp4": (4, 2)}


def storage_of(dtype: torch.dtype) -> torch.dtype:
    """Returns the type of the array that holds numbers of `dtype`."""
    return STORAGE["fp8" if dtype == torch.float8_e4m3fn else str(dtype).removeprefix("torch.")]


def format_of(array_type: types.Array) -> str:
    """Returns the name of the format that an array's type stands for."""
    return _FORMATS[array_type.dtype]


def unit_of(name: str) -> float:
    """Returns what `unpack` leaves a format's numbers to be multiplied by."""
    if name not in _MINIFLOATS:
        return 1
    _, exponent_bits = _MINIFLOATS[name]
    return float(2 ** (16 - 2 ** (exponent_bits - 1)))


def call(builder: ir.IRBuilder, name: str, returns: ir.Type, *args: ir.Value) -> ir.Value:
    """Calls one of LLVM's intrinsic functions."""
    signature = ir.FunctionType(returns, [arg.type for arg in args])
    function = get_or_insert_function(builder.module, signature, f"llvm.{name}")
    return builder.call(function, args)


def multiply_add(
    builder: ir.IRBuilder, first: ir.Value, second: ir.Value, third: ir.Value
) -> ir.Value:
    """Returns first * second + third, in one instruction where the CPU has it."""
    return call(builder, f"fmuladd.v{LANES}f32", FLOATS, first, second, third)


def pick(
    builder: ir.IRBuilder, lanes: Sequence[int], first: ir.Value, second: ir.Value | None = None
) -> ir.Value:
    """Returns a vector of these lanes of `first`, followed by `second` if there is one."""
    mask = ir.VectorType(INT, len(lanes))(list(lanes))
    return builder.shuffle_vector(first, first if second is None else second, mask)


def broadcast(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    """Returns a vector with `value` in every lane."""
    single = builder.insert_element(ir.VectorType(value.type, LANES)(None), value, INT(0))
    return pick(builder, [0] * LANES, single)


def read_as(builder: ir.IRBuilder, address: ir.Value, kind: ir.Type) -> ir.Value:
    return builder.load(builder.bitcast(address, kind.as_pointer()), align=1, typ=kind)


def write(builder: ir.IRBuilder, address: ir.Value, value: ir.Value) -> None:
    builder.store(value, builder.bitcast(address, value.type.as_pointer()), align=1)


def read(builder: ir.IRBuilder, address: ir.Value, name: str) -> ir.Value:
    """Loads sixteen adjacent numbers as float32."""
    if name == "float32":
        return read_as(builder, address, FLOATS)
    if name == "bfloat16":  # the top half of a float32
        bits = builder.zext(read_as(builder, address, _SHORTS), INTS)
        return builder.bitcast(builder.shl(bits, INTS(16)), FLOATS)
    if name == "float16":
        return _widen_float16(builder, read_as(builder, address, _SHORTS))
    codes = read_as(builder, address, ir.VectorType(BYTE, LANES))
    if name == "int8":
        return builder.uitofp(codes, FLOATS)
    halves = _as_float16(builder, builder.zext(codes, _SHORTS), name, 0)
    return builder.fmul(_widen_float16(builder, halves), FLOATS(unit_of(name)))


def unpack(builder: ir.IRBuilder, words: ir.Value, name: str) -> list[ir.Value]:
    """Widens the numbers in each lane's 32 bits. Returns a vector for each, the lowest first.

    In fp8, a lane's two 16-bit parts are in the two halves of the vector, which saves shuffles.
    """
    if name == "float32":
        return [builder.bitcast(words, FLOATS)]
    if name == "bfloat16":
        low = builder.shl(words, INTS(16))
        high = builder.and_(words, INTS(-65536))
        return [builder.bitcast(low, FLOATS), builder.bitcast(high, FLOATS)]
    if name.endswith("4") and has("avx512f"):  # one instruction looks all sixteen values up
        table = _compute(builder, INTS(list(range(LANES))), name)[0]
        shifted = (builder.lshr(words, INTS(shift)) for shift in range(0, 32, 4))
        return [call(builder, "x86.avx512.permvar.sf.512", FLOATS, table, s) for s in shifted]
    return _compute(builder, words, name)


def _compute(builder: ir.IRBuilder, words: ir.Value, name: str) -> list[ir.Value]:
    """Does what `unpack` does, with arithmetic and no table."""
    if name in _MINIFLOATS:
        pairs = builder.bitcast(words, _PAIRS)
        shifts = range(0, 16, _MINIFLOATS[name][0])
        halves = [_as_float16(builder, pairs, name, shift) for shift in shifts]
        if name == "fp8":
            parts = [range(LANES), range(LANES, 2 * LANES)]
        else:
            parts = [range(0, 2 * LANES, 2), range(1, 2 * LANES, 2)]
        return [
            _widen_float16(builder, pick(builder, part, half)) for part in parts for half in halves
        ]
    bits = int(name[-1])
    shifted = (builder.lshr(words, INTS(shift)) for shift in range(0, 32, bits))
    return [builder.sitofp(builder.and_(s, INTS(2**bits - 1)), FLOATS) for s in shifted]


def _as_float16(builder: ir.IRBuilder, shorts: ir.Value, name: str, shift: int) -> ir.Value:
    """Moves the sign, exponent and mantissa of the number at `shift` to a float16's places."""
    bits, exponent_bits = _MINIFLOATS[name]
    constant = shorts.type
    gap = 5 - exponent_bits
    moved = builder.ashr(builder.shl(shorts, constant(16 - bits - shift)), constant(gap))
    return builder.and_(moved, constant(-0x8000 | (2 ** (bits - 1) - 1) << (16 - bits - gap)))


def _widen_float16(builder: ir.IRBuilder, bits: ir.Value) -> ir.Value:
    # Without the instruction, LLVM would call a library that Numba lacks, and abort.
    if has("f16c") or has("arm"):
        return builder.fpext(builder.bitcast(bits, ir.VectorType(ir.HalfType(), LANES)), FLOATS)
    bits = builder.zext(bits, INTS)
    size = builder.and_(bits, INTS(0x7FFF))
    sign = builder.and_(bits, INTS(0x8000))
    # The exponent's bias goes from 15 to 127, and that of infinity and NaN from 31 to 255.
    is_finite = builder.icmp_signed("<", size, INTS(0x7C00))
    bias = builder.select(is_finite, INTS(112 << 23), INTS(224 << 23))
    normal = builder.add(builder.shl(size, INTS(13)), bias)
    subnormal = builder.bitcast(builder.fmul(builder.sitofp(size, FLOATS), FLOATS(2**-24)), INTS)
    wide = builder.select(builder.icmp_signed("<", size, INTS(0x400)), subnormal, normal)
    return builder.bitcast(builder.or_(wide, builder.shl(sign, INTS(16))), FLOATS)


def pair_up(builder: ir.IRBuilder, first: ir.Value, second: ir.Value) -> ir.Value:
    """Rounds two vectors to bfloat16, and puts each lane's two numbers in one word."""
    lanes = [lane + half for lane in range(LANES) for half in (0, LANES)]
    if has("avx512bf16"):
        both = call(builder, "x86.avx512bf16.cvtne2ps2bf16.512", _PAIRS, second, first)
        return builder.bitcast(pick(builder, lanes, both), INTS)
    pairs = pick(builder, lanes, to_bfloat16(builder, first), to_bfloat16(builder, second))
    return builder.bitcast(pairs, INTS)


def to_bfloat16(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    """Returns the bits of the nearest bfloat16, to one float32 or to each of a vector's."""
    is_vector = value.type == FLOATS
    if is_vector and has("avx512bf16"):
        return call(builder, "x86.avx512bf16.cvtneps2bf16.512", _SHORTS, value)
    words = INTS if is_vector else INT
    bits = builder.bitcast(value, words)
    is_odd = builder.and_(builder.lshr(bits, words(16)), words(1))
    rounded = builder.add(builder.add(bits, is_odd), words(0x7FFF))
    return builder.trunc(builder.lshr(rounded, words(16)), _SHORTS if is_vector else SHORT)


def narrow(builder: ir.IRBuilder, value: ir.Value, name: str) -> ir.Value:
    """Returns the bits nearest to one float32. A tie goes to the even one, and fp8 saturates."""
    if name == "float32":
        return value
    if name == "bfloat16":
        return to_bfloat16(builder, value)
    if name == "float16" and (has("f16c") or has("arm")):
        return builder.bitcast(builder.fptrunc(value, ir.HalfType()), SHORT)
    return _round_to_minifloat(builder, value, name)


def _round_to_minifloat(builder: ir.IRBuilder, value: ir.Value, name: str) -> ir.Value:
    num_bits, exponent_bits = _MINIFLOATS[name]
    dropped = 24 - num_bits + exponent_bits
    rebias = 128 - 2 ** (exponent_bits - 1)
    bits = builder.bitcast(value, INT)
    size = builder.and_(bits, INT(0x7FFFFFFF))
    is_odd = builder.and_(builder.lshr(size, INT(dropped)), INT(1))
    half_up = INT(2 ** (dropped - 1) - 1 - (rebias << 23))
    result = builder.lshr(builder.add(builder.add(size, is_odd), half_up), INT(dropped))
    # Adding a number whose last bit is worth a subnormal's step does the rounding.
    magic = INT((rebias + dropped + 1) << 23)
    shifted = builder.fadd(builder.bitcast(size, value.type), builder.bitcast(magic, value.type))
    subnormal = builder.sub(builder.bitcast(shifted, INT), magic)
    is_subnormal = builder.icmp_signed("<", size, INT((rebias + 1) << 23))
    result = builder.select(is_subnormal, subnormal, result)
    if name == "fp8":
        is_above_448 = builder.icmp_signed(">", size, INT(0x43E00000))
        result = builder.select(is_above_448, INT(0x7E), result)
    else:
        is_infinite = builder.icmp_signed(">=", size, INT(143 << 23))
        result = builder.select(is_infinite, INT(0x7C00), result)
        is_nan = builder.icmp_signed(">", size, INT(255 << 23))
        result = builder.select(is_nan, INT(0x7E00), result)
    sign = builder.shl(builder.lshr(bits, INT(31)), INT(num_bits - 1))
    return builder.trunc(builder.or_(result, sign), ir.IntType(num_bits))
