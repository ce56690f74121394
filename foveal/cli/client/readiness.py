"""Waits for a server that is still starting, and tells it from a wrong address.

While they load, foveal and llama.cpp answer 503, and vLLM refuses connections.
"""

import asyncio
import os
import re
from itertools import pairwise

import httpx
import psutil

from foveal.cli.client.http import (
    CONNECT_SECONDS,
    LOOPBACK_HOSTS,
    Json,
    ServedModel,
    check_key,
    error_of,
    refusal,
)
from foveal.cli.client.retries import Outages, Retries
from foveal.errors import ConfigError, OverloadedError, UnavailableError, brief

# A server that was started a moment ago has yet to open its port.
_NUM_REFUSALS = 10
_REFUSAL_SECONDS = 0.5
_VLLM_PORT = 8000


async def list_models(http: httpx.AsyncClient) -> list[ServedModel]:
    """Returns the server's models, of which the first is its default, once it is ready."""
    response = await wait_until_ready(http)
    url = http.base_url
    if response.status_code == 404 and not url.path.endswith("/v1/"):  # it may be a --root-path
        http.base_url = url.join("v1")
        response = await wait_until_ready(http)
    check_key(response)
    cause = refusal(response)
    if response.is_success:
        try:
            cards = response.json()["data"]
            models = [_read_card(card) for card in cards]
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            cause = brief(error)
        else:
            if models:
                return models
            cause = "its list is empty"
    raise ConfigError(f"{http.base_url}models did not list a model ({cause}); check the URL.")


def _read_card(card: Json) -> ServedModel:
    if card.get("owned_by") != "foveal" or "status" not in card:
        return ServedModel(str(card["id"]), card.get("root"))
    parent = card.get("parent", "")
    digest = card.get("digest", "")[:16]
    return ServedModel(
        name=card["id"],
        checkpoint=f"{parent} with the adapter {digest}" if digest else None,
        capabilities=tuple(card["capabilities"]),
        state=card["status"]["value"],
        parent=parent,
        digest=digest,
    )


async def wait_until_ready(http: httpx.AsyncClient) -> httpx.Response:
    """Waits while the server is loading or busy, and returns its reply to GET /models."""
    retries = Retries(Outages(str(http.base_url)))
    while True:
        response = await _get_models(http, retries)
        error = error_of(response)
        if not isinstance(error, OverloadedError | UnavailableError):
            return response
        if not await retries.wait_after(error):
            raise ConfigError(
                f"{http.base_url} is still not available ({refusal(response)}); see the server's "
                "log, and run the command again once it is ready."
            )


async def _get_models(http: httpx.AsyncClient, retries: Retries) -> httpx.Response:
    """Returns the reply to GET /models, once the server's port is open."""
    url = http.base_url
    num_refusals = 0
    while True:
        try:
            return await http.get("models", timeout=CONNECT_SECONDS)
        except httpx.HTTPError as error:
            if not _is_refused(error):
                raise ConfigError(
                    f"{url} cannot be reached ({brief(error)}); start the server, or check the URL."
                ) from None
        num_refusals += 1
        if num_refusals <= _NUM_REFUSALS:
            await asyncio.sleep(_REFUSAL_SECONDS)
        elif _has_local_vllm(url):
            await retries.wait_for_loading()
        elif retries.has_seen_loading:
            raise ConfigError(f"{url} stopped before it was ready; see its log.")
        else:
            raise ConfigError(
                f"{url} cannot be reached, as nothing listens on that port; start the server, "
                "or check the URL. vLLM listens only once it has loaded."
            )


def _is_refused(error: BaseException | None) -> bool:
    """Says whether the host was found, and refused the connection."""
    while error is not None:
        if isinstance(error, ConnectionRefusedError):
            return True
        if isinstance(error, ExceptionGroup):  # an error for each of the host's addresses
            return any(map(_is_refused, error.exceptions))
        error = error.__cause__ or error.__context__
    return False


def _has_local_vllm(url: httpx.URL) -> bool:
    """Says whether a vLLM is running on this machine that is to listen at the URL."""
    if url.host not in (*LOOPBACK_HOSTS, "0.0.0.0") or url.port is None:
        return False
    commands = (process.info["cmdline"] or [] for process in psutil.process_iter(["cmdline"]))
    return url.port in map(_vllm_port, commands)


def _vllm_port(command: list[str]) -> int | None:
    """Returns the port of a command line that starts vLLM's server, or None for any other."""
    is_serve = ("vllm", "serve") in pairwise(map(os.path.basename, command))
    if not (is_serve or "vllm.entrypoints.openai.api_server" in command):
        return None
    match = re.search(r"--port[ =](\d+)", " ".join(command))
    return int(match[1]) if match else _VLLM_PORT
