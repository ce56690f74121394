"""Speaks HTTP to any OpenAI-compatible server, and reads its refusals."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import httpx
from httpx_sse import aconnect_sse

from foveal.errors import (
    ConfigError,
    EngineError,
    FovealError,
    OverloadedError,
    RequestError,
    UnavailableError,
)

Json = dict[str, Any]

CONNECT_SECONDS = 30
LOOPBACK_HOSTS = ("localhost", "127.0.0.1", "::1")
_ERRORS: dict[int, type[FovealError]] = {
    404: ConfigError,  # a wrong model or path
    408: EngineError,
    429: OverloadedError,
    500: EngineError,
    502: UnavailableError,
    503: UnavailableError,
    504: UnavailableError,
}


@dataclass(frozen=True)
class Target:
    """A server, and how to ask it."""

    url: str
    model: str | None = None
    api_key: str | None = None
    timeout: float = 600  # for one request
    # Without a `model`, these choose among several.
    preferred_model: str | None = None
    capabilities: frozenset[str] = frozenset({"completion"})


@dataclass(frozen=True)
class ServedModel:
    name: str
    checkpoint: str | None = None  # behind the name, where that is known
    # foveal's own server states these.
    capabilities: tuple[str, ...] = ()
    state: str = ""
    parent: str = ""  # an adapter's base model
    digest: str = ""  # of an adapter, whose weights may be replaced under the same name


def choose_model(target: Target, models: list[ServedModel]) -> ServedModel:
    """Returns the model that was named, or else the server's first that can do the work."""
    by_name = {model.name: model for model in models}
    if target.model:
        return by_name.get(target.model) or ServedModel(target.model)
    if target.preferred_model in by_name:
        return by_name[target.preferred_model]
    able = (model for model in models if target.capabilities <= set(model.capabilities))
    return next(able, models[0])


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
        timeout=httpx.Timeout(None, connect=CONNECT_SECONDS),
        limits=httpx.Limits(max_connections=None, max_keepalive_connections=None),
        # A proxy could not reach these.
        trust_env=url.host not in LOOPBACK_HOSTS,
    )


def error_of(response: httpx.Response) -> FovealError:
    """Returns the error that a refusal stands for, as a model in this process would raise it."""
    if _is_loading(response):
        return UnavailableError("The model is loading.", code="not_ready")
    kind = _ERRORS.get(response.status_code, RequestError)
    try:
        error = response.json()["error"]
        message = error["message"].removeprefix(f"{error['param']}: ")
        return kind(message, param=error["param"], code=error["code"])
    except (ValueError, LookupError, TypeError, AttributeError):
        return kind(f"The server answered {refusal(response)}.")


def _is_loading(response: httpx.Response) -> bool:
    """Says whether a reply is foveal's or llama.cpp's word that the model is not there yet."""
    if response.status_code != 503:
        return False
    text = response.text.lower()
    return "not_ready" in text or (bool(re.search(r"\bloading\b", text)) and "fail" not in text)


def check_key(response: httpx.Response) -> None:
    """Raises if the server refuses the caller, as it would for every other request."""
    if response.status_code in (401, 403):
        raise ConfigError(
            f"The server refused access ({refusal(response)}); give its key with --api-key."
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
    timeout = httpx.Timeout(silence, connect=CONNECT_SECONDS)
    has_finished = False
    async with aconnect_sse(
        client, "POST", "chat/completions", json=body, timeout=timeout
    ) as source:
        if not source.response.is_success:
            await source.response.aread()
            source.response.raise_for_status()
        async for event in source.aiter_sse():
            if event.data in ("", "[DONE]"):
                continue
            chunk = event.json()
            if chunk.get("error"):
                raise EngineError(_error_message(chunk))
            on_chunk(chunk)
            if any(choice.get("finish_reason") for choice in chunk.get("choices") or ()):
                has_finished = True
    if not has_finished:
        raise EngineError("The server's answer ended with no finish reason.")


def refusal(response: httpx.Response) -> str:
    """Returns a reply's status and message."""
    try:
        return f"{response.status_code}: {_error_message(response.json())}"
    except (ValueError, AttributeError):
        return f"{response.status_code} {response.reason_phrase}"


def _error_message(body: Json) -> str:
    error = body.get("error", body)
    return str(error.get("message", error) if isinstance(error, dict) else error)[:200]
