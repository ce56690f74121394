"""Time the same requests to one process and to two replicas on a local Ray, in turn.

python -m benchmarks.through_ray [--rounds 30]
"""

import argparse
import base64
import io
import re
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

import httpx
import numpy as np
from PIL import Image

from foveal import Settings

# One core each, or the lone process would be timed with more of them than a replica has.
ONE_CORE = ["env", "OMP_NUM_THREADS=1", sys.executable, "-m", "foveal", "serve", "--port", "0"]


@contextmanager
def serving(*flags: str) -> Iterator[httpx.Client]:
    with subprocess.Popen([*ONE_CORE, *flags], stderr=subprocess.PIPE, text=True) as process:
        try:
            urls = (re.search(r"is ready at (\S+)", line) for line in process.stderr)
            url = next(filter(None, urls))[1]
            threading.Thread(target=process.stderr.read, daemon=True).start()
            yield httpx.Client(base_url=url, timeout=600, trust_env=False)
        finally:
            process.terminate()


def new_photo(seed: int) -> dict[str, object]:
    coarse = np.random.default_rng(seed).integers(0, 256, (60, 80, 3), np.uint8)
    file = io.BytesIO()
    Image.fromarray(coarse).resize((640, 480)).save(file, "JPEG", quality=90)
    url = "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()
    content = [{"type": "image_url", "image_url": {"url": url, "detail": "low"}}]
    return {"messages": [{"role": "user", "content": content}], "ignore_eos": True, "stream": True}


def seconds(client: httpx.Client, body: dict[str, object]) -> float:
    started = time.perf_counter()
    if not client.post("/v1/chat/completions", json=body).text.endswith("[DONE]\n\n"):
        sys.exit("A request failed.")
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default=Settings().model)
    parser.add_argument("--rounds", type=int, default=30)
    args = parser.parse_args()
    replicas = "--data-parallel-size", "2", "--cpus-per-replica", "1"
    with serving(args.model) as alone, serving(args.model, *replicas) as on_ray:
        for name, length in [("A new photo, 32 tokens", 32), ("The same again, 1 token", 1)]:
            bodies = [new_photo(seed) | {"max_tokens": length} for seed in range(args.rounds)]
            times: dict[httpx.Client, list[float]] = {alone: [], on_ray: []}
            for i, body in enumerate(bodies):
                for client in (alone, on_ray) if i % 2 else (on_ray, alone):
                    times[client].append(seconds(client, body))
            direct, routed = map(statistics.median, times.values())
            extras = [b / a - 1 for a, b in zip(*times.values(), strict=True)]
            low, middle, high = statistics.quantiles(extras)
            print(f"{name}: {direct:.3f} s alone, {routed:.3f} s through Ray")
            print(f"  by pairs {middle:+.1%}, with quartiles {low:+.1%} and {high:+.1%}")


if __name__ == "__main__":
    main()
