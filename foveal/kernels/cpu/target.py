"""What the CPU that Numba compiles for can do."""

from functools import cache

from numba.core.registry import cpu_target


@cache
def has(feature: str) -> bool:
    """Takes one of LLVM's names for an x86 extension, or "arm"."""
    triple, _, features = cpu_target.target_context.codegen().magic_tuple()
    if feature == "arm":
        return bool(triple.startswith(("aarch64", "arm64")))
    flags = features.split(",")
    return f"+{feature}" in flags and "-avx" not in flags
