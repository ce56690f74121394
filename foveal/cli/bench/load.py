"""Sends streamed requests, a fixed number at a time, and notes when each piece arrives."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import httpx

from foveal.cli.bench.workloads import Body, count_images
from foveal.cli.client.http import Json, Target, choose_model, connect, refusal, stream_chat
from foveal.cli.client.readiness import list_models, wait_until_ready
from foveal.errors import EngineError, brief

_OUTPUTS = ("content", "reasoning_content", "reasoning", "tool_calls")


@dataclass
class Outcome:
    num_images: int
    times: list[float] = field(default_factory=list)  # from sending to each piece
    num_tokens: int | None = None  # as the server counts them
    failure: str | None = None


async def send_all(
    target: Target, bodies: list[Body], concurrency: int, on_done: Callable[[], object]
) -> tuple[list[Outcome], float]:
    """Sends the requests, and returns their outcomes and the total seconds.

    None is sent again, since a failure is one of the figures.
    """
    outcomes = []
    pending = iter(bodies)
    async with connect(target) as client:
        await wait_until_ready(client)
        if any(map(count_images, bodies)):
            target = replace(target, capabilities=target.capabilities | {"vision"})
        model = target.model or choose_model(target, await list_models(client)).name

        async def work() -> None:
            for body in pending:
                outcomes.append(await _send(client, body | {"model": model}, target.timeout))
                on_done()

        started = time.perf_counter()
        await asyncio.gather(*(work() for _ in range(min(concurrency, len(bodies)))))
        return outcomes, time.perf_counter() - started


async def _send(client: httpx.AsyncClient, body: Body, timeout: float) -> Outcome:
    outcome = Outcome(count_images(body))
    started = time.perf_counter()

    def note(chunk: Json) -> None:
        _note(outcome, chunk, time.perf_counter() - started)

    try:
        async with asyncio.timeout(timeout):
            await stream_chat(client, body, note)
    except TimeoutError:
        outcome.failure = f"no end within {timeout:g} s (--timeout)"
    except httpx.HTTPStatusError as error:
        outcome.failure = refusal(error.response)
    except EngineError as error:
        outcome.failure = f"a broken stream: {error}"
    except (httpx.HTTPError, ValueError, AttributeError, TypeError) as error:
        outcome.failure = brief(error)
    return outcome


def _note(outcome: Outcome, chunk: Json, seconds: float) -> None:
    """Records the usage, and the time of each chunk in which the first choice has output."""
    outcome.num_tokens = (chunk.get("usage") or {}).get("completion_tokens", outcome.num_tokens)
    for choice in chunk.get("choices") or ():
        has_output = any(map((choice.get("delta") or {}).get, _OUTPUTS))
        is_first_choice = not choice.get("index")
        if is_first_choice and (has_output or (choice.get("finish_reason") and not outcome.times)):
            outcome.times.append(seconds)
