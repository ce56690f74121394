"""Kills a real engine's process, and asks the one that replaces it the same question."""

import asyncio
import time
from typing import Any

from benchmarks import qwen
from benchmarks.gpu.workbench import Workbench
from foveal import Sampling, Settings
from foveal.engine.client import EngineCoreClient, start_process
from foveal.engine.messages import EngineCoreOutput, EngineCoreRequest

_POLL_SECONDS = 0.1


async def answer_around_a_restart(bench: Workbench) -> dict[str, Any]:
    sizes = bench.size({}, {"kv_cache_tokens": 1024, "max_num_seqs": 2})
    settings = Settings(load_format="dummy", kernels="triton", dtype=bench.dtype, **sizes)
    child = start_process()
    client = EngineCoreClient(settings, child)
    prompt = qwen.make_prompt(bench.rng, 12, bench.size((20, 25), (1, 2)), patch=16)
    request = EngineCoreRequest(0, prompt, Sampling(max_tokens=bench.size(20, 2), temperature=0))
    try:
        ready = await client.load(bench.checkpoint("Qwen3-VL-8B"))
        is_lost = asyncio.Event()
        supervision = asyncio.create_task(client.run(on_loss=lambda _: is_lost.set()))
        before = await _answer(client, request)
        child.kill()
        await is_lost.wait()
        started = time.perf_counter()
        while not client.is_up:
            await asyncio.wait([supervision], timeout=_POLL_SECONDS)
            if supervision.done():
                supervision.result()
        seconds = time.perf_counter() - started
        after = await _answer(client, request)
        supervision.cancel()
    finally:
        await client.close()
    if after != before:
        raise ArithmeticError(f"the answer was {before}, and is {after} after the restart")
    return {"summary": ready.summary, "restart_seconds": round(seconds, 1)}


async def _answer(client: EngineCoreClient, request: EngineCoreRequest) -> list[int]:
    outputs: asyncio.Queue[EngineCoreOutput] = asyncio.Queue()
    client.submit([request], outputs.put_nowait)
    token_ids = []
    while True:
        output = await outputs.get()
        if output.error:
            raise output.error
        token_ids += [token.id for token in output.tokens]
        if output.is_last:
            return token_ids
