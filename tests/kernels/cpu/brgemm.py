"""Plain loops with the parameters of torch's `brgemm`, for a CPU that cannot run the real one.

They leave the sums unwritten unless the sizes are AMX's whole tiles.
"""

from functools import cache

import numba
import numpy as np
from numba import types

from foveal.kernels.cpu import onednn


@numba.njit
def _from_bfloat16(bits):
    return np.uint32(np.uint32(bits) << 16).view(np.float32)


@numba.njit
def _from_byte(byte):
    return np.int32(byte)


def _compile(left, right, total, widen):
    per_word = 32 // right.bitwidth
    pointers = [types.CPointer(kind) for kind in (left, right, total)]
    signature = types.void(*[types.int64] * 6, types.int32, *pointers, types.int32)

    @numba.cfunc(signature)
    def brgemm(m, n, k, lda, ldb, ldc, adds, a, b, c, is_laid_out):
        if m % 16 or k % (16 * per_word) or not is_laid_out:
            return
        for row in range(m):
            for column in range(n):
                result = c[row * ldc + column] if adds else 0
                for i in range(k):
                    word, place = divmod(i, per_word)
                    weight = b[(word * ldb + column) * per_word + place]
                    result += widen(a[row * lda + i]) * widen(weight)
                c[row * ldc + column] = result

    return brgemm


@cache
def _compile_all():
    return [
        _compile(types.uint16, types.uint16, types.float32, _from_bfloat16),
        _compile(types.uint8, types.int8, types.int32, _from_byte),
        numba.cfunc(types.void(types.int32))(lambda _: None),
    ]


def find_functions():
    """Does what `onednn.find_functions` does, with a stand-in for each that cannot run."""
    real = onednn.find_functions()
    runs = [onednn.supports("bfloat16"), onednn.supports("int8"), onednn.supports("int8")]
    if all(runs):
        return real
    stand_ins = _compile_all()
    return np.array([real[i] if runs[i] else stand_ins[i].address for i in range(len(runs))])
