"""Chooses a backend, which has to pass its start-up check before it serves."""

import os
import shutil
import sysconfig
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch

from foveal.errors import ConfigError, brief
from foveal.kernels.precision import Precision
from foveal.kernels.reference import Kernels

Check = Callable[[Kernels, Kernels], None]  # takes the decoder's kernels and the encoder's


def choose_name(asked: str, device: torch.device) -> str:
    native = "triton" if device.type == "cuda" else "cpu"
    is_interpreted = asked == "triton" and os.environ.get("TRITON_INTERPRET") == "1"
    if asked not in ("auto", native, "reference") and not is_interpreted:
        raise ConfigError(
            f"--kernels {asked} cannot run on --device {device.type}; use --kernels {native}."
        )
    return native if asked == "auto" else asked


def build(name: str, device: torch.device, precision: Precision) -> Kernels:
    dtype = precision.dtype
    kv_cache_dtype = precision.kv_cache_dtype
    is_approximate = precision.is_approximate
    if name == "cpu":
        from foveal.kernels.cpu import CpuKernels

        return CpuKernels(device, dtype, kv_cache_dtype, is_approximate, precision.cpu_products)
    if precision.cpu_products != "auto":
        raise ConfigError(f"--cpu-products does nothing on the {name} kernels; leave it out.")
    if name == "triton":
        from foveal.kernels.triton import TritonKernels

        return TritonKernels(device, dtype, kv_cache_dtype, is_approximate)
    return Kernels(device, dtype, kv_cache_dtype, is_approximate)


def select(
    asked: str, device: torch.device, precision: Precision, check: Check
) -> tuple[Kernels, Kernels, str | None]:
    """Returns the decoder's kernels, the encoder's, and a warning if they fall short."""
    name = choose_name(asked, device)
    try:
        kernels, encoder_kernels = _build_checked(name, device, precision, check)
    except ConfigError:
        raise
    except Exception as error:
        failure = f"The {name} kernels failed their start-up check ({brief(error)})"
        if device.type == "cuda":  # the reference would wait for it thousands of times a step
            raise ConfigError(f"{failure}; {advise_on_triton()}.") from error
        if precision.cpu_products != "auto":
            raise ConfigError(f"{failure}; leave --cpu-products out.") from error
        if asked != "auto" or precision.schemes:  # the reference would unpack the weights
            remedy = "use unquantised weights" if precision.schemes else "use --kernels auto"
            raise ConfigError(f"{failure}; {remedy}, or run foveal doctor.") from error
        warning = f"{failure}; serving on the slower reference kernels."
        kernels, encoder_kernels = _build_both("reference", device, precision)
        return kernels, encoder_kernels, warning
    return kernels, encoder_kernels, kernels.dtype_warning()


def advise_on_triton() -> str:
    """Names what Triton lacks to build its launchers, which its own error seldom does."""
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    remedy = "reinstall torch and triton"
    if not any(map(shutil.which, compilers)):
        remedy = "Triton needs a C compiler, so install one, as with apt install gcc"
    elif not Path(sysconfig.get_path("include"), "Python.h").exists():
        package = f"python{sysconfig.get_python_version()}-dev"
        remedy = f"Triton needs Python's headers, so install them, as with apt install {package}"
    return f"{remedy}, or use --kernels reference, which is many times slower"


def _build_both(name: str, device: torch.device, precision: Precision) -> tuple[Kernels, Kernels]:
    kernels = build(name, device, precision)
    if not precision.encoder_dtype:
        return kernels, kernels
    return kernels, build(name, device, replace(precision, dtype=precision.encoder_dtype))


def _build_checked(
    name: str, device: torch.device, precision: Precision, check: Check
) -> tuple[Kernels, Kernels]:
    def attempt() -> tuple[Kernels, Kernels]:
        kernels, encoder_kernels = _build_both(name, device, precision)
        if name != "reference":
            check(kernels, encoder_kernels)
        return kernels, encoder_kernels

    if name != "triton":
        return attempt()
    from foveal.kernels.triton import disk_cache

    disk_cache.use_own_folder()
    try:
        return attempt()
    except Exception:  # Triton has no checksums, so any failure may be a damaged file's
        disk_cache.clear()
        return attempt()
