"""A client of any OpenAI-compatible server."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import httpx
from httpx_sse import aconnect_sse

from foveal.errors import ConfigError, EngineError, brief

Json = dict[str, Any]

_CONNECT_SECONDS = 30


@dataclass(frozen=True)
class Target:
    url: str
    model: str | None = None
    api_key: str | None = None
    timeout: float = 600  # for one request


def connect(target: Target) -> httpx.AsyncClient:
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
        timeout=httpx.Timeout(None, connect=_CONNECT_SECONDS),
        limits=httpx.Limits(max_connections=None, max_keepalive_connections=None),
        # A proxy could not reach these.
        trust_env=url.host not in ("localhost", "127.0.0.1", "::1"),
    )


async def first_model(client: httpx.AsyncClient) -> str:
    try:
        response = await client.get("models", timeout=30)
        if response.is_success:
            return str(response.json()["data"][0]["id"])
        cause = refusal(response)
    except httpx.TransportError as error:
        raise ConfigError(
            f"{client.base_url} cannot be reached ({brief(error)}); start the server, or check the "
            "URL."
        ) from None
    except (httpx.HTTPError, ValueError, LookupError, TypeError) as error:
        cause = brief(error)
    raise ConfigError(
        f"{client.base_url}models did not list a model ({cause}); check the URL and --api-key."
    )


async def stream_chat(
    client: httpx.AsyncClient,
    body: Json,
    on_chunk: Callable[[Json], None],
    silence: float | None = None,
) -> None:
    """Streams a chat completion, and passes on each chunk as it arrives.

    A refusal raises HTTPStatusError, with its body read. An error event, or a stream that ends with
    no finish reason, raises EngineError. `silence` limits the seconds between two reads.
    """
    body = body | {"stream": True, "stream_options": {"include_usage": True}}
    options = {"json": body, "timeout": httpx.Timeout(silence, connect=_CONNECT_SECONDS)}
    has_finished = False
    async with aconnect_sse(client, "POST", "chat/completions", **options) as source:
        if not source.response.is_success:
            await source.response.aread()
            source.response.raise_for_status()
        async for event in source.aiter_sse():
            if event.data in ("", "[DONE]"):
                continue
            if (chunk := event.json()).get("error"):
                raise EngineError(_error_message(chunk))
            on_chunk(chunk)
            has_finished |= any(c.get("finish_reason") for c in chunk.get("choices") or ())
    if not has_finished:
        raise EngineError("The server's answer ended with no finish reason.")


def refusal(response: httpx.Response) -> str:
    try:
        return f"{response.status_code}: {_error_message(response.json())}"
    except (ValueError, AttributeError):
        return f"{response.status_code} {response.reason_phrase}"


def _error_message(body: Json) -> str:
    error = body.get("error", body)
    return str(error.get("message", error) if isinstance(error, dict) else error)[:200]
