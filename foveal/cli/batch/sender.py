"""Sends run-batch's requests, to a server or to the same routes over a model in this process."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

import httpx

from foveal.cli.batch.journal import Row
from foveal.cli.batch.requests import BatchRequest
from foveal.cli.client import ServedModel, check_key, list_models
from foveal.cli.waiting import BUSY_STATUSES, ServerWait, is_loading
from foveal.config.settings import ServerSettings, Settings
from foveal.errors import ConfigError, brief

_WAITS = (1, 2, 4, 8, 16, 30)  # seconds before each new try, while a server is full or away


@asynccontextmanager
async def connect_locally(
    settings: Settings, options: ServerSettings
) -> AsyncIterator[httpx.AsyncClient]:
    """Loads the model, and yields a client of its routes."""
    from foveal.api.app import create_app
    from foveal.service.core import Service

    service = Service(settings)
    await service.start()
    try:
        transport = httpx.ASGITransport(create_app(service, options))
        async with httpx.AsyncClient(transport=transport, base_url="http://localhost/v1") as client:
            yield client
    finally:
        await service.aclose()


class Sender:
    """Sends requests, and waits for a server that is loading, full or away.

    A server that was away may be back with another model, so `check_models` is shown its list.
    """

    def __init__(
        self,
        client: httpx.AsyncClient,
        check_models: Callable[[list[ServedModel]], None] | None = None,
    ) -> None:
        self._client = client
        self._check_models = check_models
        self._wait: ServerWait | None = None  # shared by the requests that find it loading

    async def send(self, request: BatchRequest) -> Row:
        """Returns the request's row, with its answer or its error."""
        path = request.url.removeprefix("/v1/")
        body = request.encode_body()
        headers = {"content-type": "application/json"}
        waits = list(_WAITS)
        was_retried = False
        while True:
            try:
                response = await self._client.post(path, content=body, headers=headers)
            except httpx.TransportError as error:
                await self._wait_for_lost_server(error, waits)
            else:
                if is_loading(response):
                    await self._wait_for_loading()
                elif response.status_code in BUSY_STATUSES and waits:
                    await asyncio.sleep(waits.pop(0))
                else:
                    break
            was_retried = True
        self._wait = None
        check_key(response)
        if was_retried and response.is_success and self._check_models:
            self._check_models(await list_models(self._client))
        return _as_row(request, response)

    async def _wait_for_loading(self) -> None:
        self._wait = self._wait or ServerWait(self._client.base_url)
        await self._wait.pause_for_loading()

    async def _wait_for_lost_server(self, error: httpx.TransportError, waits: list[int]) -> None:
        if not waits:
            raise ConfigError(
                f"{self._client.base_url} was lost ({brief(error)}); once it is back, the same "
                "command goes on from here."
            ) from None
        await asyncio.sleep(waits.pop(0))


def _as_row(request: BatchRequest, response: httpx.Response) -> Row:
    try:
        body = dict(response.json())
    except (ValueError, TypeError):
        message = f"The server sent {response.status_code} with no JSON."
        return request.as_row(None, "invalid_reply", message)
    request_id = response.headers.get("x-request-id")
    reply = {"status_code": response.status_code, "request_id": request_id, "body": body}
    if response.is_success:
        return request.as_row(reply)
    cause = body["error"] if isinstance(body.get("error"), dict) else body
    code = str(cause.get("code") or "invalid_request")
    return request.as_row(reply, code, str(cause.get("message")))
