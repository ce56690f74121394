"""Which sequences run when there are more adapters than slots."""

import random
from itertools import count
from pathlib import Path

import pytest

from foveal import Sampling
from foveal.config.scheduler import SchedulerConfig
from foveal.engine.messages import EngineCoreRequest, Token
from foveal.engine.scheduling.outputs import RunnerOutput
from foveal.engine.scheduling.scheduler import Scheduler
from foveal.protocol.lora import FileStamp, Lora
from foveal.protocol.prompt import Prompt
from foveal.utils.lru import LruCache
from tests.engine.scheduling.test_scheduler import caches

LORAS = {name: Lora(name, Path(name), FileStamp(0, 0), {}, False) for name in "abcde"}


class Engine:
    """A scheduler whose model always gives the same token."""

    def __init__(self, max_loras, num_blocks=100):
        config = SchedulerConfig(8, 64, 0, max_loras=max_loras)
        self.scheduler = Scheduler(config, caches(64, {"full": num_blocks}), LruCache(0))
        self.finished = set()
        self._ids = count()

    def add(self, name, max_tokens=5):
        prompt = Prompt((1, 2, 3), lora=LORAS.get(name))
        request = EngineCoreRequest(next(self._ids), prompt, Sampling(max_tokens=max_tokens))
        self.scheduler.add_request(request)
        return request.id

    def step(self):
        """Returns the names of the step's adapters, with a dash for each row of the base."""
        step = self.scheduler.schedule()
        self.scheduler.advance(step, set())
        tokens = {request.request_id: (Token(7),) for request in step.requests if request.samples}
        outputs = self.scheduler.update_from_output(step, RunnerOutput(tokens, seconds=1))
        self.finished |= {output.request_id for output in outputs if output.is_last}
        running = [request.sequence for request in step.requests]
        placed = {sequence.placed_lora for sequence in running if sequence.prompt.lora}
        assert len({one.slot for one in placed}) == len({one.lora for one in placed}) == len(placed)
        assert all(0 < one.slot <= self.scheduler.config.max_loras for one in placed)
        return "".join(sorted(s.placed_lora.lora.name if s.placed_lora else "-" for s in running))


def test_the_base_runs_beside_any_adapter_and_a_turn_takes_all_who_wait():
    engine = Engine(max_loras=1)
    for name in "ab-ab-ab":
        engine.add(name, max_tokens=2)
    assert [engine.step() for _ in range(5)] == ["--aaa", "--aaa", "bbb", "bbb", ""]


def test_an_idle_slot_keeps_its_adapter_unless_it_is_the_least_recently_used():
    engine = Engine(max_loras=2)
    slots = []
    for name in "abacab":
        sequence = engine.scheduler.admission.sequences[engine.add(name, max_tokens=1)]
        engine.step()
        slots.append(sequence.placed_lora.slot)
    assert slots == [1, 2, 1, 2, 1, 2]


@pytest.mark.parametrize("busy", ["a", "ab"])
def test_steady_streams_do_not_starve_another_adapter(busy):
    engine = Engine(max_loras=len(busy))
    for number in range(20):
        engine.add(busy[number % len(busy)])
        if number == 5:
            rare = engine.add("e", max_tokens=1)
        engine.step()
    assert rare in engine.finished


@pytest.mark.parametrize("seed", range(10))
def test_every_request_ends_through_aborts_and_preemptions(seed):
    rng = random.Random(seed)
    engine = Engine(max_loras=rng.randint(1, 3), num_blocks=6)
    open_ids = set()
    for _ in range(80):
        open_ids.add(engine.add(rng.choice("abcde-"), max_tokens=rng.randint(1, 40)))
        if rng.random() < 0.1:
            engine.scheduler.abort_request(open_ids.pop())
        engine.step()
    while engine.scheduler.has_work:
        assert engine.step()
    assert open_ids <= engine.finished
