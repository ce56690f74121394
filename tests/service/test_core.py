"""The order in which a service loads its processor, its weights and its engine."""

import asyncio
from types import SimpleNamespace

import pytest

from foveal import ConfigError, Settings
from foveal.config.checkpoint import Checkpoint
from foveal.service import core
from tests.helpers import wait_until


@pytest.mark.parametrize(
    ("has_weights", "expected"),
    [(True, ["engine", "processor", "cancelled"]), (False, ["processor"])],
)
def test_a_refused_model_is_neither_downloaded_nor_left_loading(
    tiny_model, monkeypatch, has_weights, expected
):
    events = []

    async def load_engine(_):
        events.append("engine")
        try:
            await asyncio.Event().wait()
        finally:
            events.append("cancelled")

    def refuse(*_):
        wait_until(lambda: events or not has_weights)
        events.append("processor")
        raise ConfigError("No.")

    monkeypatch.setattr(core, "load_processor", refuse)
    monkeypatch.setattr(Checkpoint, "has_weights", lambda _: has_weights)
    monkeypatch.setattr(Checkpoint, "fetch_weights", lambda _: events.append("download"))

    async def load():
        with pytest.raises(ConfigError, match="No"):
            await core._load(Settings(model=tiny_model), SimpleNamespace(load=load_engine), None)
        assert events == expected

    asyncio.run(load())
