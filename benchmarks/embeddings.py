"""Time foveal and sentence-transformers, turn and turn about, at embedding photos and short texts.

    pip install sentence-transformers
    python -m benchmarks.embeddings [--rounds 3] [--modes int8 bfloat16] [--peer-dtype bfloat16]

Each round has inputs that no cache has seen, and the clock starts before a PNG is decoded.
"""

import argparse
import io
import json
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from PIL import Image

import foveal
from benchmarks.against_transformers import SAMPLES, new_photo
from foveal.cli.search import MODEL
from foveal.protocol.pooling import Vectors

PEER = "sentence-transformers"
MODES: dict[str, dict[str, Any]] = {
    "exact": {},
    "bfloat16": {"dtype": "bfloat16"},
    "int8": {"quantization": "int8"},
}
NUM_TEXTS = 256
_WORDS_IN_A_TEXT = (4, 25)

Inputs = list[str] | list[bytes]
Embed = Callable[[Inputs], Vectors]


def new_photos() -> list[bytes]:
    return [new_photo(SAMPLES / name) for name in ("cat.png", "rocket.jpg")]


def new_texts() -> list[str]:
    """Returns runs of words from the licence, of the lengths that queries and titles have."""
    words = (SAMPLES.parent / "LICENSE").read_text().split()
    generator = np.random.default_rng()
    lengths = generator.integers(*_WORDS_IN_A_TEXT, NUM_TEXTS)
    starts = generator.integers(0, len(words) - lengths)
    return [" ".join(words[start : start + n]) for start, n in zip(starts, lengths, strict=True)]


def load_peer(model_name: str, dtype: str) -> Embed:
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(
        model_name, device="cpu", model_kwargs={"dtype": getattr(torch, dtype)}
    )

    def embed(inputs: Inputs) -> Vectors:
        opened = [Image.open(io.BytesIO(one)) if isinstance(one, bytes) else one for one in inputs]
        batch_size = 1 if isinstance(inputs[0], bytes) else 32  # its fastest on a CPU
        return np.asarray(model.encode(opened, batch_size=batch_size), np.float32)

    return embed


def race(embedders: dict[str, Embed], make_inputs: Callable[[], Inputs], rounds: int) -> list[Any]:
    """Returns a row for each embedder: its median time, and its distance from the exact vectors."""
    seconds = defaultdict(list)
    cosines = defaultdict(list)
    differences = defaultdict(list)
    for number in range(rounds + 1):
        inputs = make_inputs()
        vectors = {}
        for name, embed in embedders.items():
            start = time.perf_counter()
            vectors[name] = embed(inputs if number else inputs[:1])  # the first round warms up
            seconds[name].append(time.perf_counter() - start)
        for name, found in vectors.items():
            cosines[name].append(float((found * vectors["exact"]).sum(1).min()))
            differences[name].append(float(np.abs(found - vectors["exact"]).max()))
    medians = {name: statistics.median(times[1:]) for name, times in seconds.items()}
    return [
        {
            "mode": name,
            "seconds": round(medians[name], 2),
            "ratio": round(medians[PEER] / medians[name], 2),
            "least_cosine": round(min(cosines[name]), 5),
            "largest_difference": float(f"{max(differences[name]):.1e}"),
        }
        for name in embedders
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--modes", nargs="+", choices=list(MODES)[1:], default=["int8"])
    parser.add_argument("--peer-dtype", choices=["float32", "bfloat16"], default="float32")
    args = parser.parse_args()
    with ExitStack() as models:
        embedders = {PEER: load_peer(args.model, args.peer_dtype)}
        for mode in ("exact", *args.modes):
            settings = foveal.Settings(model=args.model, device="cpu", **MODES[mode])
            embedders[mode] = models.enter_context(foveal.Model(settings)).embed
        for name, make_inputs in (("2 photos", new_photos), (f"{NUM_TEXTS} texts", new_texts)):
            for row in race(embedders, make_inputs, args.rounds):
                print(json.dumps({"inputs": name} | row), flush=True)


if __name__ == "__main__":
    main()
