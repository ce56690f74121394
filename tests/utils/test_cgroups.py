import pytest

from foveal.utils import cgroups

MIB = 2**20


@pytest.mark.parametrize(
    "files",
    [
        {
            "memory.max": 500 * MIB,
            "memory.stat": f"anon {100 * MIB}\nfile {300 * MIB}",
            "cpu.max": "150000 100000",
        },
        {
            "memory/memory.limit_in_bytes": 500 * MIB,
            "memory/memory.stat": f"cache {300 * MIB}\nrss {100 * MIB}",
            "cpu/cpu.cfs_quota_us": 150000,
            "cpu/cpu.cfs_period_us": 100000,
        },
    ],
    ids=["cgroup v2", "cgroup v1"],
)
def test_a_containers_limits_are_read(tmp_path, files):
    assert cgroups.cpu_quota(tmp_path) is None
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    assert cgroups.free_memory(tmp_path) == 400 * MIB
    assert cgroups.cpu_quota(tmp_path) == 2
