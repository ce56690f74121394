"""Sends streamed requests, a fixed number at a time, and notes when each piece arrives."""

import asyncio
import json
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import httpx

from foveal.cli.bench.workloads import Body, count_images
from foveal.cli.client import Target, connect, error_message, first_model, refusal
from foveal.errors import brief

_OUTPUTS = ("content", "reasoning_content", "reasoning", "tool_calls")


@dataclass
class Outcome:
    num_images: int
    times: list[float] = field(default_factory=list)  # from sending to each piece
    num_tokens: int | None = None  # as the server counts them
    failure: str | None = "the stream ended with no finish reason"


async def send_all(
    target: Target, bodies: list[Body], concurrency: int, on_done: Callable[[], object]
) -> tuple[list[Outcome], float]:
    """Each request's outcome, and the seconds that they took in all."""
    outcomes, pending = [], iter(bodies)
    async with connect(target) as client:
        model = target.model or await first_model(client)

        async def work() -> None:
            for body in pending:
                outcomes.append(await _send(client, body | {"model": model}, target.timeout))
                on_done()

        started = time.perf_counter()
        await asyncio.gather(*(work() for _ in range(min(concurrency, len(bodies)))))
        return outcomes, time.perf_counter() - started


async def _send(client: httpx.AsyncClient, body: Body, timeout: float) -> Outcome:
    outcome = Outcome(count_images(body))
    body = body | {"stream": True, "stream_options": {"include_usage": True}}
    started = time.perf_counter()
    try:
        async with (
            asyncio.timeout(timeout),
            client.stream("POST", "chat/completions", json=body) as response,
        ):
            if not response.is_success:
                await response.aread()
                outcome.failure = refusal(response)
                return outcome
            async for line in response.aiter_lines():
                data = line.removeprefix("data:").strip()
                if line.startswith("data:") and data != "[DONE]":
                    _note(outcome, json.loads(data), time.perf_counter() - started)
    except TimeoutError:
        outcome.failure = f"no end within {timeout:g} s (--timeout)"
    except (httpx.HTTPError, ValueError, AttributeError, TypeError) as error:
        outcome.failure = brief(error)
    return outcome


def _note(outcome: Outcome, event: dict[str, Any], seconds: float) -> None:
    if event.get("error"):
        outcome.failure = f"an error event: {error_message(event)}"
    outcome.num_tokens = (event.get("usage") or {}).get("completion_tokens", outcome.num_tokens)
    for choice in event.get("choices") or ():
        has_output = any(map((choice.get("delta") or {}).get, _OUTPUTS))
        is_first_choice = not choice.get("index")
        if is_first_choice and (has_output or (choice.get("finish_reason") and not outcome.times)):
            outcome.times.append(seconds)
        if choice.get("finish_reason"):
            outcome.failure = None
