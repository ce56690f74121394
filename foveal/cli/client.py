"""Reaches a running OpenAI-compatible server."""

from dataclasses import dataclass
from typing import Any

import httpx

from foveal.errors import ConfigError, brief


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
        timeout=httpx.Timeout(None, connect=30),
        limits=httpx.Limits(max_connections=None, max_keepalive_connections=None),
        trust_env=url.host not in ("localhost", "127.0.0.1", "::1"),  # no proxy reaches those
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
        f"{client.base_url}models named no model ({cause}); check the URL and --api-key."
    )


def refusal(response: httpx.Response) -> str:
    try:
        return f"{response.status_code}: {error_message(response.json())}"
    except (ValueError, AttributeError):
        return f"{response.status_code} {response.reason_phrase}"


def error_message(body: dict[str, Any]) -> str:
    error = body.get("error", body)
    return str(error.get("message", error) if isinstance(error, dict) else error)[:200]
