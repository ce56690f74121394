"""Requests of very different sizes, on a clock by which a step takes a unit and one per token."""

from collections import Counter

import pytest

from foveal import Sampling
from foveal.config.cache import CacheConfig, CacheKind, PoolSize
from foveal.config.scheduler import SchedulerConfig
from foveal.engine.messages import EngineCoreRequest, Token
from foveal.engine.scheduling.outputs import RunnerOutput
from foveal.engine.scheduling.scheduler import Scheduler
from foveal.protocol.prompt import Prompt
from foveal.utils.lru import LruCache


class Simulation:
    def __init__(self, num_blocks=4096):
        limits = SchedulerConfig(32, 512, 1)
        caches = CacheConfig(16_384, {CacheKind.FULL: PoolSize(num_blocks)})
        self.scheduler = Scheduler(limits, caches, LruCache(0))
        self.now, self.ended, self.num_steps = 0, {}, 0

    def add(self, name, prompt_length, max_tokens, n=1):
        prompt, sampling = Prompt((name,) * prompt_length), Sampling(max_tokens=max_tokens)
        for choice in range(n):
            request = EngineCoreRequest(1000 * name + choice, prompt, sampling, parent_id=name)
            self.scheduler.add_request(request)

    def step(self):
        step = self.scheduler.schedule()
        tokens = {r.request_id: (Token(5),) for r in step.requests if r.samples}
        self.scheduler.advance(step, skipped=())
        result = RunnerOutput(tokens, seconds=1 + step.num_tokens)
        self.now, self.num_steps = self.now + result.seconds, self.num_steps + 1
        for output in self.scheduler.update_from_output(step, result):
            if output.finish_reason:
                self.ended[output.request_id // 1000] = self.now

    def run(self):
        while self.scheduler.has_work:
            self.step()
        return self.ended


def time_alone(*request):
    simulation = Simulation()
    simulation.add(1, *request)
    return simulation.run()[1]


@pytest.mark.parametrize(
    ("large", "num_blocks"),
    [((20, 100, 128), 4096), ((200, 100, 128), 40), ((15_000, 1), 4096)],
    ids=["many choices", "choices that fill the cache", "a long prompt"],
)
@pytest.mark.parametrize("small", [(20, 200), (100, 200), (600, 1)])
def test_a_small_request_keeps_about_half_the_engine(large, num_blocks, small):
    if sum(small) > 8 * num_blocks:
        num_blocks *= 2
    simulation = Simulation(num_blocks)
    simulation.add(1, *large)
    for _ in range(3):
        simulation.step()
    started = simulation.now
    simulation.add(2, *small)
    ended = simulation.run()
    assert ended[2] - started < min(2.4 * time_alone(*small), ended[1] / 5)


def test_running_slots_are_divided_among_requests():
    simulation = Simulation()
    for name, n in enumerate([128, 128, 2], 1):
        simulation.add(name, 5, 1000, n)
        for _ in range(20):
            simulation.step()
    running = simulation.scheduler.admission.running
    assert Counter(s.request.parent_id for s in running) == {1: 15, 2: 15, 3: 2}


def test_small_requests_that_never_stop_cannot_starve_a_large_one():
    simulation = Simulation()
    simulation.add(1, 5000, 10)
    for name in range(2, 2000):
        simulation.add(name, 10, 5)
        simulation.step()
        if 1 in simulation.ended:
            break
    assert simulation.ended[1] < 3 * time_alone(5000, 10)


def test_requests_of_one_size_keep_their_order():
    simulation = Simulation()
    for name in (1, 2, 3):
        simulation.add(name, 2000, 1)
    ended = simulation.run()
    assert ended[1] < 1.2 * time_alone(2000, 1) < ended[2] < ended[3]


def test_requests_of_one_size_are_batched_in_full_steps():
    simulation = Simulation()
    for name in range(1, 9):
        simulation.add(name, 2000, 50)
    simulation.run()
    assert simulation.num_steps <= 8 * 2000 // 500 + 50


def test_a_prompt_that_does_not_fit_blocks_and_displaces_nobody():
    simulation = Simulation(num_blocks=1024)
    simulation.add(1, 9000, 300)
    simulation.add(2, 5, 100, n=30)
    simulation.step()
    simulation.add(3, 9000, 1)
    simulation.add(4, 20, 5)
    simulation.step()
    running = simulation.scheduler.admission.running
    assert Counter(s.request.parent_id for s in running) == {1: 1, 2: 30, 4: 1}


def test_and_is_not_overtaken_for_ever():
    simulation = Simulation(num_blocks=64)
    simulation.add(1, 100, 20)
    simulation.add(2, 1000, 1)
    for name in range(3, 300):
        simulation.add(name, 20, 5)
        simulation.step()
    assert 2 in simulation.ended
