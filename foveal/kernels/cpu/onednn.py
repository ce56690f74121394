"""Calls oneDNN's innermost product from inside a kernel. It uses AMX where the CPU has that.

torch exports this function, `brgemm`, to its extensions. Unlike torch's operations it runs on the
calling thread, takes a block that is already laid out, and returns its sums unrounded.
"""

import ctypes
import os
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from foveal.kernels.cpu.formats import BYTE_POINTER, INT
from foveal.kernels.cpu.numba_internals import (
    WORD,
    Context,
    Signature,
    TypingContext,
    array_fields,
)
from foveal.kernels.cpu.simd import Array, Intrinsic
from foveal.kernels.cpu.target import has

# AMX multiplies 16 rows by 32 bfloat16 inputs at once. Every call is padded to whole such tiles.
ROW_MULTIPLE = 16
DEPTH_MULTIPLE = 32

Operands = Literal["bfloat16", "int8"]
_EXTENSIONS: dict[Operands, str] = {"bfloat16": "avx512bf16", "int8": "avx512vnni"}

# These are `at::native::cpublas`'s. A name spells its parameters, so a changed one is not found.
_SYMBOLS = (
    "_ZN2at6native7cpublas6brgemmEllllllbPKN3c108BFloat16ES5_Pfb",
    "_ZN2at6native7cpublas6brgemmEllllllbPKhPKaPib",
    "_ZN2at6native7cpublas14brgemm_releaseEb",
)
_FOR_BFLOAT16, _FOR_INT8, _RELEASE = range(len(_SYMBOLS))
_ISA_VARIABLES = ("ONEDNN_MAX_CPU_ISA", "DNNL_MAX_CPU_ISA")
NOT_USED = np.empty(0, np.int64)


@cache
def find_functions() -> Array:
    """Returns the functions' addresses, or none if torch lacks them or was told not to use them."""
    limits = [os.environ.get(name, "").upper() for name in _ISA_VARIABLES]
    is_held_back = any(limit and "AMX" not in limit and "BF16" not in limit for limit in limits)
    is_on = torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled
    if is_held_back or not is_on:
        return NOT_USED
    try:
        library = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libtorch_cpu.so"))
        addresses = [ctypes.cast(library[name], ctypes.c_void_p).value for name in _SYMBOLS]
    except (OSError, AttributeError):
        return NOT_USED
    return np.array(addresses, np.int64)


def supports(operands: Operands) -> bool:
    """Says whether this CPU can multiply them. If not, a call would throw and end the process."""
    return has(_EXTENSIONS[operands]) and len(find_functions()) > 0


def _call(builder: ir.IRBuilder, addresses: ir.Value, index: int, args: Sequence[ir.Value]) -> None:
    kind = ir.FunctionType(ir.VoidType(), [arg.type for arg in args])
    address = builder.load(builder.gep(addresses, [WORD(index)]))
    builder.call(builder.inttoptr(address, kind.as_pointer()), args)


@intrinsic
def multiply(
    _: TypingContext,
    functions: types.Type,
    sums: types.Type,
    adds: types.Type,
    x: types.Type,
    num_rows: types.Type,
    block: types.Type,
    depth: types.Type,
) -> Intrinsic:
    """Sets the first rows of `sums` to the first `depth` inputs of `x` times `block`, or adds that.

    `block` is [words, outputs, inputs in a word]. It is bfloat16 like `x` and `sums` is float32, or
    else it is int8, `x` is uint8 and `sums` is int32.
    """
    index = _FOR_INT8 if x.dtype == types.uint8 else _FOR_BFLOAT16

    def emit(
        context: Context, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]
    ) -> None:
        addresses = array_fields(context, builder, functions, args[0]).data
        out = array_fields(context, builder, sums, args[1])
        left = array_fields(context, builder, x, args[3])
        right = array_fields(context, builder, block, args[5])
        width = builder.extract_value(out.shape, 1)
        row_stride = builder.sdiv(builder.extract_value(left.strides, 0), left.itemsize)
        sizes = [args[4], width, args[6]]
        strides = [row_stride, width, width]
        adds_value = builder.zext(args[2], INT)
        data = [builder.bitcast(array.data, BYTE_POINTER) for array in (left, right, out)]
        is_laid_out = INT(1)
        _call(builder, addresses, index, [*sizes, *strides, adds_value, *data, is_laid_out])

    return types.void(functions, sums, types.boolean, x, types.intp, block, types.intp), emit


@intrinsic
def release(_: TypingContext, functions: types.Type) -> Intrinsic:
    """Ends a task's use of AMX. torch would otherwise trust a set-up that others may change."""

    def emit(
        context: Context, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]
    ) -> None:
        addresses = array_fields(context, builder, functions, args[0]).data
        _call(builder, addresses, _RELEASE, [INT(1)])

    return types.void(functions), emit
