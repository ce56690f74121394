"""Converts the narrow number formats. A GPU without a type for fp8 gets it as bytes.

A GPU converts integers on its slowest unit, so codes become floats by bit operations. A 32-bit word
of codes is two 16-bit halves, and each operation serves both.
"""

from __future__ import annotations

import triton
import triton.language as tl

_BOTH_HALVES = tl.constexpr(0x10001)  # times 16 bits, it repeats them in a word


@triton.jit
def convert(values: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Converts floating-point numbers. Bytes stand for fp8."""
    if values.dtype == tl.uint8:
        bits = _float_bits(values.to(tl.uint16) << 8, 1, 8, dtype)
        values = _correct_bias(bits.to(_half(dtype), bitcast=True), 8)
    elif values.dtype == tl.float8e4nv:  # straight to bfloat16, it would take the slowest unit
        values = values.to(tl.float16)
    if values.dtype != dtype:
        values = values.to(tl.float32).to(dtype)
    return values


@triton.jit
def unpack(
    words: tl.tensor,
    zeros: tl.tensor,
    PLANE: tl.constexpr,
    FORMAT: tl.constexpr,
    dtype: tl.constexpr,
) -> tl.tensor:
    """Returns the exact values of one plane of codes. Only the integer formats have `zeros`.

    `words` is [outputs, n], and gives [outputs, 2 * n]. Plane p is each half's p-th lowest code.
    """
    BITS: tl.constexpr = 4 if FORMAT == "int4" or FORMAT == "fp4" else 8
    half: tl.constexpr = _half(dtype)
    if zeros is None:
        bits = _float_bits(words << (16 - BITS * (PLANE + 1)), _BOTH_HALVES, BITS, dtype)
        values = _correct_bias(_split_words(bits).to(half, bitcast=True), BITS)
    else:
        # Under the exponent of a float whose last bit is worth one, a code is that float plus it.
        mask: tl.constexpr = (2**BITS - 1) * _BOTH_HALVES
        codes = (words >> (BITS * PLANE)) & mask
        has_room: tl.constexpr = half.fp_mantissa_width >= BITS
        exponent: tl.constexpr = _exponent_of_units(half if has_room else tl.float32)
        if has_room:
            values = _split_words(codes | (exponent * _BOTH_HALVES)).to(half, bitcast=True)
            values -= (zeros.to(tl.uint16) | exponent).to(half, bitcast=True)
        else:
            values = (_split_words(codes).to(tl.uint32) | exponent).to(tl.float32, bitcast=True)
            values -= (zeros.to(tl.uint32) | exponent).to(tl.float32, bitcast=True)
    return values.to(dtype)


@triton.constexpr_function
def _half(dtype: tl.dtype) -> tl.dtype:
    """Returns the 16-bit type that a code goes through on its way to `dtype`."""
    return tl.bfloat16 if dtype == tl.bfloat16 else tl.float16


@triton.constexpr_function
def _exponent_of_units(dtype: tl.dtype) -> int:
    """Returns the bits of the smallest float whose last bit is worth one."""
    exponent = dtype.exponent_bias + dtype.fp_mantissa_width
    return int(exponent << dtype.fp_mantissa_width)


@triton.jit
def _float_bits(
    tops: tl.tensor, HALVES: tl.constexpr, BITS: tl.constexpr, dtype: tl.constexpr
) -> tl.tensor:
    """Moves the fp8 or fp4 at the top of each half to a 16-bit float's places, with its own bias.

    `HALVES` has the lowest bit of each half set.
    """
    gap: tl.constexpr = 15 - _half(dtype).fp_mantissa_width - BITS // 2
    size_mask: tl.constexpr = (2 ** (BITS - 1) - 1) << (16 - BITS - gap)
    signs = tops & (0x8000 * HALVES)
    sizes = (tops >> gap) & (size_mask * HALVES)
    return signs | sizes


@triton.jit
def _correct_bias(values: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """Multiplies what `_float_bits` has made. Half the bits of fp8 and fp4 are their exponent."""
    factor: tl.constexpr = 2.0 ** (values.dtype.exponent_bias + 1 - 2 ** (BITS // 2 - 1))
    return values * tl.full([], factor, tl.float32).to(values.dtype)


@triton.jit
def _split_words(words: tl.tensor) -> tl.tensor:
    halves = tl.join(words.to(tl.uint16), (words >> 16).to(tl.uint16))
    return tl.reshape(halves, (words.shape[0], 2 * words.shape[1]))


@triton.jit
def store_rounded(at: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    """Stores float32 values. As bytes they are the nearest fp8, or the largest."""
    if at.dtype.element_ty == tl.uint8:
        size = tl.minimum(tl.abs(values), 448.0)
        bits = size.to(tl.int32, bitcast=True)
        normal = (bits + (bits >> 20 & 1) + (0x7FFFF - (120 << 23))) >> 20
        # The last bit of 2**14 is worth a subnormal's step, so adding it does the rounding.
        subnormal = (size + 16384.0).to(tl.int32, bitcast=True) - (141 << 23)
        tl.store(at, tl.where(size < 2**-6, subnormal, normal) | tl.where(values < 0, 128, 0), mask)
    else:
        tl.store(at, values, mask)
