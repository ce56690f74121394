"""Runs one POST from admission to its last byte, and aborts its work if the client leaves."""

import asyncio
from collections.abc import Mapping
from contextlib import aclosing
from dataclasses import dataclass

from fastapi import Request, Response
from starlette.requests import ClientDisconnect
from starlette.types import Message, Receive, Scope, Send

from foveal.api.body import BodyParser, read_body
from foveal.api.errors import error_body
from foveal.api.json_writer import json_chunks
from foveal.api.models import find_model
from foveal.api.registry import wire_format_of
from foveal.api.store import ConversationStore, OwnedStore
from foveal.api.wire_format import Body, Events, Json, RequestContext
from foveal.config.settings import ServerSettings
from foveal.errors import FovealError
from foveal.service.catalog.base import Admission, Catalog

_STREAM_HEADERS = [
    (b"cache-control", b"no-cache, no-transform"),
    (b"x-accel-buffering", b"no"),  # for nginx
]


@dataclass(frozen=True)
class AppState:
    """What all of an app's exchanges share."""

    catalog: Catalog
    settings: ServerSettings
    parser: BodyParser
    store: ConversationStore


class Exchange(Response):
    """A response that does the work itself, so that one `with` block covers the request's life."""

    def __init__(self, app: AppState, path: str) -> None:
        super().__init__()
        self._app = app
        self._path = path
        self._wire_format = wire_format_of(path)
        self._route = self._wire_format.routes[path]
        self._sent_last_event = False  # a client that hangs up after it has not left early

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        with self._app.catalog.admit(request.state.trace) as admission:
            try:
                context, parsed = await self._read(request, admission)
            except ClientDisconnect:
                request.state.outcome = "client_left"
                return
            work = asyncio.create_task(self._respond(request, context, parsed, send))
            disconnect = asyncio.ensure_future(receive())  # the only message that follows the body
            try:
                await asyncio.wait([work, disconnect], return_when=asyncio.FIRST_COMPLETED)
                if work.done():
                    work.result()
                elif not self._sent_last_event:
                    request.state.outcome = "client_left"
            finally:
                work.cancel()
                disconnect.cancel()

    async def _read(self, request: Request, admission: Admission) -> tuple[RequestContext, object]:
        with request.state.trace.timing("read"):
            body = await read_body(request, self._app.settings, admission.charge)
            model, parsed = await self._app.parser.parse(body, self._read_fields)
        handle = admission.select(model)
        if not self._app.settings.share_cache_between_keys:
            handle.scope.tenant = request.state.owner
        context = RequestContext(
            handle=handle,
            model=model,
            admission=admission,
            keep_alive_interval=self._app.settings.keep_alive_interval,
            store=OwnedStore(self._app.store, request.state.owner),
        )
        return context, parsed

    def _read_fields(self, fields: Json) -> tuple[str, object]:
        """Returns the model's name, and what the route makes of the body."""
        wire_format = self._wire_format
        values = (fields.get(name) for name in wire_format.model_fields)
        asked = next((value for value in values if value not in (None, "")), None)
        model = find_model(asked, self._app.catalog.names, wire_format.default_tag)
        return model, self._route.read(fields)

    async def _respond(
        self, request: Request, context: RequestContext, parsed: object, send: Send
    ) -> None:
        async def send_in_time(message: Message) -> None:
            async with asyncio.timeout(self._app.settings.client_timeout):
                await send(message)
            if message.get("more_body"):
                await asyncio.sleep(0)  # `send` lets others run only if the socket is full

        result = await self._route.respond(context, parsed)
        try:
            if isinstance(result, Mapping):
                await _send_whole(result, send_in_time)
            else:
                await self._stream(request, result, send_in_time)
        except TimeoutError:
            request.state.outcome = "client_stalled"

    async def _stream(self, request: Request, events: Events, send: Send) -> None:
        headers = [(b"content-type", self._wire_format.stream_type.encode()), *_STREAM_HEADERS]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        ending = ""
        try:
            async with aclosing(events):
                async for event in events:
                    body = event.encode()
                    await send({"type": "http.response.body", "body": body, "more_body": True})
                    self._sent_last_event = event.endswith(self._wire_format.last_event)
        except FovealError as error:
            # A stream that simply ended would be taken for a whole answer.
            request.state.outcome = error.code or "error"
            ending = self._wire_format.error_event(error_body(error, self._path))
        await send({"type": "http.response.body", "body": ending.encode()})


async def _send_whole(reply: Body, send: Send) -> None:
    """Sends a short reply with its length, and a long one in chunks as it is written."""
    chunks = (chunk.encode() for chunk in json_chunks(reply))
    chunk = next(chunks)
    next_chunk = next(chunks, None)
    headers = [(b"content-type", b"application/json")]
    if next_chunk is None:
        headers.append((b"content-length", b"%d" % len(chunk)))
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    while next_chunk is not None:
        await send({"type": "http.response.body", "body": chunk, "more_body": True})
        chunk = next_chunk
        next_chunk = next(chunks, None)
    await send({"type": "http.response.body", "body": chunk})
