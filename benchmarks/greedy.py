"""Measure how much one greedy caller slows a small request down, and the memory that it costs.

    python -m benchmarks.greedy MODEL [--only WORD] [--seconds 10]

The soak sends the same requests, and ends with this table for its tiny model.
"""

import argparse
import itertools
import json
import socket
import statistics
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import httpx
import numpy as np
import psutil
from PIL import Image

from tests.helpers import ask, document, encoded, file, image, picture
from tests.servers import Server

PATH = "/v1/chat/completions"
_salts = itertools.count()


@dataclass(frozen=True)
class Request:
    body: bytes
    status: int = 200
    num_tokens: int = 1  # in all of its choices

    @classmethod
    def of(cls, *parts: Any, status: int = 200, **fields: Any) -> "Request":
        body = {"messages": ask(*parts), "max_tokens": 1, "ignore_eos": True} | fields
        num_tokens = body["max_tokens"] * body.get("n", 1)
        return cls(json.dumps(body, separators=(",", ":")).encode(), status, num_tokens)

    def fresh(self) -> bytes:
        """Returns the body under a new salt, so that no cache helps."""
        return b'{"cache_salt":"%d",' % next(_salts) + self.body[1:]

    def send(self, client: httpx.Client) -> float:
        started = time.perf_counter()
        response = client.post(PATH, content=self.fresh(), timeout=None)
        if response.status_code != self.status:
            raise SystemExit(f"A request got {response.status_code}: {response.text[:300]}")
        return time.perf_counter() - started


def _huge_photo(kind: str) -> Request:
    photo = picture(1, (1200, 900)).resize((12_000, 9_000), Image.Resampling.NEAREST)
    return Request.of(image(encoded(photo, kind), "low"))


def _heavy_pdf() -> Request:
    ballast = np.random.default_rng(0).bytes(15_000_000).hex()
    pdf = document([picture(seed) for seed in range(20)])
    pdf += b"%" + ballast.encode() + b"\n" + pdf[pdf.rindex(b"startxref") :]
    return Request.of(file(pdf) | {"file": file(pdf)["file"] | {"detail": "low"}})


GREEDY: dict[str, Callable[[], Request]] = {
    "128 choices": lambda: Request.of("Tell a story.", n=128, max_tokens=32),
    "20 logprobs for 4,096 tokens": lambda: Request.of(
        "Tell a story.", n=32, max_tokens=128, logprobs=True, top_logprobs=20
    ),
    "A long prompt": lambda: Request.of("1" * 3800),
    "A 4-megapixel photo": lambda: Request.of(image(encoded(picture(2, (2304, 1728)), "JPEG"))),
    "A 108-megapixel JPEG": lambda: _huge_photo("JPEG"),
    "A 108-megapixel PNG": lambda: _huge_photo("PNG"),
    "20 pages of a 30 MB PDF": _heavy_pdf,
    "1.4 million JSON objects": lambda: Request.of("Hi.", padding=[{}] * 1_400_000, status=400),
    "1.4 million JSON numbers": lambda: Request.of("Hi.", padding=[0.5] * 1_400_000),
    "2 million characters": lambda: Request.of("\u6f22\u5b57" * 999_000, status=400),
}
IDLE = "900 silent connections"


@contextmanager
def peak_memory(server: Server) -> Iterator[list[float]]:
    """Yields a list that grows with the resident MiB of all the server's processes."""

    def measure() -> float:
        root = psutil.Process(server.process.pid)
        total = 0
        for process in (root, *root.children()):
            with suppress(psutil.Error):
                total += process.memory_info().rss
        return total / 2**20

    def watch() -> None:
        while not stop.wait(0.1):
            samples.append(measure())

    samples = [measure()]
    stop = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(watch)
        try:
            yield samples
        finally:
            stop.set()


def report(server: Server, requests: dict[str, Request], seconds: float) -> None:
    """Prints the median time of a small request beside each caller, over its time just before."""
    small = Request.of("Name three rivers.", max_tokens=16)

    def time_small(until: Callable[[], bool]) -> list[float]:
        times = [small.send(server.http)]
        while not until():
            time.sleep(0.05)
            times.append(small.send(server.http))
        return times

    def after(delay: float) -> Callable[[], bool]:
        deadline = time.monotonic() + delay
        return lambda: time.monotonic() > deadline

    def be_greedy(request: Request | None) -> float:
        if not request:
            with ExitStack() as held:
                for _ in range(900):
                    held.enter_context(socket.create_connection((url.host, url.port)))
                time.sleep(seconds)
                return seconds
        times = []
        is_over = after(seconds)
        while not is_over():
            times.append(request.send(server.http))
        return statistics.median(times)

    url = server.http.base_url
    print(f"{'Beside':30}{'its s':>8}{'alone, s':>10}{'median':>8}{'worst':>8}{'peak MiB':>10}")
    for name, request in (requests | {IDLE: None}).items():
        alone = statistics.median(time_small(after(seconds / 4)))
        with peak_memory(server) as memory, ThreadPoolExecutor(1) as pool:
            greedy = pool.submit(be_greedy, request)
            time.sleep(0.1)
            times = time_small(greedy.done)
        ratios = f"{statistics.median(times) / alone:7.1f}x{max(times) / alone:7.1f}x"
        added = f"{max(memory) - memory[0]:+10.0f}"
        print(f"{name:30}{greedy.result():8.2f}{alone:10.3f}{ratios}{added}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--only", default="", help="the callers whose names have this word")
    parser.add_argument("--seconds", type=float, default=10)
    args, server_flags = parser.parse_known_args()
    requests = {name: make() for name, make in GREEDY.items() if args.only in name}
    with Server(args.model, *server_flags) as server:
        report(server, requests, args.seconds)


if __name__ == "__main__":
    main()
