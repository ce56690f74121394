import importlib.util
import sys

import pytest

SOURCE = """
from foveal.kernels.cpu.simd import kernel

@kernel()
def triple(x):
    return 3 * x
"""
DAMAGE = {
    "emptied": lambda data: b"",
    "cut": lambda data: data[: len(data) // 2],
    "zeroed": lambda data: bytes(len(data)),
    "changed inside": lambda data: data.replace(b"ELF", b"ELG").replace(b".nbc", b"/nbc"),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("files", ["*.nbi", "*.nbc"])
def test_a_damaged_cache_is_rebuilt(tmp_path, monkeypatch, files, damage):
    def is_cached():
        spec = importlib.util.spec_from_file_location("tripling", tmp_path / "tripling.py")
        module = importlib.util.module_from_spec(spec)
        monkeypatch.setitem(sys.modules, "tripling", module)
        spec.loader.exec_module(module)
        assert module.triple(5) == 15
        return bool(module.triple.stats.cache_hits)

    monkeypatch.setattr("numba.config.CACHE_DIR", str(tmp_path))
    (tmp_path / "tripling.py").write_text(SOURCE)
    assert [is_cached(), is_cached()] == [False, True]
    (path,) = tmp_path.rglob(files)
    path.write_bytes(DAMAGE[damage](path.read_bytes()))
    assert [is_cached(), is_cached()] == [False, True]
