"""Measure the API process's CPU time for a streamed token, and for one of a whole reply.

    python -m benchmarks.streaming [--rounds 3]

The real server runs here over a scripted engine, and another process keeps 128 requests open. Their
lengths differ, so that some request begins or ends in most steps, as in real traffic.
"""

import argparse
import asyncio
import json
import socket
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import httpx

from benchmarks.scripted_engine import MAX_NUM_SEQS

_LENGTHS = range(150, 150 + 2 * MAX_NUM_SEQS, 2)  # of each caller's answers
_REQUESTS_OF_A_CALLER = 2


async def _ask(client: httpx.AsyncClient, max_tokens: int, stream: bool) -> str:
    body = {"messages": [{"role": "user", "content": "Hi."}], "max_tokens": max_tokens}
    reply = await client.post("/v1/chat/completions", json=body | {"stream": stream})
    reply.raise_for_status()
    if not stream:
        return str(reply.json()["choices"][0]["message"]["content"])
    *events, _ = reply.text.strip().split("\n\n")
    chunks = (json.loads(event.removeprefix("data: ")) for event in events)
    return "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks)


def _ask_all(port: int, stream: bool) -> list[list[str]]:
    """Returns each caller's answers. It runs in the other process."""

    async def call(max_tokens: int) -> list[str]:
        options = {"timeout": 120, "trust_env": False, "verify": False}
        async with httpx.AsyncClient(base_url=f"http://127.0.0.1:{port}", **options) as client:
            return [await _ask(client, max_tokens, stream) for _ in range(_REQUESTS_OF_A_CALLER)]

    async def call_all() -> list[list[str]]:
        return await asyncio.gather(*map(call, _LENGTHS))

    return asyncio.run(call_all())


async def _measure(model: Path, num_rounds: int) -> dict[str, float]:
    from foveal.api.app import create_app
    from foveal.api.connections import Connections
    from foveal.api.uvicorn_server import UvicornServer
    from foveal.config.settings import ServerSettings, Settings
    from foveal.service.catalog.single import SingleModel
    from foveal.service.core import Service
    from foveal.utils.process import ChildProcess

    engine = ChildProcess("benchmarks.scripted_engine")
    service = Service(Settings(model=model), owns_process=True, engine_process=engine)
    await service.start()
    options = ServerSettings()
    server = UvicornServer(create_app(SingleModel(service), options))
    listener = socket.create_server(("127.0.0.1", 0), backlog=MAX_NUM_SEQS)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    port = listener.getsockname()[1]
    serving = asyncio.create_task(server.run())
    connections = Connections(server, options.client_timeout)
    accepting = asyncio.create_task(connections.accept_forever(listener))

    num_tokens = _REQUESTS_OF_A_CALLER * sum(_LENGTHS)
    microseconds: dict[bool, list[float]] = {False: [], True: []}
    texts = {}
    with ProcessPoolExecutor(1, get_context("spawn")) as callers:
        for stream in [False, True] * num_rounds:
            started = time.process_time()
            texts[stream] = await asyncio.wrap_future(callers.submit(_ask_all, port, stream))
            microseconds[stream].append(1e6 * (time.process_time() - started) / num_tokens)
    accepting.cancel()
    server.stop()
    await serving
    await service.aclose()
    if texts[True] != texts[False]:
        raise SystemExit("The streams' texts differ from the whole replies'.")
    whole = statistics.median(microseconds[False])
    streamed = statistics.median(microseconds[True])
    return {
        "whole_token_us": round(whole, 1),
        "streamed_token_us": round(streamed, 1),
        "streamed_over_whole": round(streamed / whole, 2),
    }


def main() -> None:
    from tests import tiny

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        model = tiny.idefics3(Path(folder))
        print(json.dumps(asyncio.run(_measure(model, args.rounds))))


if __name__ == "__main__":
    main()
