"""Soak a server on loopback with new images, bad requests, deserters and engine kills.

    python -m benchmarks.soak [--requests 10000]

It runs the tests' tiny random model in ten rounds. The first is a warm-up that fills the caches,
and the engine is killed in the middle of each of the next five. The exit status is 1 if a request
hangs or is cut silently, a block leaks, or memory moves by more than 5%.
"""

import argparse
import asyncio
import json
import random
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

import httpx
import psutil
import transformers

from tests import tiny
from tests.helpers import ask, encoded, image, picture, wait_until
from tests.servers import Server

NUM_ROUNDS = 10
KILL_ROUNDS = range(1, 6)
NUM_CLIENTS = 48
PATIENCE = 120  # seconds, after which a request has hung
SMALL_CACHES = (
    "--kv-cache-tokens",
    "8192",
    "--encoder-cache-bytes",
    "1MiB",
    "--image-cache-bytes",
    "4MiB",
)
GOOD_ENDINGS = {"answered", "refused", "abandoned", "told of a kill"}


def make_request(server: Server, number: int) -> tuple[str, dict[str, Any]]:
    rng = random.Random(number)
    size = (rng.randint(20, 300), rng.randint(20, 300))
    file = encoded(picture(number, size), rng.choice(["PNG", "JPEG", "WEBP"]))
    kind = {3: "bad", 7: "abandoned"}.get(number % 10, "good")
    parts = [image(file), "Describe this image."]
    if kind == "bad":
        faults = [image(file[: len(file) // 2]), image(b"<html>"), {"type": "?"}, "? " * 5000]
        parts.append(rng.choice(faults))
    length = 2000 if kind == "abandoned" else rng.randint(1, 24)
    return kind, server.body(ask(*parts), max_tokens=length, stream=rng.random() < 0.5)


def read_ending(response: httpx.Response, max_tokens: int, is_stream: bool) -> str:
    if response.status_code == 400:
        return "refused"
    if response.status_code == 200 and is_stream:
        events = [line[6:] for line in response.text.split("\n") if line.startswith("data: ")]
        if events[-1] == "[DONE]":
            is_whole = json.loads(events[-2])["choices"][0]["finish_reason"] == "length"
            return "answered" if is_whole else "cut silently"
        body = json.loads(events[-1])
    else:
        body = response.json()
    if "error" in body:
        return "told of a kill" if body["error"]["code"] == "engine_lost" else str(body["error"])
    is_whole = body.get("usage", {}).get("completion_tokens") == max_tokens
    return "answered" if is_whole else "cut silently"


async def send(client: httpx.AsyncClient, kind: str, body: dict[str, Any]) -> str:
    """A request that finds the engine restarting is sent again, as the openai client would."""
    deadline = time.monotonic() + PATIENCE
    while time.monotonic() < deadline:
        try:
            async with asyncio.timeout(random.uniform(0, 0.5) if kind == "abandoned" else PATIENCE):
                response = await client.post("/v1/chat/completions", json=body)
        except TimeoutError:
            return "abandoned" if kind == "abandoned" else "hung"
        except httpx.HTTPError as error:
            return f"connection lost ({type(error).__name__})"
        if response.status_code != 503:
            ending = read_ending(response, body["max_tokens"], body["stream"])
            is_misjudged = ending == ("answered" if kind == "bad" else "refused")
            return f"{kind} but {ending}" if is_misjudged else ending
        await asyncio.sleep(0.5)
    return "hung"


async def run_round(server: Server, numbers: range, kill: bool) -> Counter[str]:
    endings: Counter[str] = Counter()
    pending = iter(numbers)

    async def work() -> None:
        options = {"timeout": None, "trust_env": False, "verify": False}
        async with httpx.AsyncClient(base_url=server.url, **options) as client:
            for number in pending:
                if kill and number == numbers[len(numbers) // 2]:
                    server.engine.kill()
                ending = await send(client, *make_request(server, number))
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
    totals, leaks, started = [], [], time.monotonic()
    with (
        tempfile.TemporaryDirectory() as folder,
        Server(tiny.idefics3(Path(folder)), *SMALL_CACHES) as server,
    ):
        print("requests  KV in use  server, MiB  engine, MiB  decoders, MiB")
        for i in range(NUM_ROUNDS):
            numbers = range(i * per_round, (i + 1) * per_round)
            endings += asyncio.run(run_round(server, numbers, kill=i in KILL_ROUNDS))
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
        num_tracebacks = server.log.count("Traceback")

    drift = max(abs(total / totals[0] - 1) for total in totals)
    for ending, count in endings.most_common():
        print(f"{count:8} {ending}")
    seconds = time.monotonic() - started
    print(f"{num_restarts} engine restarts, {num_tracebacks} tracebacks, {seconds:.0f} s")
    print(f"Memory stayed within {drift:.1%} of {totals[0]:.0f} MiB after warm-up.")
    is_sound = endings.keys() <= GOOD_ENDINGS and not any(leaks) and not num_tracebacks
    return 0 if is_sound and drift <= 0.05 and num_restarts == len(KILL_ROUNDS) else 1


if __name__ == "__main__":
    sys.exit(main())
