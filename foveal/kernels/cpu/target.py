"""What the CPU that Numba compiles for can do."""

from functools import cache

from foveal.kernels.cpu.numba_internals import describe_target


@cache
def has(feature: str) -> bool:
    """Says whether the CPU has an x86 extension, by LLVM's name for it, or is an "arm"."""
    triple, flags = describe_target()
    if feature == "arm":
        return triple.startswith(("aarch64", "arm64"))
    return f"+{feature}" in flags and "-avx" not in flags
