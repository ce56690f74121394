"""What this process may really use: in a container, less than the machine has."""

import math
import os
from pathlib import Path

import torch

from foveal.errors import ConfigError
from foveal.utils import memory

_CGROUP = Path("/sys/fs/cgroup")


def choose_device(name: str) -> torch.device:
    num_gpus = torch.cuda.device_count() if name != "cpu" and torch.cuda.is_available() else 0
    if name == "cpu" or (name == "auto" and not num_gpus):
        return torch.device("cpu")
    index = int(name.partition(":")[2] or 0)
    if index >= num_gpus:
        remedy = "--device cuda:0" if num_gpus else "--device cpu, or run foveal doctor"
        raise ConfigError(
            f"--device {name} was asked for, but torch sees {num_gpus} GPUs; use {remedy}."
        )
    return torch.device("cuda", index)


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


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []


def _groups(root: Path) -> list[Path]:
    """This process's control group and those above it, any of which may hold the limit."""
    own = [line[4:] for line in _words(Path("/proc/self/cgroup")) if line.startswith("0::/")]
    return [root / part for name in own for part in (Path(name), *Path(name).parents)] or [root]


def free_memory(root: Path = _CGROUP) -> int:
    import psutil

    free = psutil.virtual_memory().available
    places = [(group, "memory.max", "anon") for group in _groups(root)]
    for group, limit_file, used_key in [*places, (root / "memory", "memory.limit_in_bytes", "rss")]:
        limit, stat = _words(group / limit_file), _words(group / "memory.stat")
        if limit and limit[0].isdigit():
            # Not the group's whole usage, which counts cached files that give way when asked.
            used = dict(zip(stat[::2], stat[1::2], strict=False)).get(used_key, 0)
            free = min(free, int(limit[0]) - int(used))
    return int(free)


def cpu_quota(root: Path = _CGROUP) -> int | None:
    old = _words(root / "cpu/cpu.cfs_quota_us") + _words(root / "cpu/cpu.cfs_period_us")
    pairs = [*(_words(group / "cpu.max") for group in _groups(root)), old]
    quotas = [int(p[0]) / int(p[1]) for p in pairs if len(p) == 2 and p[0].isdigit()]
    return math.ceil(min(quotas)) if quotas else None


def tune_process() -> None:
    """For a process that does nothing but run the engine."""
    # More threads than the quota would spend it spinning at each other's barriers.
    if "OMP_NUM_THREADS" not in os.environ and (quota := cpu_quota()):
        torch.set_num_threads(min(quota, torch.get_num_threads()))
    memory.keep_freed_memory()
