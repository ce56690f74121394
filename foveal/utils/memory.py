"""Keeps foveal's own processes small. None of this is done to a program that imports foveal."""

import ctypes
import platform
import sys

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3


def keep_freed_memory() -> None:
    """For the engine, whose next layer would otherwise fault its activations' every page in."""
    _set({_MMAP_THRESHOLD: 32 << 20, _TRIM_THRESHOLD: 64 << 20})


def return_freed_memory() -> None:
    """For the front, where each thread would otherwise keep as much as its largest picture took."""
    _set({_MMAP_THRESHOLD: 512 << 10})


def leave_out_triton() -> None:
    """torchvision imports it if it can, which costs 75 MB where no kernel of its will run."""
    sys.modules.setdefault("triton", None)  # type: ignore[arg-type]


def _set(options: dict[int, int]) -> None:
    if platform.libc_ver()[0] == "glibc":
        for option, value in options.items():
            ctypes.CDLL(None).mallopt(option, value)
