import asyncio
from contextlib import closing
from types import SimpleNamespace

import pytest

from foveal.cli.batch import progress
from foveal.cli.batch.runner import Runner
from foveal.errors import ConfigError


async def pages_of(document):
    for page in range(4):
        yield SimpleNamespace(name=f"{document}{page}")


async def run(work):
    """Runs three inputs of four items each, two at a time, and returns the exit status."""
    with closing(progress.Progress(12)) as bar:
        runner = Runner(bar, concurrency=2)
        await runner.run_inputs("abc", lambda name: runner.run_items(pages_of(name), work))
    return runner.summarise("answered")


def test_all_inputs_share_one_limit_and_a_bad_item_fails_alone(capsys):
    running = set()
    sizes = []

    async def work(item):
        running.add(item.name)
        await asyncio.sleep(0)
        sizes.append(len(running))
        running.remove(item.name)
        return "Too wide." if item.name == "b1" else None

    assert asyncio.run(run(work)) == 1
    assert max(sizes) == 2
    assert capsys.readouterr().err == "error: b1: Too wide.\n11 answered, 1 failed.\n"


def test_an_error_that_is_raised_stops_the_run_as_itself():
    async def work(item):
        raise ConfigError("A wrong key.")

    with pytest.raises(ConfigError, match="A wrong key"):
        asyncio.run(run(work))


def test_a_log_gets_whole_lines_of_progress(capsys, monkeypatch):
    monkeypatch.setattr(progress, "_LOG_SECONDS", 0.01)
    asyncio.run(run(lambda item: asyncio.sleep(0.02)))
    *lines, _ = capsys.readouterr().err.removesuffix("\n").split("\n")
    assert lines
    assert all("/12 |" in line and line.endswith("to go") and "\r" not in line for line in lines)
