"""The CPU's graph: a list of kernel calls that the threads replay without Python.

A kernel whose last parameters are `task_id, num_tasks` is split among the threads. A thread takes
the next task once every earlier call has finished, so no thread waits for an idle one, and a slow
core simply takes fewer tasks.
"""

import struct
from collections.abc import Sequence
from functools import cache
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import prange, types
from numba.extending import intrinsic

from foveal.kernels.cpu.numba_internals import (
    ENTRY_TYPE,
    WORD,
    Context,
    Entry,
    Kernel,
    Signature,
    TypingContext,
    array_fields,
    compile_entry,
)
from foveal.kernels.cpu.simd import Array, Intrinsic, kernel

_HEADER = 3  # words before a call's arguments: its entry, its `num_tasks` and its length
# The threads' counters of tasks. The first two are on different cache lines.
_TAKEN = 0
_DONE = 16
_FAULTS = 17
_SPINS = 100_000  # about 0.1 ms, after which the other thread has probably lost its core
_sleep = types.ExternalFunction("usleep", types.int32(types.uint32))

Argument = Array | int | float | bool
Kind = tuple[np.dtype[Any], int] | type  # an array's dtype and dimensions, or int, float or bool


class Graph:
    """A list of kernel calls.

    It holds arrays by address, so they must be contiguous, and each replay reads them anew.
    """

    def __init__(self, num_threads: int) -> None:
        self._num_threads = num_threads
        self._words = bytearray()
        self._kept: list[tuple[Argument, ...]] = []  # so that the addresses stay valid

    def add(self, function: Kernel, *args: Argument, num_tasks: int = 1) -> None:
        kinds: list[Kind] = []
        words: list[int] = []
        for arg in args:
            if isinstance(arg, np.ndarray):
                if not arg.flags.c_contiguous:
                    raise ValueError(
                        f"{function.__name__} was given an array that is not contiguous"
                    )
                kinds.append((arg.dtype, arg.ndim))
                words.append(arg.ctypes.data)
                words += arg.shape
            elif isinstance(arg, float):
                kinds.append(type(arg))
                words += struct.unpack("q", struct.pack("d", arg))
            else:
                kinds.append(type(arg))
                words.append(arg)
        length = _HEADER + len(words)
        entry = _find_entry(function, tuple(kinds))
        self._words += struct.pack(f"{length}q", entry.address, num_tasks, length, *words)
        self._kept.append(args)

    def replay(self) -> None:
        if _replay(np.frombuffer(self._words, np.int64), self._num_threads):
            raise MemoryError("a kernel could not allocate its working space")


@cache
def _find_entry(function: Kernel, kinds: tuple[Kind, ...]) -> Entry:
    entry: Entry = compile_entry(function, [_numba_type(kind) for kind in kinds])
    return entry


def _numba_type(kind: Kind) -> types.Type:
    if isinstance(kind, tuple):
        dtype, ndim = kind
        return types.Array(numba.from_dtype(dtype), ndim, "C")
    return numba.typeof(kind())


def _word(
    context: Context, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]
) -> ir.Value:
    """Returns the address of the word that an intrinsic's first two arguments name."""
    array = array_fields(context, builder, signature.args[0], args[0])
    return builder.gep(array.data, [args[1]])


@intrinsic
def _read(_: TypingContext, counters: types.Type, which: types.Type) -> Intrinsic:
    def emit(
        context: Context, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]
    ) -> ir.Value:
        return builder.load_atomic(_word(context, builder, signature, args), "acquire", 8)

    return types.int64(counters, types.intp), emit


@intrinsic
def _add(
    _: TypingContext, counters: types.Type, which: types.Type, amount: types.Type
) -> Intrinsic:
    def emit(
        context: Context, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]
    ) -> None:
        builder.atomic_rmw("add", _word(context, builder, signature, args), args[2], "acq_rel")

    return types.void(counters, types.intp, types.int64), emit


@intrinsic
def _claim(
    _: TypingContext, counters: types.Type, which: types.Type, seen: types.Type
) -> Intrinsic:
    """Adds one to the counter if it still equals `seen`, and says whether it did."""

    def emit(
        context: Context, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]
    ) -> ir.Value:
        counter = _word(context, builder, signature, args)
        after = builder.add(args[2], WORD(1))
        swap = builder.cmpxchg(counter, args[2], after, "acq_rel", "acquire")
        return builder.extract_value(swap, 1)

    return types.boolean(counters, types.intp, types.int64), emit


@intrinsic
def _call(_: TypingContext, words: types.Type, at: types.Type, task_id: types.Type) -> Intrinsic:
    """Runs one task of the call that begins at word `at`."""

    def emit(
        context: Context, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]
    ) -> ir.Value:
        call = _word(context, builder, signature, args)
        entry = builder.inttoptr(builder.load(call), ENTRY_TYPE.as_pointer())
        num_tasks = builder.load(builder.gep(call, [WORD(1)]))
        return builder.call(entry, [builder.gep(call, [WORD(_HEADER)]), args[2], num_tasks])

    return types.int32(words, types.intp, types.int64), emit


@kernel()
def _work(words: Array, counters: Array) -> None:
    """Takes and runs tasks, on one thread, until none is left."""
    at = 0  # the first word of the current call
    first = 0  # counts the tasks of all the calls before it
    spins = 0
    while at < len(words):
        task_id = _read(counters, _TAKEN) - first
        if task_id >= words[at + 1]:
            first += words[at + 1]
            at += words[at + 2]
        elif _read(counters, _DONE) < first:
            spins += 1
            if spins > _SPINS:
                _sleep(np.uint32(20))
        elif _claim(counters, _TAKEN, first + task_id):
            if _call(words, at, task_id):
                _add(counters, _FAULTS, 1)
            _add(counters, _DONE, 1)
            spins = 0


@kernel(parallel=True)
def _replay(words: Array, num_threads: int) -> int:
    counters = np.empty(_FAULTS + 1, np.int64)
    counters[_TAKEN] = counters[_DONE] = counters[_FAULTS] = 0
    for _ in prange(num_threads):
        _work(words, counters)
    return int(counters[_FAULTS])
