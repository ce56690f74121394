"""Everything that foveal takes from Numba beyond its documented API.

Check this module when the cap on Numba's version is raised. It holds the helpers for emitting
code, the compiler's target, a disk cache with checksums, and the way to call a kernel by address.
"""

import hashlib
import pickle
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from llvmlite import ir
from numba import types
from numba.core.base import BaseContext as Context
from numba.core.caching import IndexDataCacheFile
from numba.core.cgutils import (
    alloca_once,
    for_range,
    for_range_slice,
    get_or_insert_function,
    unpack_tuple,
)
from numba.core.codegen import CodeLibrary
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target
from numba.core.typing import Context as TypingContext
from numba.core.typing import Signature

__all__ = [
    "ENTRY_TYPE",
    "NO_REFERENCE_COUNTS",
    "WORD",
    "Context",
    "Entry",
    "Kernel",
    "Signature",
    "TypingContext",
    "alloca_once",
    "array_fields",
    "compile_entry",
    "describe_target",
    "enable_disk_cache",
    "for_range",
    "for_range_slice",
    "get_or_insert_function",
    "hash_sources",
    "unpack_tuple",
]

Kernel: TypeAlias = Any  # Numba's Dispatcher, whose stubs lack what is used of it here
NO_REFERENCE_COUNTS = {"_nrt": False}  # an option of `njit`

WORD = ir.IntType(64)
# Takes a call's arguments as words, then `task_id` and `num_tasks`. Returns 0 unless it raised.
ENTRY_TYPE = ir.FunctionType(ir.IntType(32), [WORD.as_pointer(), WORD, WORD])


def describe_target() -> tuple[str, list[str]]:
    """Returns LLVM's triple for the CPU that Numba compiles for, and flags such as "+avx2"."""
    triple, _, features = cpu_target.target_context.codegen().magic_tuple()
    return triple, features.split(",")


def array_fields(context: Context, builder: ir.IRBuilder, kind: types.Type, array: ir.Value) -> Any:
    """Returns an object with an array's `data`, `shape` and `strides`, while code is emitted."""
    return context.make_array(kind)(context, builder, array)


def enable_disk_cache(kernel: Kernel) -> None:
    """Caches a kernel's machine code, if any folder is writable."""
    with suppress(RuntimeError):
        kernel.enable_caching()
        kernel._cache._cache_file.__class__ = _CheckedCacheFiles
        kernel._cache._cache_file._source_stamp = hash_sources()


@cache
def hash_sources() -> bytes:
    """Hashes all the kernels' source. Numba looks only at a kernel's file, and not its helpers'."""
    sources = sorted(Path(__file__).parent.glob("*.py"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, sources))).digest()


class _CheckedCacheFiles(IndexDataCacheFile):  # type: ignore[misc]
    """Keeps compiled kernels on disk with a checksum, and treats a damaged one as absent.

    Numba's own cache raises on a torn file, and would run damaged machine code.
    """

    def save(self, key: object, data: object) -> None:
        entry = self._dump((key, data))
        with suppress(OSError):  # a full disk only makes the next start slower
            super().save(key, (hashlib.sha256(entry).digest(), entry))

    def load(self, key: object) -> object:
        with suppress(Exception):  # a damaged pickle can raise anything
            digest, entry = super().load(key)
            if digest == hashlib.sha256(entry).digest():
                saved_key, data = pickle.loads(entry)
                return data if saved_key == key else None
        return None

    def _load_index(self) -> dict[object, str]:
        """Returns each signature's file name, or none of them if the index is damaged."""
        with suppress(Exception):
            index: dict[object, str] = super()._load_index()
            if set(index.values()) <= {self._data_name(i + 1) for i in range(len(index))}:
                return index
        return {}


class Entry(NamedTuple):
    """A native function of `ENTRY_TYPE`."""

    address: int
    library: CodeLibrary  # which has to be kept alive with it


@global_compiler_lock
def compile_entry(kernel: Kernel, arg_types: Sequence[types.Type]) -> Entry:
    """Compiles a stub that reads arguments of these types from words, and calls `kernel`.

    The stub passes on its `task_id` and `num_tasks` if the kernel has two more parameters.
    """
    num_task_args = kernel.py_func.__code__.co_argcount - len(arg_types)
    signature = tuple(arg_types) + (types.int64,) * num_task_args
    kernel.compile(signature)
    compiled = kernel.overloads[signature]
    context = compiled.target_context
    symbol = compiled.fndesc.llvm_func_name

    library = context.codegen().create_library(f"entry of {kernel.__name__}")
    module = library.create_ir_module("entry")
    entry = ir.Function(module, ENTRY_TYPE, f"entry_{symbol}")
    builder = ir.IRBuilder(entry.append_basic_block())
    first_word, task_id, num_tasks = entry.args
    words = (builder.load(builder.gep(first_word, [WORD(i)])) for i in count())
    args = [_read_argument(context, builder, kind, words) for kind in arg_types]
    if num_task_args:
        args += [task_id, num_tasks]

    callee_type = context.call_conv.get_function_type(types.none, signature)
    address = WORD(compiled.library.get_pointer_to_function(symbol))
    callee = builder.inttoptr(address, callee_type.as_pointer())
    result_and_exception = [builder.alloca(pointer.pointee) for pointer in callee_type.args[:2]]
    flat_args = context.get_arg_packer(signature).as_arguments(builder, args)
    status = builder.call(callee, [*result_and_exception, *flat_args])
    has_raised = builder.icmp_signed(">", status, status.type(0))
    builder.ret(builder.zext(has_raised, status.type))
    library.add_ir_module(module)
    return Entry(library.get_pointer_to_function(entry.name), library)


def _read_argument(
    context: Context, builder: ir.IRBuilder, kind: types.Type, words: Iterator[ir.Value]
) -> ir.Value:
    """Reads a number from one word, or a contiguous array from its address and its shape."""
    if kind == types.float64:
        return builder.bitcast(next(words), ir.DoubleType())
    if not isinstance(kind, types.Array):
        return builder.trunc(next(words), context.get_value_type(kind))
    array = context.make_array(kind)(context, builder)
    data = builder.inttoptr(next(words), array.data.type)
    shape = [next(words) for _ in range(kind.ndim)]
    strides = [WORD(kind.dtype.bitwidth // 8)]
    for size in reversed(shape):
        strides.insert(0, builder.mul(strides[0], size))
    context.populate_array(
        array, data=data, shape=shape, strides=strides[1:], itemsize=strides[-1], meminfo=None
    )
    return array._getvalue()
