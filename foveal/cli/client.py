"""A client of any OpenAI-compatible server."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import httpx
from httpx_sse import aconnect_sse

from foveal.cli.waiting import (
    BUSY_SECONDS,
    BUSY_STATUSES,
    LOOPBACK_HOSTS,
    ServerWait,
    is_loading,
    is_port_reserved,
)
from foveal.errors import ConfigError, EngineError, brief

Json = dict[str, Any]

_CONNECT_SECONDS = 30
# A server that was started a moment ago has yet to open its port.
_NUM_REFUSALS = 10
_REFUSAL_SECONDS = 0.5


@dataclass(frozen=True)
class Target:
    url: str
    model: str | None = None
    api_key: str | None = None
    timeout: float = 600  # for one request


@dataclass(frozen=True)
class ServedModel:
    name: str
    checkpoint: str | None = None  # behind the name, where that is known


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
        trust_env=url.host not in LOOPBACK_HOSTS,
    )


async def wait_until_ready(client: httpx.AsyncClient) -> httpx.Response:
    """Waits while the server is loading or busy, and returns its reply to GET /models."""
    url = client.base_url
    wait = ServerWait(url)
    num_refusals = 0
    while True:
        try:
            response = await client.get("models", timeout=_CONNECT_SECONDS)
        except httpx.HTTPError as error:
            if not _is_refused(error):
                raise ConfigError(
                    f"{url} cannot be reached ({brief(error)}); start the server, or check the URL."
                ) from None
            num_refusals += 1
            if num_refusals == _NUM_REFUSALS and is_port_reserved(url):
                num_refusals -= 1
                await wait.pause_for_loading()
            elif num_refusals <= _NUM_REFUSALS:
                await asyncio.sleep(_REFUSAL_SECONDS)
            elif wait.is_announced:
                raise ConfigError(f"{url} stopped before it was ready; see its log.") from None
            else:
                raise ConfigError(
                    f"{url} cannot be reached, as nothing listens on that port; start the server, "
                    "or check the URL. vLLM listens only once it has loaded."
                ) from None
            continue
        if is_loading(response):
            await wait.pause_for_loading()
        elif response.status_code in BUSY_STATUSES:
            await wait.pause(f"not available ({refusal(response)})", BUSY_SECONDS)
        else:
            return response


def _is_refused(error: BaseException | None) -> bool:
    """Says whether the host was found, and refused the connection."""
    while error is not None:
        if isinstance(error, ConnectionRefusedError):
            return True
        if isinstance(error, ExceptionGroup):  # an error for each of the host's addresses
            return any(map(_is_refused, error.exceptions))
        error = error.__cause__ or error.__context__
    return False


async def list_models(client: httpx.AsyncClient) -> list[ServedModel]:
    """Returns the server's models, of which the first is its default, once it is ready."""
    response = await wait_until_ready(client)
    url = client.base_url
    if response.status_code == 404 and not url.path.endswith("/v1/"):  # it may be a --root-path
        client.base_url = url.join("v1")
        response = await wait_until_ready(client)
    check_key(response)
    cause = refusal(response)
    if response.is_success:
        try:
            cards = response.json()["data"]
            models = [ServedModel(str(card["id"]), card.get("root")) for card in cards]
        except (ValueError, LookupError, TypeError) as error:
            cause = brief(error)
        else:
            if models:
                return models
            cause = "its list is empty"
    raise ConfigError(f"{client.base_url}models did not list a model ({cause}); check the URL.")


async def first_model(client: httpx.AsyncClient) -> str:
    models = await list_models(client)
    return models[0].name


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
