"""Sends streamed requests, a fixed number at a time, and notes when each piece arrives."""

import asyncio
import json
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import httpx

from foveal.bench.workloads import Body, count_images
from foveal.errors import ConfigError, brief

_OUTPUTS = ("content", "reasoning_content", "reasoning", "tool_calls")


@dataclass
class Outcome:
    num_images: int
    times: list[float] = field(default_factory=list)  # from sending to each piece
    num_tokens: int | None = None  # as the server counts them
    failure: str | None = "the stream ended with no finish reason"


@dataclass(frozen=True)
class Target:
    url: str
    model: str | None = None
    api_key: str | None = None
    timeout: float = 600  # for one request


async def load(
    target: Target, bodies: list[Body], concurrency: int, on_done: Callable[[], object]
) -> tuple[list[Outcome], float]:
    """Each request's outcome, and the seconds that they took in all."""
    outcomes, pending = [], iter(bodies)
    async with _connect(target) as client:
        model = target.model or await _first_model(client)

        async def work() -> None:
            for body in pending:
                outcomes.append(await _send(client, body | {"model": model}, target.timeout))
                on_done()

        started = time.perf_counter()
        await asyncio.gather(*(work() for _ in range(min(concurrency, len(bodies)))))
        return outcomes, time.perf_counter() - started


def _connect(target: Target) -> httpx.AsyncClient:
    try:
        url = httpx.URL(target.url if "://" in target.url else f"http://{target.url}")
    except httpx.InvalidURL:
        raise ConfigError(
            f"{target.url} is not a URL; give one such as http://127.0.0.1:8000."
        ) from None
    path = url.path.rstrip("/").removesuffix("/chat/completions") or "/v1"
    return httpx.AsyncClient(
        base_url=url.copy_with(path=path),
        headers={"Authorization": f"Bearer {target.api_key}"} if target.api_key else {},
        timeout=None,
        limits=httpx.Limits(max_connections=None, max_keepalive_connections=None),
        trust_env=url.host not in ("localhost", "127.0.0.1", "::1"),  # no proxy reaches those
    )


async def _first_model(client: httpx.AsyncClient) -> str:
    try:
        response = await client.get("models", timeout=30)
        if response.is_success:
            return str(response.json()["data"][0]["id"])
        cause = _refusal(response)
    except (httpx.HTTPError, ValueError, LookupError, TypeError) as error:
        cause = brief(error)
    raise ConfigError(
        f"{client.base_url}models named no model ({cause}); check the URL and --api-key, or give "
        "--model."
    )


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
                outcome.failure = _refusal(response)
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
        outcome.failure = f"an error event: {_message(event)}"
    outcome.num_tokens = (event.get("usage") or {}).get("completion_tokens", outcome.num_tokens)
    for choice in event.get("choices") or ():
        has_output = any(map((choice.get("delta") or {}).get, _OUTPUTS))
        is_first_choice = not choice.get("index")
        if is_first_choice and (has_output or (choice.get("finish_reason") and not outcome.times)):
            outcome.times.append(seconds)
        if choice.get("finish_reason"):
            outcome.failure = None


def _refusal(response: httpx.Response) -> str:
    try:
        return f"{response.status_code}: {_message(response.json())}"
    except (ValueError, AttributeError):
        return f"{response.status_code} {response.reason_phrase}"


def _message(body: dict[str, Any]) -> str:
    error = body.get("error", body)
    return str(error.get("message", error) if isinstance(error, dict) else error)[:200]
