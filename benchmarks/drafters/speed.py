"""Time an MTP head against plain decoding, with random weights at a real model's full depth.

    python -m benchmarks.drafters.speed [--model Qwen3.5-4B] [--device cuda] [--quantization int4]

Every answer is one script of random tokens, put in place of the sampler's, so no n-gram repeats and
a random head is never right. For the gain the head does all its work, and its tokens are swapped
for ones that are each right with a chance of `--acceptance`. For the cost of a useless drafter they
are left as they are. The engines take turns.
"""

import argparse
import json
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor

from benchmarks import qwen
from foveal import Sampling, Settings
from foveal.config.pretrained import silence_libraries
from foveal.engine.core import EngineCore
from foveal.engine.messages import EngineCoreRequest
from foveal.engine.sampling.logits_processor import Row
from foveal.engine.scheduling.outputs import Proposals, ScheduledRequest
from foveal.engine.scheduling.speculation import AcceptanceRate
from foveal.engine.startup import start_engine
from foveal.kernels.transfer import upload
from foveal.models.interfaces import LayerCache

MTP = {"method": "mtp", "num_speculative_tokens": 3}
_PROMPT_TOKENS = 64
_SCRIPT = np.random.default_rng(0).integers(3, 200_000, 8192)
_request_ids = count()


def follow_script(engine: EngineCore) -> None:
    sampler = engine.runner.sampler
    sample = sampler.sample

    def replace_tokens(logits: Tensor, rows: list[Row], num_logprobs: int | None) -> Tensor:
        results = sample(logits, rows, num_logprobs)
        results[:, 0] = upload(_SCRIPT[[row.num_outputs for row in rows]], logits.device)
        return results

    patch.object(sampler, "sample", replace_tokens).start()


class Answer:
    """One endless answer, whose tokens are timed a few at a time."""

    def __init__(self, engine: EngineCore) -> None:
        self.num_tokens = 0
        self.num_steps = 0
        self._engine = engine
        self._id = next(_request_ids)
        prompt = qwen.make_prompt(np.random.default_rng(0), _PROMPT_TOKENS)
        engine.add_request(EngineCoreRequest(self._id, prompt, Sampling(temperature=0)))
        self.time_tokens(2)

    def time_tokens(self, count: int) -> float:
        """Takes steps until `count` more tokens have come, and returns the seconds for each."""
        before = self.num_tokens
        wait = torch.cuda.synchronize if self._engine.runner.device.type == "cuda" else lambda: None
        wait()
        started = time.perf_counter()
        while self.num_tokens < before + count:
            self.num_steps += 1
            for output in self._engine.step().outputs:
                if output.error:
                    raise output.error
                self.num_tokens += len(output.tokens)
        wait()  # for a step that was launched ahead
        return (time.perf_counter() - started) / (self.num_tokens - before)

    def close(self) -> None:
        self._engine.abort_request(self._id)
        while self._engine.has_work:
            self._engine.step()


@contextmanager
def _swapping_drafts(engine: EngineCore, acceptance: float) -> Iterator[None]:
    """Runs the drafter, and verifies the script's tokens in place of its own."""
    proposer = engine.runner.proposer
    assert proposer
    propose = proposer.propose
    rng = random.Random(0)

    def swap(requests: list[ScheduledRequest], caches: Sequence[LayerCache]) -> Proposals:
        proposals = propose(requests, caches)
        for request in requests:
            if request.request_id in proposals:
                tokens = _SCRIPT[request.sequence.num_outputs :][: request.num_proposals].tolist()
                draft = [token if rng.random() < acceptance else token ^ 1 for token in tokens]
                proposals[request.request_id] = tuple(draft)
        return proposals

    with patch.object(proposer, "propose", swap):
        yield


def _take_turns(first: Callable[[], float], second: Callable[[], float], count: int) -> list[float]:
    """Returns the first's time over the second's, turn by turn. Each goes first half the time."""
    ratios = []
    for turn in range(count):
        seconds = {work: work() for work in ([first, second] if turn % 2 else [second, first])}
        ratios.append(seconds[first] / seconds[second])
    return ratios


def measure_gain(
    plain: EngineCore, drafting: EngineCore, acceptance: float, num_turns: int, length: int = 16
) -> dict[str, Any]:
    """Returns how many times faster the drafter makes an answer."""
    theirs = Answer(plain)
    step_seconds = theirs.time_tokens(length)
    with _swapping_drafts(drafting, acceptance):
        ours = Answer(drafting)
        turns = _take_turns(
            lambda: theirs.time_tokens(length), lambda: ours.time_tokens(length), num_turns
        )
    theirs.close()
    ours.close()
    return {
        "plain_step_ms": round(1e3 * step_seconds, 2),
        "times_faster": round(statistics.median(turns), 3),
        "tokens_per_step": round(ours.num_tokens / ours.num_steps, 2),
    }


def measure_step(plain: EngineCore, drafting: EngineCore, num_turns: int) -> dict[str, float]:
    """Returns the time of the drafter's three tokens, and of verifying them, in plain steps."""
    proposer = drafting.runner.proposer
    assert proposer
    propose = proposer.propose
    drafter_seconds = []

    def timed(*args: Any) -> Proposals:
        started = time.perf_counter()
        proposals = propose(*args)
        drafter_seconds.append(time.perf_counter() - started)
        return proposals

    drafts = []
    verifications = []
    with (
        patch.object(AcceptanceRate, "estimate_chances", lambda _, length: (1.0,) * length),
        patch.object(proposer, "propose", timed),
    ):
        theirs, ours = Answer(plain), Answer(drafting)
        for _ in range(num_turns):
            plain_seconds = theirs.time_tokens(8)
            whole_seconds = ours.time_tokens(1)
            drafts.append(drafter_seconds[-1] / plain_seconds)
            verifications.append((whole_seconds - drafter_seconds[-1]) / plain_seconds)
        theirs.close()
        ours.close()
    return {
        "drafting_three": round(statistics.median(drafts), 3),
        "verifying_three": round(statistics.median(verifications), 3),
    }


def measure_waste(plain: EngineCore, drafting: EngineCore, num_turns: int) -> dict[str, float]:
    """Returns how much a useless drafter slows an answer, with the standard error of that.

    The figure is the mean of short turns, so that the rare steps with a draft count.
    """
    length = 8 if plain.async_scheduling else 1  # running ahead shows only over several steps
    theirs, ours = Answer(plain), Answer(drafting)
    ratios = _take_turns(
        lambda: ours.time_tokens(length), lambda: theirs.time_tokens(length), num_turns
    )
    theirs.close()
    ours.close()
    return {
        "useless_drafter_cost": round(statistics.mean(ratios) - 1, 4),
        "standard_error": round(statistics.stdev(ratios) / len(ratios) ** 0.5, 4),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", choices=["Qwen3.5-4B", "Qwen3.5-9B"], default="Qwen3.5-4B")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--quantization")
    parser.add_argument("--acceptance", type=float, default=0.7)
    parser.add_argument("--turns", type=int, default=15)
    args = parser.parse_args()
    settings = Settings(
        load_format="dummy",
        device=args.device,
        quantization=args.quantization,
        kv_cache_tokens=len(_SCRIPT),
        max_num_seqs=4,
        limit_mm_per_prompt=0,
    )
    silence_libraries()
    with tempfile.TemporaryDirectory() as folder:
        checkpoint = qwen.write_checkpoint(Path(folder), args.model)
        plain, _ = start_engine(replace(settings, num_speculative_tokens=0), checkpoint)
        drafting, ready = start_engine(replace(settings, speculative_config=MTP), checkpoint)
    follow_script(plain)
    follow_script(drafting)
    print(ready.summary, flush=True)
    print(json.dumps(measure_gain(plain, drafting, args.acceptance, args.turns)), flush=True)
    print(json.dumps(measure_step(plain, drafting, args.turns)), flush=True)
    print(json.dumps(measure_waste(plain, drafting, 32 * args.turns)))


if __name__ == "__main__":
    main()
