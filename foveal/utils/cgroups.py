"""Reads the memory and CPU time that this process may use, which a container may limit."""

import math
from pathlib import Path

_CGROUP = Path("/sys/fs/cgroup")


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []


def _groups(root: Path) -> list[Path]:
    """Returns this process's control group and its ancestors, any of which may set the limit."""
    own = [line[4:] for line in _words(Path("/proc/self/cgroup")) if line.startswith("0::/")]
    return [root / part for name in own for part in (Path(name), *Path(name).parents)] or [root]


def free_memory(root: Path = _CGROUP) -> int:
    import psutil

    free = psutil.virtual_memory().available
    places = [(group, "memory.max", "anon") for group in _groups(root)]
    for group, limit_file, used_key in [*places, (root / "memory", "memory.limit_in_bytes", "rss")]:
        limit, stat = _words(group / limit_file), _words(group / "memory.stat")
        if limit and limit[0].isdigit():
            # The group's total usage is not used, since it counts cached files that can be evicted.
            used = dict(zip(stat[::2], stat[1::2], strict=False)).get(used_key, 0)
            free = min(free, int(limit[0]) - int(used))
    return int(free)


def cpu_quota(root: Path = _CGROUP) -> int | None:
    old = _words(root / "cpu/cpu.cfs_quota_us") + _words(root / "cpu/cpu.cfs_period_us")
    pairs = [*(_words(group / "cpu.max") for group in _groups(root)), old]
    quotas = [int(p[0]) / int(p[1]) for p in pairs if len(p) == 2 and p[0].isdigit()]
    return math.ceil(min(quotas)) if quotas else None
