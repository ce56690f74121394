"""Chooses the device and the number formats, and measures the device's memory."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NoReturn

import torch

from foveal.config.quantization import Scheme
from foveal.config.settings import Settings
from foveal.errors import ConfigError, brief
from foveal.kernels.precision import Precision
from foveal.kernels.reference import Kernels
from foveal.utils import cgroups, memory

_DRIVER_FILES = (Path("/dev/nvidiactl"), Path("/usr/lib/wsl/lib/libcuda.so.1"))
_KV_CACHE_DTYPES = {
    "float16": torch.float16,
    "bfloat16": torch.bfloat16,
    "fp8": torch.float8_e4m3fn,
}


def choose_device(name: str) -> torch.device:
    num_gpus = torch.cuda.device_count() if name != "cpu" and torch.cuda.is_available() else 0
    if name != "cpu" and not num_gpus and _has_nvidia_driver():
        _refuse_unusable_gpu()
    if name == "cpu" or (name == "auto" and not num_gpus):
        return torch.device("cpu")
    index = int(name.partition(":")[2] or 0)
    if index >= num_gpus:
        remedy = "--device cuda:0" if num_gpus else "--device cpu, or run foveal doctor"
        raise ConfigError(
            f"--device {name} was asked for, but torch sees {num_gpus} GPUs; use {remedy}."
        )
    return torch.device("cuda", index)


def _has_nvidia_driver() -> bool:
    """Says whether the machine has an NVIDIA GPU that has not been hidden from this process."""
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip() in ("", "-1", "NoDevFiles")
    return not is_hidden and any(path.exists() for path in _DRIVER_FILES)


def _refuse_unusable_gpu() -> NoReturn:
    """Says why torch cannot use the GPU. Taking the CPU would only seem a very slow server."""
    if not torch.version.cuda:
        cause = "this build of torch has no CUDA"
        remedy = "install PyPI's torch"
    else:
        cause = "it finds no device"
        remedy = (
            f"check that nvidia-smi shows the GPU and CUDA {torch.version.cuda} or later, and if "
            "not update the driver or install the torch build for it"
        )
        try:
            torch.cuda.init()
        except RuntimeError as error:
            cause = brief(error)
    raise ConfigError(
        f"There is an NVIDIA GPU that torch cannot use ({cause}); {remedy}, or use --device cpu."
    )


def claim_device(settings: Settings, rank: int) -> torch.device:
    """Returns a rank's device, having made it the current GPU or taken its part of the cores."""
    first = choose_device(settings.device)
    size = settings.tensor_parallel_size
    if first.type == "cpu":
        if size > 1:
            torch.set_num_threads(max(1, torch.get_num_threads() // size))
        return first
    most = torch.cuda.device_count() - first.index
    if most < size:
        raise ConfigError(
            f"--tensor-parallel-size {size} needs as many GPUs, and torch sees {most} from "
            f"{first} on; use a size from 1 to {most}."
        )
    device = torch.device("cuda", first.index + rank)
    torch.cuda.set_device(device)
    return device


def choose_precision(
    settings: Settings,
    device: torch.device,
    stored: torch.dtype,
    overflows_float16: bool = False,
    encoder_overflows_float16: bool = False,
    schemes: Sequence[Scheme] = (),
    is_pooling: bool = False,
) -> Precision:
    # A vector that has overflowed may look sound, so here even a CPU refuses.
    if is_pooling and overflows_float16 and settings.dtype == "float16":
        raise ConfigError("This model overflows in --dtype float16; use --dtype auto.")
    dtype = choose_dtype(settings.dtype, device, stored, overflows_float16)
    is_approximate = any(scheme.is_rotated for scheme in schemes)
    kv_cache_dtype = _KV_CACHE_DTYPES.get(settings.kv_cache_dtype)
    if not kv_cache_dtype and is_approximate and dtype == torch.float32 and device.type == "cpu":
        kv_cache_dtype = torch.float16  # it halves what a long context costs
    encoder_dtype = None
    if encoder_overflows_float16 and dtype == torch.float16 and device.type == "cuda":
        encoder_dtype = choose_dtype("auto", device, stored, overflows_float16=True)
    return Precision(
        dtype=dtype,
        schemes=tuple(schemes),
        kv_cache_dtype=kv_cache_dtype,
        encoder_dtype=encoder_dtype,
        is_approximate=is_approximate,
        cpu_products=settings.cpu_products,
    )


def choose_dtype(
    name: str, device: torch.device, stored: torch.dtype, overflows_float16: bool = False
) -> torch.dtype:
    if device.type == "cpu":
        return torch.float32 if name == "auto" else getattr(torch, name)
    has_bfloat16 = torch.cuda.get_device_capability(device) >= (8, 0)
    if overflows_float16 and name in ("auto", "float16"):
        wider = "bfloat16" if has_bfloat16 else "float32"
        if name == "float16":
            raise ConfigError(f"This model overflows in --dtype float16; use --dtype {wider}.")
        name = wider
    if name == "auto":
        return torch.bfloat16 if has_bfloat16 and stored != torch.float16 else torch.float16
    if name == "bfloat16" and not has_bfloat16:
        raise ConfigError("--dtype bfloat16 needs a newer GPU than this; use --dtype float16.")
    return getattr(torch, name)  # type: ignore[no-any-return]


def describe(device: torch.device, precision: Precision) -> str:
    def name(dtype: torch.dtype) -> str:
        return "fp8" if dtype.itemsize == 1 else str(dtype).removeprefix("torch.")

    threads = f" ({torch.get_num_threads()} threads)" if device.type == "cpu" else ""
    words = [f"{device}{threads} in {name(precision.dtype)}"]
    if precision.schemes:
        words.append(f"{' and '.join(dict.fromkeys(s.title for s in precision.schemes))} weights")
    if precision.kv_cache_dtype:
        words.append(f"{name(precision.kv_cache_dtype)} KV cache")
    if precision.encoder_dtype:
        words.append(f"{name(precision.encoder_dtype)} vision encoder")
    if precision.cpu_products != "auto":
        words.append(f"{precision.cpu_products} products")
    return ", ".join(words)


def suggest_faster(settings: Settings, kernels: Kernels, precision: Precision) -> str | None:
    """Returns a line about this CPU's faster modes, for someone who has chosen none."""
    if settings.dtype != "auto" or precision.schemes:
        return None
    flags = kernels.faster_flags()
    if flags is None and settings.tensor_parallel_size == 1:  # as doctor times all the threads
        return "Answers are exact; foveal doctor times the modes that may be faster here"
    if not flags:
        return None
    return f"Answers are exact; for nearly the same ones sooner, use {' or '.join(flags)}"


def available_memory(settings: Settings, device: torch.device) -> int:
    """Returns the bytes that one rank may use."""
    fraction = settings.gpu_memory_utilization
    if device.type == "cpu":
        if fraction is not None:
            raise ConfigError(
                "--gpu-memory-utilization does nothing on --device cpu; leave it out, and size "
                "the cache with --kv-cache-tokens, such as 16384."
            )
        return cgroups.free_memory() // settings.tensor_parallel_size
    free, total = torch.cuda.mem_get_info(device)
    return int(min((fraction or 0.9) * total, 0.95 * free))


def used_memory(device: torch.device) -> int:
    """Returns the bytes that this process holds on the device."""
    if device.type == "cpu":
        import psutil

        return int(psutil.Process().memory_info().rss)
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved(device)


def measure_peak(device: torch.device, work: Callable[[], object]) -> int:
    """Runs `work` on a GPU, and returns the most bytes that it held."""
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    work()
    peak = torch.cuda.max_memory_allocated(device) - before
    torch.cuda.empty_cache()
    return peak


def tune_process() -> None:
    """Sets the threads and the allocator of a process that only runs the engine."""
    # Threads beyond the quota would spend it spinning at each other's barriers.
    quota = cgroups.cpu_quota()
    if quota and "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(min(quota, torch.get_num_threads()))
    memory.keep_freed_memory()
