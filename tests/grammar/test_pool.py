"""Slow work on one caller's schema holds up nobody else's."""

import asyncio
import os
import re
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial

import psutil
import pytest

from foveal import OverloadedError
from foveal.grammar import pool
from foveal.grammar.pool import GrammarPool, Tier, UnfinishedError
from tests.helpers import wait_until
from tests.servers import are_gone

ENDLESS = partial(re.match, "(a*)*b", "a" * 100)
QUICK = partial(abs, -1)
SHORT_TRY = Tier(cpu_seconds=0.02, num_processes=1)
LONG_TRY = Tier(cpu_seconds=3600, num_processes=1, is_interruptible=True)


def run_with(tiers, scenario):
    with closing(GrammarPool(tiers)) as grammars:
        asyncio.run(scenario(grammars))


def descendants():
    return set(psutil.Process().children(recursive=True))


def test_quick_work_passes_sixty_endless_ones():
    async def scenario(grammars):
        slow = [asyncio.create_task(grammars.run(ENDLESS)) for _ in range(60)]
        await asyncio.sleep(0)
        assert (await grammars.run(QUICK)).result == 1
        assert not any(task.done() for task in slow)

    run_with([SHORT_TRY, LONG_TRY], scenario)


def test_new_work_does_not_wait_for_a_backlog_to_be_tried():
    async def scenario(grammars):
        slow = [asyncio.create_task(grammars.run(ENDLESS)) for _ in range(10)]
        await asyncio.sleep(0)
        await grammars.run(QUICK)
        assert sum(task.done() for task in slow) < 5
        errors = await asyncio.gather(*slow, return_exceptions=True)
        assert {type(error) for error in errors} == {UnfinishedError}

    run_with([SHORT_TRY], scenario)


def test_work_stops_when_its_caller_leaves():
    others = descendants()

    def find_long_try():
        with suppress(psutil.NoSuchProcess):
            return [fork for fork in descendants() - others if fork.nice() > os.nice(0)]

    async def scenario(grammars):
        slow = [asyncio.create_task(grammars.run(ENDLESS)) for _ in range(3)]
        (fork,) = await asyncio.to_thread(wait_until, find_long_try)
        for task in slow:
            task.cancel()
        longer = await grammars.run(partial(sum, range(2 * 10**7)))
        assert (longer.result, longer.num_tries) == (2 * 10**14 - 10**7, 2)
        assert are_gone([fork])

    run_with([SHORT_TRY, replace(LONG_TRY, niceness=1)], scenario)


def test_a_crash_is_not_tried_again_and_costs_only_its_own_work():
    async def scenario(grammars):
        with pytest.raises(UnfinishedError):
            await grammars.run(partial(os._exit, 3))
        assert len(descendants() - others) == 1
        assert (await grammars.run(QUICK)).result == 1

    others = descendants()
    run_with([SHORT_TRY, LONG_TRY], scenario)


def test_work_that_cannot_get_a_turn_is_told_to_come_back(monkeypatch):
    async def scenario(grammars):
        slow = [asyncio.create_task(grammars.run(ENDLESS)) for _ in range(2)]
        (refused,), _ = await asyncio.wait(slow, return_when=asyncio.FIRST_COMPLETED)
        assert isinstance(refused.exception(), OverloadedError)

    monkeypatch.setattr(pool, "_MAX_WAIT_SECONDS", 1)
    run_with([LONG_TRY], scenario)
