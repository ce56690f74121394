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
    groups = []
    for line in _words(Path("/proc/self/cgroup")):
        if line.startswith("0::/"):
            path = Path(line.removeprefix("0::/"))
            groups += [root / name for name in (path, *path.parents)]
    return groups or [root]


def free_memory(root: Path = _CGROUP) -> int:
    """Returns the bytes that are free on the machine and within every group's limit."""
    import psutil

    rooms = [psutil.virtual_memory().available]
    rooms += [_room(group, "memory.max", "anon") for group in _groups(root)]
    rooms.append(_room(root / "memory", "memory.limit_in_bytes", "rss"))  # cgroup v1
    return int(min(rooms))


def _room(group: Path, limit_file: str, usage_key: str) -> float:
    limit = _words(group / limit_file)
    if not (limit and limit[0].isdigit()):
        return math.inf
    # The group's total usage is not used, since it counts cached files that can be evicted.
    stat = _words(group / "memory.stat")
    usage = dict(zip(stat[::2], stat[1::2], strict=False)).get(usage_key, 0)
    return int(limit[0]) - int(usage)


def cpu_quota(root: Path = _CGROUP) -> int | None:
    """Returns the cores' worth of time that the groups allow, or None if they set no limit."""
    # Each limit is a quota and its period. cgroup v1 has them in two files.
    limits = [_words(group / "cpu.max") for group in _groups(root)]
    limits.append(_words(root / "cpu/cpu.cfs_quota_us") + _words(root / "cpu/cpu.cfs_period_us"))
    quotas = []
    for limit in limits:
        if len(limit) == 2 and limit[0].isdigit():
            quotas.append(int(limit[0]) / int(limit[1]))
    return math.ceil(min(quotas)) if quotas else None
