import torch
from triton.runtime.cache import get_cache_manager

from foveal.kernels import selection
from foveal.kernels.precision import Precision


def test_a_failed_check_empties_our_part_of_the_cache(tmp_path, monkeypatch):
    def check(*_):
        cache = get_cache_manager("00" * 32)
        seen.append(cache.has_file("torn"))
        if len(seen) == 1:
            cache.put(b"", "torn")
            raise ValueError

    seen = []
    (tmp_path / "another program's").touch()
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    precision = Precision(torch.float32)
    kernels, _, warning = selection.select("triton", torch.device("cpu"), precision, check)
    assert (kernels.name, warning, seen) == ("triton", None, [False, False])
    assert (tmp_path / "another program's").exists()
