"""Time a switch between models against a cold start, or soak a server that keeps switching.

    python -m benchmarks.switching [--rounds 3]
    python -m benchmarks.switching --soak 5000

It serves SmolVLM, SmolLM2 and EmbeddingGemma 2. The soak has room for two, kills their engines and
the process that they are forked from, and exits with status 1 if a check fails.
"""

import argparse
import json
import random
import statistics
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import httpx
import numpy as np
import psutil

from tests.servers import Server

EMBEDDER = "google/embeddinggemma-2"
MODELS = ("HuggingFaceTB/SmolVLM-256M-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct", EMBEDDER)
_PROMPTS = ("Name a colour.", "Count to five.", "What is a cat?", "Say goodbye.")
_NUM_CALLERS = 8
_REQUESTS_IN_A_PHASE = 250  # after which another model is the rare one
_RARE = 0.005  # the fraction of requests for that one
_KILL_SECONDS = 25
_MAX_GROWTH = 0.05
_ANNOUNCED = ("engine_lost", "not_ready", "load_failed")  # which a kill may cause


def ask(http: httpx.Client, model: str, prompt: str) -> httpx.Response:
    if model == EMBEDDER:
        return http.post("/v1/embeddings", json={"model": model, "input": prompt})
    messages = [{"role": "user", "content": prompt}]
    body = {"model": model, "messages": messages, "max_tokens": 4, "temperature": 0}
    return http.post("/v1/chat/completions", json=body)


def read_answer(reply: httpx.Response) -> Any:
    body = reply.raise_for_status().json()
    if "data" in body:
        return np.array(body["data"][0]["embedding"])
    return body["choices"][0]["message"]["content"]


def time_switches(num_rounds: int) -> None:
    """Prints the time to a first answer, from a new process and from a server of another model."""
    cold: dict[str, list[float]] = {model: [] for model in MODELS}
    switch: dict[str, list[float]] = {model: [] for model in MODELS}
    with Server(*MODELS, "--max-loaded-models", 1) as server:
        for _ in range(num_rounds):
            for model in reversed(MODELS):
                started = time.perf_counter()
                read_answer(ask(server.http, model, _PROMPTS[0]))
                switch[model].append(time.perf_counter() - started)
                started = time.perf_counter()
                with Server(model) as lone:
                    read_answer(ask(lone.http, model, _PROMPTS[0]))
                    cold[model].append(time.perf_counter() - started)
    for model in MODELS:
        cold_seconds = statistics.median(cold[model])
        switch_seconds = statistics.median(switch[model])
        row = {"model": model, "cold": round(cold_seconds, 1), "switch": round(switch_seconds, 1)}
        print(json.dumps(row | {"ratio": round(switch_seconds / cold_seconds, 2)}))


class Soak:
    """Sends requests whose answers are known from the idle server, and counts what comes back."""

    def __init__(self, server: Server) -> None:
        self.outcomes: Counter[str] = Counter()
        self._server = server
        self._expected = {
            (model, prompt): read_answer(ask(server.http, model, prompt))
            for model in MODELS
            for prompt in _PROMPTS
        }
        self._lock = threading.Lock()

    def run(self, numbers: range) -> None:
        is_done = threading.Event()
        killer = threading.Thread(target=self._kill_until, args=(is_done,))
        killer.start()
        try:
            with ThreadPoolExecutor(_NUM_CALLERS) as callers:
                list(callers.map(self._send, numbers))
        finally:
            is_done.set()
            killer.join()

    def measure(self) -> dict[str, int]:
        """Returns what the server holds, with the same two models loaded each time."""
        for model in MODELS:
            self._ask_until_answered(model, _PROMPTS[0])
        time.sleep(1)
        process = psutil.Process(self._server.process.pid)
        return {
            "server_mib": process.memory_info().rss >> 20,
            "descriptors": process.num_fds(),
            "processes": len(process.children(recursive=True)),
        }

    def _send(self, number: int) -> None:
        generator = random.Random(number)
        rare = MODELS[number // _REQUESTS_IN_A_PHASE % len(MODELS)]
        weights = [_RARE if model == rare else 0.5 for model in MODELS]
        (model,) = generator.choices(MODELS, weights)
        prompt = generator.choice(_PROMPTS)
        reply = self._ask_until_answered(model, prompt)
        answer = read_answer(reply)
        expected = self._expected[model, prompt]
        is_same = (
            np.allclose(answer, expected, atol=1e-4) if model == EMBEDDER else answer == expected
        )
        self._count("right" if is_same and reply.json()["model"] == model else "wrong")

    def _ask_until_answered(self, model: str, prompt: str) -> httpx.Response:
        """Asks again after an error that a kill explains. Any other raises, as does a hang."""
        deadline = time.monotonic() + 120
        while not (reply := ask(self._server.http, model, prompt)).is_success:
            code = reply.json()["error"]["code"]
            if code not in _ANNOUNCED or time.monotonic() > deadline:
                raise RuntimeError(reply.text)
            self._count(code)
            time.sleep(1)
        return reply

    def _kill_until(self, is_done: threading.Event) -> None:
        generator = random.Random(0)
        while not is_done.wait(_KILL_SECONDS):
            with suppress(psutil.Error, IndexError):
                children = psutil.Process(self._server.process.pid).children(recursive=True)
                engines = [one for one in children if "foveal.engine" in " ".join(one.cmdline())]
                generator.choice(engines).kill()
                self._count("kills")

    def _count(self, outcome: str) -> None:
        with self._lock:
            self.outcomes[outcome] += 1


def soak(num_requests: int) -> bool:
    warm_up = num_requests // 5
    with Server(*MODELS, "--max-loaded-models", 2, "--disable-log-requests") as server:
        run = Soak(server)
        run.run(range(warm_up))
        before = run.measure()
        run.run(range(warm_up, num_requests))
        after = run.measure()
        loads = int(server.metric("model_loads_total"))
    print(json.dumps({**run.outcomes, "loads": loads, "before": before, "after": after}))
    has_grown = after["server_mib"] > (1 + _MAX_GROWTH) * before["server_mib"]
    # Connections and a restarted fork server come and go.
    has_leaked = after["descriptors"] > before["descriptors"] + 2 * _NUM_CALLERS
    has_strays = after["processes"] > before["processes"] + 1
    return run.outcomes["right"] == num_requests and not (has_grown or has_leaked or has_strays)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--soak", type=int, metavar="REQUESTS")
    args = parser.parse_args()
    if args.soak:
        sys.exit(0 if soak(args.soak) else 1)
    time_switches(args.rounds)


if __name__ == "__main__":
    main()
