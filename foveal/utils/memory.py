"""Tunes the memory use of foveal's own processes, and never of a program that imports foveal."""

import ctypes
import gc
import platform
import sys

# The parameters of glibc's mallopt.
_TRIM_THRESHOLD = -1
_MMAP_THRESHOLD = -3


def keep_freed_memory() -> None:
    """Makes malloc keep freed memory, or each layer would page-fault its activations in again."""
    _set({_MMAP_THRESHOLD: 32 << 20, _TRIM_THRESHOLD: 64 << 20})


def return_freed_memory() -> None:
    """Makes malloc return large blocks, or each thread would keep its largest image's memory."""
    _set({_MMAP_THRESHOLD: 512 << 10})


def trim() -> None:
    """Returns the holes that freed blocks have left between those still in use."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def collect_garbage_rarely() -> None:
    """Makes Python collect less often, or it would spend a quarter of torch's import on that."""
    gc.set_threshold(50_000)


def leave_out_triton() -> None:
    """Blocks the import of Triton, which torchvision would load at a cost of 75 MB."""
    sys.modules.setdefault("triton", None)  # type: ignore[arg-type]


def _set(options: dict[int, int]) -> None:
    if platform.libc_ver()[0] == "glibc":
        for option, value in options.items():
            ctypes.CDLL(None).mallopt(option, value)
