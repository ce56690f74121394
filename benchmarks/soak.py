"""Soak a server on loopback with good, bad, abandoned and greedy requests, kills and freezes.

    python -m benchmarks.soak [--requests 10000]

It runs the tests' tiny random model in ten rounds, of which the first is a warm-up. The exit status
is 1 if a request hangs, is cut silently or gets another answer than it does alone, if a block
leaks, or if memory grows by more than 5%.
"""

import argparse
import asyncio
import json
import random
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path

import httpx
import psutil
import transformers

from benchmarks import greedy
from tests import tiny
from tests.helpers import ask, encoded, image, picture, wait_until
from tests.servers import Server

NUM_ROUNDS = 10
FAULTS = {1: "kill", 2: "suspend", 3: "kill", 4: "suspend", 5: "kill", 6: "suspend", 7: "kill"}
NUM_CLIENTS = 48
NUM_QUESTIONS = 200
PROMPT = "Describe this image."
MAX_TOKENS = 24
PATIENCE = 120  # seconds, after which a request has hung
SMALL_CACHES = "--kv-cache-tokens 8192 --encoder-cache-bytes 1MiB --image-cache-bytes 4MiB"
GOOD_ENDINGS = {"answered", "refused", "abandoned", "told of a lost engine"}


@dataclass(frozen=True)
class Question:
    """A picture, and the tokens that the idle server answers with."""

    file: bytes
    tokens: list[str]

    @classmethod
    def ask_alone(cls, server: Server, seed: int) -> "Question":
        rng = random.Random(seed)
        size = (rng.randint(20, 300), rng.randint(20, 300))
        file = encoded(picture(seed, size), rng.choice(["PNG", "JPEG", "WEBP"]))
        fields = {"max_tokens": MAX_TOKENS, "logprobs": True, "top_logprobs": 2}
        entries = server.chat(ask(image(file), PROMPT), **fields).choices[0].logprobs.content
        # After a near tie, rounding in another batch could rightly choose another token.
        sure = takewhile(lambda e: e.logprob - e.top_logprobs[1].logprob > 1e-4, entries)
        return cls(file, [entry.token for entry in sure])


@dataclass(frozen=True)
class Errand:
    kind: str
    request: greedy.Request
    tokens: Sequence[str] = ()  # that the answer must begin with


def make_errand(questions: list[Question], number: int) -> Errand:
    rng = random.Random(number)
    question = rng.choice(questions)
    kind = {3: "bad", 7: "abandoned"}.get(number % 10, "good")
    parts = [image(question.file), PROMPT]
    if kind == "bad":
        cut = question.file[: len(question.file) // 2]
        parts.append(rng.choice([image(cut), image(b"<html>"), {"type": "?"}, "? " * 5000]))
    length = 2000 if kind == "abandoned" else rng.randint(1, MAX_TOKENS)
    fields = {"max_tokens": length, "stream": rng.random() < 0.5, "logprobs": True}
    request = greedy.Request.of(*parts, status=400 if kind == "bad" else 200, **fields)
    return Errand(kind, request, question.tokens[:length])


def read_ending(response: httpx.Response, errand: Errand) -> str:
    if response.headers["content-type"].startswith("text/event-stream"):
        events = [line[6:] for line in response.text.split("\n") if line.startswith("data: ")]
        is_whole = events[-1] == "[DONE]"
        bodies = [json.loads(event) for event in events if event != "[DONE]"]
    else:
        is_whole = True
        bodies = [response.json()]
    error = bodies[-1].get("error")
    if error and error["code"] == "engine_lost":
        return "told of a lost engine"
    if response.status_code != errand.request.status or (error and response.is_success):
        return f"{errand.kind}, but got {response.status_code} {error}"
    if error:
        return "refused"
    choices = [choice for body in bodies for choice in body["choices"]]
    tokens = [e["token"] for c in choices if c["logprobs"] for e in c["logprobs"]["content"]]
    count = bodies[-1]["usage"]["completion_tokens"] if "usage" in bodies[-1] else len(tokens)
    if not (is_whole and choices[-1]["finish_reason"] and count == errand.request.num_tokens):
        return "cut silently"
    return "answered" if tokens[: len(errand.tokens)] == list(errand.tokens) else "misread"


async def send(client: httpx.AsyncClient, errand: Errand) -> str:
    """A request that finds the engine restarting is sent again, as the openai client would."""
    deadline = time.monotonic() + PATIENCE
    gives_up = errand.kind == "abandoned"
    while time.monotonic() < deadline:
        try:
            async with asyncio.timeout(random.uniform(0, 0.5) if gives_up else PATIENCE):
                response = await client.post(greedy.PATH, content=errand.request.fresh())
        except TimeoutError:
            return "abandoned" if gives_up else "hung"
        except httpx.HTTPError as error:
            return f"connection lost ({type(error).__name__})"
        if response.status_code != 503:
            return read_ending(response, errand)
        await asyncio.sleep(0.5)
    return "hung"


async def run_round(server: Server, errands: list[Errand], fault: str | None) -> Counter[str]:
    endings: Counter[str] = Counter()
    pending = enumerate(errands)

    async def work() -> None:
        options = {"timeout": None, "trust_env": False, "verify": False}
        async with httpx.AsyncClient(base_url=server.url, **options) as client:
            for i, errand in pending:
                if fault and i == len(errands) // 2:
                    getattr(server.engine, fault)()
                ending = await send(client, errand)
                endings[ending] += 1

    await asyncio.gather(*(work() for _ in range(NUM_CLIENTS)))
    return endings


def mebibytes(*processes: psutil.Process) -> float:
    return sum(process.memory_info().rss for process in processes) / 2**20


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--requests", type=int, default=10_000)
    per_round = parser.parse_args().requests // NUM_ROUNDS
    transformers.logging.disable_progress_bar()

    endings: Counter[str] = Counter()
    totals = []
    leaks = []
    started = time.monotonic()
    large = {name: make() for name, make in greedy.GREEDY.items()}
    with (
        tempfile.TemporaryDirectory() as folder,
        Server(tiny.idefics3(Path(folder)), *SMALL_CACHES.split(), "--engine-timeout", 5) as server,
        greedy.peak_memory(server) as memory,
    ):
        questions = [Question.ask_alone(server, seed) for seed in range(NUM_QUESTIONS)]
        print("requests  KV in use  server, MiB  engine, MiB  decoders, MiB")
        for i in range(NUM_ROUNDS):
            numbers = range(i * per_round, (i + 1) * per_round)
            errands = [make_errand(questions, number) for number in numbers[len(large) :]]
            errands += [Errand("greedy", request) for request in large.values()]
            random.Random(i).shuffle(errands)
            endings += asyncio.run(run_round(server, errands, FAULTS.get(i)))
            wait_until(server.is_healthy)
            wait_until(
                lambda: (
                    not server.metric("num_requests_running")
                    + server.metric("num_requests_waiting")
                )
            )
            leaks.append(server.metric("kv_cache_usage_perc"))
            groups = [
                [psutil.Process(server.process.pid)],
                [server.engine],
                server.children("mm.decode"),
            ]
            sizes = [mebibytes(*group) for group in groups]
            totals.append(sum(sizes))
            print(
                f"{numbers.stop:8}{leaks[-1]:11.1%}" + "".join(f"{s:13.1f}" for s in sizes),
                flush=True,
            )
        num_restarts = int(server.metric("engine_restarts_total"))
        greedy.report(server, large, seconds=8)
        num_tracebacks = server.log.count("Traceback")

    growth = max(totals) / totals[0] - 1
    for ending, count in endings.most_common():
        print(f"{count:8} {ending}")
    seconds = time.monotonic() - started
    print(f"{num_restarts} engine restarts, {num_tracebacks} tracebacks, {seconds:.0f} s")
    print(f"Memory between rounds stayed within {growth:.1%} above {totals[0]:.0f} MiB.")
    print(f"Its peak was {max(memory):.0f} MiB.")
    is_sound = endings.keys() <= GOOD_ENDINGS and not any(leaks) and not num_tracebacks
    return 0 if is_sound and growth <= 0.05 and num_restarts == len(FAULTS) else 1


if __name__ == "__main__":
    sys.exit(main())
