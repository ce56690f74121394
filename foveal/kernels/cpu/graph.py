"""The CPU's graph: a list of kernel calls that the threads replay without Python.

A kernel whose last parameters are `task_id, num_tasks` is split among the threads. A thread takes
the next task once every earlier call has finished, so no thread waits for an idle one, and a slow
core simply takes fewer tasks.
"""

import struct
from functools import cache
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import prange, types
from numba.core.compiler_lock import global_compiler_lock
from numba.extending import intrinsic

from foveal.kernels.cpu.simd import kernel

_WORD = ir.IntType(64)
# Takes a call's arguments as words, then `task_id` and `num_tasks`. Returns 0 unless it raised.
_ENTRY = ir.FunctionType(ir.IntType(32), [_WORD.as_pointer(), _WORD, _WORD])
_HEADER = 3  # words before a call's arguments: its entry, its `num_tasks` and its length
_TAKEN, _DONE, _FAULTS = 0, 16, 17  # the first two on different cache lines
_SPINS = 100_000  # about 0.1 ms, after which the other thread has probably lost its core
_sleep = types.ExternalFunction("usleep", types.int32(types.uint32))

Kind = tuple[Any, int] | type  # an array's dtype and dimensions, or int, float or bool


class Graph:
    """Holds its arrays by address, so they must be contiguous, and each replay reads them anew."""

    def __init__(self, num_threads: int) -> None:
        self._num_threads = num_threads
        self._words = bytearray()
        self._kept: list[Any] = []

    def add(self, function: Any, *args: Any, num_tasks: int = 1) -> None:
        kinds: list[Kind] = []
        words: list[int] = []
        for arg in args:
            if not isinstance(arg, np.ndarray):
                kinds.append(type(arg))
                is_float = isinstance(arg, float)
                words += struct.unpack("q", struct.pack("d", arg)) if is_float else [arg]
            elif arg.flags.c_contiguous:
                kinds.append((arg.dtype, arg.ndim))
                words += (arg.ctypes.data, *arg.shape)
            else:
                raise ValueError(f"{function.__name__} was given an array that is not contiguous")
        length = _HEADER + len(words)
        entry, _ = _entry(function, tuple(kinds))
        self._words += struct.pack(f"{length}q", entry, num_tasks, length, *words)
        self._kept.append(args)

    def replay(self) -> None:
        if _replay(np.frombuffer(self._words, np.int64), self._num_threads):
            raise MemoryError("a kernel could not allocate its working space")


@cache
@global_compiler_lock
def _entry(function: Any, kinds: tuple[Kind, ...]) -> tuple[int, Any]:
    """Compiles a stub that unpacks the words and calls `function`.

    Returns its address, and the library that has to be kept alive with it.
    """
    packed = [
        types.Array(numba.from_dtype(kind[0]), kind[1], "C")
        if isinstance(kind, tuple)
        else numba.typeof(kind())
        for kind in kinds
    ]
    num_task_args = function.py_func.__code__.co_argcount - len(packed)
    signature = (*packed, *[types.int64] * num_task_args)
    function.compile(signature)
    compiled = function.overloads[signature]
    context, convention = compiled.target_context, compiled.target_context.call_conv

    library = context.codegen().create_library(f"entry of {function.__name__}")
    module, name = library.create_ir_module("entry"), f"entry_{compiled.fndesc.llvm_func_name}"
    entry = ir.Function(module, _ENTRY, name)
    builder = ir.IRBuilder(entry.append_basic_block())
    words = (builder.load(builder.gep(entry.args[0], [_WORD(i)])) for i in range(1 << 16))
    args = [*(_unpack(context, builder, kind, words) for kind in packed), *entry.args[1:]]
    address = _WORD(compiled.library.get_pointer_to_function(compiled.fndesc.llvm_func_name))
    kind = convention.get_function_type(types.none, signature)
    callee = builder.inttoptr(address, kind.as_pointer())
    outputs = [builder.alloca(pointer.pointee) for pointer in kind.args[:2]]  # result and exception
    flat = context.get_arg_packer(signature).as_arguments(builder, args[: len(signature)])
    status = builder.call(callee, [*outputs, *flat])
    builder.ret(builder.zext(builder.icmp_signed(">", status, status.type(0)), status.type))
    library.add_ir_module(module)
    return library.get_pointer_to_function(name), library


def _unpack(context: Any, builder: Any, kind: Any, words: Any) -> Any:
    if kind == types.float64:
        return builder.bitcast(next(words), ir.DoubleType())
    if not isinstance(kind, types.Array):
        return builder.trunc(next(words), context.get_value_type(kind))
    array = context.make_array(kind)(context, builder)
    data = builder.inttoptr(next(words), array.data.type)
    shape, strides = [next(words) for _ in range(kind.ndim)], [_WORD(kind.dtype.bitwidth // 8)]
    for size in reversed(shape):
        strides.insert(0, builder.mul(strides[0], size))
    context.populate_array(
        array, data=data, shape=shape, strides=strides[1:], itemsize=strides[-1], meminfo=None
    )
    return array._getvalue()


def _word(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    array = context.make_array(signature.args[0])(context, builder, args[0])
    return builder.gep(array.data, [args[1]])


@intrinsic
def _read(_: Any, counters: Any, which: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load_atomic(_word(context, builder, signature, args), "acquire", 8)

    return types.int64(counters, types.intp), emit


@intrinsic
def _add(_: Any, counters: Any, which: Any, amount: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.atomic_rmw("add", _word(context, builder, signature, args), args[2], "acq_rel")

    return types.void(counters, types.intp, types.int64), emit


@intrinsic
def _claim(_: Any, counters: Any, which: Any, seen: Any) -> Any:
    """Adds one to the counter if it still equals `seen`, and says whether it did."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        counter, after = _word(context, builder, signature, args), builder.add(args[2], _WORD(1))
        swap = builder.cmpxchg(counter, args[2], after, "acq_rel", "acquire")
        return builder.extract_value(swap, 1)

    return types.boolean(counters, types.intp, types.int64), emit


@intrinsic
def _call(_: Any, words: Any, at: Any, task_id: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        call = _word(context, builder, signature, args)
        entry = builder.inttoptr(builder.load(call), _ENTRY.as_pointer())
        num_tasks = builder.load(builder.gep(call, [_WORD(1)]))
        return builder.call(entry, [builder.gep(call, [_WORD(_HEADER)]), args[2], num_tasks])

    return types.int32(words, types.intp, types.int64), emit


@kernel()
def _work(words: Any, counters: Any) -> None:
    at, first, spins = 0, 0, 0  # `first` counts the tasks of all the calls before `at`
    while at < len(words):
        task_id = _read(counters, _TAKEN) - first
        if task_id >= words[at + 1]:
            at, first = at + words[at + 2], first + words[at + 1]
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
def _replay(words: Any, num_threads: int) -> int:
    counters = np.empty(_FAULTS + 1, np.int64)
    counters[_TAKEN] = counters[_DONE] = counters[_FAULTS] = 0
    for _ in prange(num_threads):
        _work(words, counters)
    return int(counters[_FAULTS])
