"""Converts the narrow number formats with bit operations, which every GPU has."""

from __future__ import annotations

import triton
import triton.language as tl


@triton.jit
def _as_float16(codes: tl.tensor, BITS: tl.constexpr, EXPONENT_BITS: tl.constexpr) -> tl.tensor:
    """Moves the sign, exponent and mantissa to where a float16 has them. The bias stays wrong."""
    wide = codes.to(tl.uint16)
    size = (wide & (2 ** (BITS - 1) - 1)) << (11 - BITS + EXPONENT_BITS)
    return (size | (wide >> (BITS - 1)) << 15).to(tl.uint16).to(tl.float16, bitcast=True)


@triton.jit
def widen(codes: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """Returns the values of codes, given one in each byte, in float32."""
    if FORMAT == "fp8":
        values = _as_float16(codes, 8, 4).to(tl.float32) * 256.0
    elif FORMAT == "fp4":
        values = _as_float16(codes, 4, 2).to(tl.float32) * 16384.0
    else:
        values = codes.to(tl.float32)
    return values


@triton.jit
def load_as(at: tl.tensor, mask: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Loads floating-point numbers. Bytes stand for fp8."""
    values = tl.load(at, mask, 0)
    if values.dtype == tl.uint8:
        values = widen(values, "fp8")
    return values.to(dtype)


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
