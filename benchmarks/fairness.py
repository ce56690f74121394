"""Measure what each of the scheduler's rules of fairness gains, by turning it off.

    python -m benchmarks.fairness [MODEL]

The prompts are random tokens, and drafting is off.
"""

import argparse
import itertools
import random
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple
from unittest.mock import patch

from foveal import Sampling, Settings
from foveal.config.checkpoint import Checkpoint
from foveal.engine.messages import EngineCoreRequest
from foveal.engine.runner import platform
from foveal.engine.scheduling import admission, fairness
from foveal.engine.startup import start_engine
from foveal.protocol.prompt import Prompt


class Timing(NamedTuple):
    seconds: float
    longest_step: float  # which is how long a new request may wait


class Driver:
    """Gives an engine requests, and times it until some of them have ended."""

    def __init__(self, model: str) -> None:
        checkpoint = Checkpoint.find(model)
        checkpoint.fetch_weights()
        settings = Settings(model=model, kv_cache_tokens=8192, num_speculative_tokens=0)
        self.engine, _ = start_engine(settings, checkpoint)
        self._ids = itertools.count()

    def add(self, prompt_length: int, max_tokens: int) -> int:
        token_ids = random.choices(range(100, self.engine.runner.spec.vocab_size), k=prompt_length)
        sampling = Sampling(max_tokens=max_tokens)
        request = EngineCoreRequest(next(self._ids), Prompt(tuple(token_ids)), sampling)
        self.engine.add_request(request)
        return request.id

    def finish(self, *request_ids: int) -> Timing:
        """Runs until these requests have ended, and aborts the others."""
        unfinished = set(request_ids)
        steps = []
        while unfinished:
            started = time.perf_counter()
            outputs = self.engine.step().outputs
            steps.append(time.perf_counter() - started)
            unfinished -= {output.request_id for output in outputs if output.is_last}
        for request_id in list(self.engine.scheduler.admission.sequences):
            self.engine.abort_request(request_id)
        return Timing(sum(steps), max(steps))


def shorter_prompt(driver: Driver) -> Timing:
    driver.add(4000, 1)
    driver.engine.step()
    return driver.finish(driver.add(600, 1))


def prompts_beside_a_stream(driver: Driver) -> Timing:
    driver.add(20, 4000)
    return driver.finish(driver.add(1500, 1), driver.add(1500, 1))


def behind_one_that_does_not_fit(driver: Driver) -> Timing:
    driver.add(1000, 300)
    driver.engine.step()
    driver.engine.step()
    driver.add(7500, 1)
    return driver.finish(driver.add(20, 16))


_NEVER = property(lambda _: False, lambda *_: None)
# Each workload, and a patch that turns off the rule that is meant for it.
RULES: dict[Callable[[Driver], Timing], AbstractContextManager[object]] = {
    shorter_prompt: patch.object(fairness, "_find_short", lambda _: []),
    prompts_beside_a_stream: patch.object(fairness.FairShare, "_is_contended", _NEVER, create=True),
    behind_one_that_does_not_fit: patch.object(admission, "_may_overtake", lambda *_: False),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    model = parser.parse_args().model
    platform.tune_process()
    driver = Driver(model)
    driver.finish(driver.add(600, 4))
    for workload, without_rule in RULES.items():
        for name, context in {"with": nullcontext(), "without": without_rule}.items():
            with context:
                seconds, longest_step = workload(driver)
            print(f"{workload.__name__:30}{name:9}{seconds:6.2f} s, in steps of {longest_step:.2f}")


if __name__ == "__main__":
    main()
