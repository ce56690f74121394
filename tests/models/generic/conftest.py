from functools import cache

import pytest

from tests.models.generic.catalogue import CHANGES
from tests.models.generic.shrink import build


@pytest.fixture(scope="session")
def shrunk(tmp_path_factory):
    def folder(name):
        return build(tmp_path_factory.mktemp(name), **{"model_type": name} | CHANGES.get(name, {}))

    return cache(folder)


@pytest.fixture(autouse=True)
def _without_the_kernels_check(monkeypatch):
    """It has its own tests, and would take a quarter of the time of these."""
    monkeypatch.setattr("foveal.kernels.checks._compare", lambda *_: None)
