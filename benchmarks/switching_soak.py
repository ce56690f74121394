"""Soak a server that keeps switching between models and adapters, and is killed meanwhile.

    python -m benchmarks.switching_soak [--requests 5000]

It serves SmolVLM, SmolLM2 and EmbeddingGemma 2 with room for two. Each has three random adapters
and two slots, and some requests load an adapter of their own. It kills the engines and the process
that they are forked from, and exits with status 1 if a check fails.
"""

import argparse
import json
import random
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import httpx
import numpy as np
import psutil

from benchmarks.switching import EMBEDDER, MODELS
from foveal.config.pretrained import silence_libraries
from tests.engines import Reference
from tests.helpers import ask, image, picture
from tests.loras import train
from tests.pooling_models import PoolingReference
from tests.servers import Server

_PHOTO = "What is this?"  # which comes with a picture
_PROMPTS = ("Name a colour.", "Count to five.", "What is a cat?", "Say goodbye. " * 8)
_LAYERS = ("q_proj", "mlp", "proj")  # of each adapter. They are in the towers too.
_NUM_CALLERS = 8
_REQUESTS_IN_A_PHASE = 250  # after which another model is the rare one
# Fractions of the requests.
_FOR_THE_RARE_MODEL = 0.005
_WITH_A_PHOTO = 0.05
_WITH_OWN_ADAPTER = 0.02
_KILL_SECONDS = 25
_MAX_GROWTH = 0.05
_ANNOUNCED = ("engine_lost", "not_ready", "load_failed")  # which a kill may cause


class Question(NamedTuple):
    model: str
    adapter: str | None
    prompt: str


def write_adapters(folder: Path) -> dict[str, list[str]]:
    """Has PEFT save each model's adapters, and returns their names."""
    names: dict[str, list[str]] = {model: [] for model in MODELS}
    for model in MODELS:
        for seed, pattern in enumerate(_LAYERS):
            reference = PoolingReference(model) if model == EMBEDDER else Reference(model)
            name = f"{Path(model).name}-{pattern}"
            train(reference, folder / name, seed, pattern, lora_alpha=2)
            names[model].append(name)
    return names


class Soak:
    """Asks questions whose answers are known from the idle server, and counts what comes back."""

    def __init__(self, server: Server, adapters: dict[str, list[str]]) -> None:
        self.outcomes: Counter[str] = Counter()
        self._server = server
        self._adapters = adapters
        self._lock = threading.Lock()
        self._expected: dict[Question, np.ndarray] = {}
        for model in MODELS:
            for prompt in [*_PROMPTS, _PHOTO] if model == MODELS[0] else _PROMPTS:
                questions = [Question(model, name, prompt) for name in (None, *adapters[model])]
                self._learn(questions)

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
            self._ask(Question(model, None, _PROMPTS[0]), model)
        time.sleep(1)
        process = psutil.Process(self._server.process.pid)
        return {
            "server_mib": process.memory_info().rss >> 20,
            "descriptors": process.num_fds(),
            "processes": len(process.children(recursive=True)),
        }

    def _learn(self, questions: list[Question]) -> None:
        """Notes the answers to one prompt. They have to differ, or no mix-up could be seen."""
        answers: list[np.ndarray] = []
        for question in questions:
            answer = self._ask(question, question.adapter or question.model)
            if any(_is_same(answer, other) for other in answers):
                raise RuntimeError(f"{question} has another adapter's answer")
            answers.append(answer)
            self._expected[question] = answer

    def _send(self, number: int) -> None:
        generator = random.Random(number)
        phase = number // _REQUESTS_IN_A_PHASE
        question = self._choose(generator, rare=MODELS[phase % len(MODELS)])
        if question.adapter and generator.random() < _WITH_OWN_ADAPTER:
            body = {"lora_name": f"own-{number}", "lora_path": question.adapter}
            self._post("/v1/load_lora_adapter", body)
            answer = self._ask(question, body["lora_name"])
            self._post("/v1/unload_lora_adapter", body)
            self._count("adapters_loaded")
        else:
            answer = self._ask(question, question.adapter or question.model)
        self._count("right" if _is_same(answer, self._expected[question]) else "wrong")

    def _choose(self, generator: random.Random, rare: str) -> Question:
        weights = [_FOR_THE_RARE_MODEL if model == rare else 0.5 for model in MODELS]
        (model,) = generator.choices(MODELS, weights)
        adapter = generator.choice([None, *self._adapters[model]])
        if model == MODELS[0] and generator.random() < _WITH_A_PHOTO:
            return Question(model, adapter, _PHOTO)
        return Question(model, adapter, generator.choice(_PROMPTS))

    def _ask(self, question: Question, name: str) -> np.ndarray:
        """Returns the embedding, or the logprobs, which tell adapters apart better than text."""
        if question.model == EMBEDDER:
            reply = self._post("/v1/embeddings", {"model": name, "input": question.prompt}).json()
            numbers = reply["data"][0]["embedding"]
        else:
            parts = [image(picture(), "low")] if question.prompt == _PHOTO else []
            body = {"model": name, "messages": ask(*parts, question.prompt), "max_tokens": 4}
            body |= {"temperature": 0, "logprobs": True, "ignore_eos": True}
            reply = self._post("/v1/chat/completions", body).json()
            numbers = [token["logprob"] for token in reply["choices"][0]["logprobs"]["content"]]
        if reply["model"] != name:
            raise RuntimeError(f"{reply['model']} answered for {name}")
        return np.array(numbers)

    def _post(self, path: str, body: dict[str, Any]) -> httpx.Response:
        """Posts again after an error that a kill explains. Any other raises, as does a hang."""
        deadline = time.monotonic() + 120
        while not (reply := self._server.http.post(path, json=body)).is_success:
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


def _is_same(answer: np.ndarray, expected: np.ndarray) -> bool:
    return np.allclose(answer, expected, rtol=0, atol=5e-4)


def soak(num_requests: int, folder: Path) -> bool:
    adapters = write_adapters(folder)
    modules = [f"{name}={folder / name}" for names in adapters.values() for name in names]
    flags = ["--max-loaded-models", 2, "--disable-log-requests", "--enable-lora", "--max-loras", 2]
    flags += ["--allowed-lora-path", folder, "--lora-modules", *modules]
    warm_up = num_requests // 5
    with Server(*MODELS, *flags, env={"TMPDIR": str(folder)}) as server:
        run = Soak(server, adapters)
        run.run(range(warm_up))
        before = run.measure()
        run.run(range(warm_up, num_requests))
        after = run.measure()
        loads = int(server.metric("model_loads_total"))
        num_copies = len(list(folder.glob("foveal-lora-*/*")))
    figures = {"loads": loads, "copies_left": num_copies, "before": before, "after": after}
    print(json.dumps({**run.outcomes, **figures}))
    has_grown = after["server_mib"] > (1 + _MAX_GROWTH) * before["server_mib"]
    # Connections and a restarted fork server come and go.
    has_leaked = after["descriptors"] > before["descriptors"] + 2 * _NUM_CALLERS or num_copies > 0
    has_strays = after["processes"] > before["processes"] + 1
    return run.outcomes["right"] == num_requests and not (has_grown or has_leaked or has_strays)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--requests", type=int, default=5000)
    args = parser.parse_args()
    silence_libraries()
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(0 if soak(args.requests, Path(folder)) else 1)


if __name__ == "__main__":
    main()
