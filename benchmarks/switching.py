"""Time a switch between models against a cold start.

    python -m benchmarks.switching [--rounds 3]

It serves SmolVLM, SmolLM2 and EmbeddingGemma 2.
"""

import argparse
import json
import statistics
import time

from tests.servers import Server

EMBEDDER = "google/embeddinggemma-2"
MODELS = ("HuggingFaceTB/SmolVLM-256M-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct", EMBEDDER)
_PROMPT = "Name a colour."


def ask(server: Server, model: str) -> None:
    if model == EMBEDDER:
        server.client.embeddings.create(model=model, input=_PROMPT)
    else:
        messages = [{"role": "user", "content": _PROMPT}]
        server.client.chat.completions.create(model=model, messages=messages, max_tokens=4)


def time_switches(num_rounds: int) -> None:
    """Prints the time to a first answer, from a new process and from a server of another model."""
    cold: dict[str, list[float]] = {model: [] for model in MODELS}
    switch: dict[str, list[float]] = {model: [] for model in MODELS}
    with Server(*MODELS, "--max-loaded-models", 1) as server:
        for _ in range(num_rounds):
            for model in reversed(MODELS):
                started = time.perf_counter()
                ask(server, model)
                switch[model].append(time.perf_counter() - started)
                started = time.perf_counter()
                with Server(model) as lone:
                    ask(lone, model)
                    cold[model].append(time.perf_counter() - started)
    for model in MODELS:
        cold_seconds = statistics.median(cold[model])
        switch_seconds = statistics.median(switch[model])
        row = {"model": model, "cold": round(cold_seconds, 1), "switch": round(switch_seconds, 1)}
        print(json.dumps(row | {"ratio": round(switch_seconds / cold_seconds, 2)}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=3)
    time_switches(parser.parse_args().rounds)


if __name__ == "__main__":
    main()
