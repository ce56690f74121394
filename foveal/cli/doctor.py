"""Check the installation, the device and the kernels, and say what to fix."""

import argparse
import io
import os
import shutil
import sys
from collections.abc import Callable
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from platform import platform as describe_system
from platform import python_version
from typing import TYPE_CHECKING

from foveal.cli.flags import add_flags, read_settings
from foveal.config.model import ModelConfig
from foveal.config.quantization import AT_LOAD, NVFP4, Scheme
from foveal.config.settings import Settings
from foveal.errors import ConfigError, brief
from foveal.utils import cgroups

if TYPE_CHECKING:
    from foveal.kernels.reference import Kernels

_FORMATS = {
    **AT_LOAD,
    "AWQ and GPTQ": Scheme("int4", 128, "float16", has_columns=True),
    "NVFP4": NVFP4,
}
_DEFAULT_CONFIG = ModelConfig(
    hidden_size=576,
    intermediate_size=1536,
    num_heads=9,
    num_kv_heads=3,
    head_dim=64,
    num_rotary_pairs=32,
)
_REINSTALL = "Reinstall foveal in a new virtual environment."


def configure(parser: argparse.ArgumentParser) -> None:
    add_flags(parser, Settings, ("device", "dtype", "kv_cache_dtype", "kernels"))
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    settings = read_settings(args, Settings)
    checks: list[tuple[str, Callable[[Settings], str], str]] = [
        ("libraries", _libraries, f"torch and torchvision must be one release. {_REINSTALL}"),
        ("image formats", _image_formats, "Run: pip install --force-reinstall pillow pi-heif"),
        ("model cache", _model_cache, "Set HF_HOME to a writable folder with 2 GiB free."),
        ("device", _device, _REINSTALL),
        ("kernels", _kernels, f"They need numba. {_REINSTALL}"),
        ("weight formats", _weight_formats, "Only unquantised weights can be served until then."),
        ("speed", _speed, "Use --cpu-products vector until then."),
    ]
    print(f"foveal {version('foveal')}, Python {python_version()}, {describe_system()}")
    num_faults = 0
    for name, check, remedy in checks:
        try:
            print(f"ok    {name}: {check(settings)}", flush=True)
        except Exception as error:
            num_faults += 1
            found = error if isinstance(error, ConfigError) else f"{brief(error)}\n      {remedy}"
            print(f"FAIL  {name}: {found}", flush=True)
            if name in ("device", "kernels"):  # the rest would only fail for the same reason
                break
    print(f"{num_faults} to fix." if num_faults else "Nothing to fix.")
    return min(num_faults, 1)


def _libraries(_: Settings) -> str:
    names = ("torch", "torchvision", "transformers", "numba", "fastapi", "uvicorn", "httpx")
    return ", ".join(f"{name} {import_module(name).__version__}" for name in names)


def _image_formats(_: Settings) -> str:
    import pi_heif
    from PIL import Image

    from foveal.mm.decode import decode

    kinds = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
    for kind in kinds:
        buffer = io.BytesIO()
        Image.new("RGB", (16, 16)).save(buffer, kind)
        decode(buffer.getvalue(), 256)
    if not pi_heif.libheif_info()["decoders"]:
        raise OSError("libheif has no decoder for HEIC")
    return ", ".join([*kinds, "HEIC"])


def _model_cache(_: Settings) -> str:
    from huggingface_hub.constants import HF_HUB_CACHE

    cache = Path(HF_HUB_CACHE)
    nearest = next(path for path in (cache, *cache.parents) if path.exists())
    free = shutil.disk_usage(nearest).free / 2**30
    if not nearest.is_dir() or not os.access(nearest, os.W_OK) or free < 1:
        raise OSError(f"{cache} is not writable, or is full")
    return f"{cache}, {free:.0f} GiB free"


def _device(settings: Settings) -> str:
    import torch

    from foveal.engine.runner import platform

    device = platform.choose_device(settings.device)
    if device.type == "cuda":
        free, _ = torch.cuda.mem_get_info(device)
        return f"{torch.cuda.get_device_name(device)}, {free / 2**30:.1f} GiB free"
    platform.tune_process()
    return (
        f"cpu, {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads, "
        f"{cgroups.free_memory() / 2**30:.1f} GiB free"
    )


def _build_kernels(settings: Settings) -> "Kernels":
    import torch

    from foveal.engine.runner import platform
    from foveal.kernels import selection

    device = platform.choose_device(settings.device)
    precision = platform.choose_precision(settings, device, torch.bfloat16)
    return selection.build(selection.choose_name(settings.kernels, device), device, precision)


def _weight_formats(settings: Settings) -> str:
    from foveal.kernels import checks

    kernels = _build_kernels(settings)
    for scheme in _FORMATS.values():
        checks.check_scheme(kernels, scheme)
    return f"{', '.join(_FORMATS)}, each equal to its dequantised weights"


def _kernels(settings: Settings) -> str:
    from foveal.kernels import checks, selection

    kernels = _build_kernels(settings)
    try:
        checks.check_decoder(kernels, _DEFAULT_CONFIG)
        checks.check_encoder(kernels, _DEFAULT_CONFIG.head_dim)
    except Exception as error:
        if kernels.name == "triton":
            raise ConfigError(f"{brief(error)}; {selection.advise_on_triton()}.") from error
        raise
    name = kernels.name
    if name == "cpu" and sys.platform == "linux":
        import numba

        if numba.threading_layer() == "workqueue":
            raise ConfigError(
                "they work, but decoding is slow without OpenMP. Install it: apt install libgomp1"
            )
    return f"{name}, equal to the reference"


def _speed(settings: Settings) -> str:
    """Times a CPU's faster modes, and lists the products that have been timed on it."""
    kernels = _build_kernels(settings)
    if kernels.name != "cpu":
        return f"the {kernels.name} kernels have no choices to time"
    from foveal.kernels.cpu import CpuKernels

    assert isinstance(kernels, CpuKernels)
    kernels.tuner.time_modes()
    flags = kernels.tuner.find_faster_flags() or {}
    gains = [f"{gain:.1f} times as fast with {flag}" for flag, gain in flags.items()]
    summary = f"products are {', and '.join(gains)}" if gains else "no mode beats the exact one"
    return "\n        ".join([summary, *kernels.tuner.describe()])
