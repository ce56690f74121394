"""Runs one POST from admission to its last byte, and aborts its work if the client leaves."""

import asyncio
from contextlib import aclosing

from fastapi import Request, Response
from starlette.requests import ClientDisconnect
from starlette.types import Message, Receive, Scope, Send

from foveal.api import sse
from foveal.api.body import parse_object, read_body
from foveal.api.errors import error_body, json_response
from foveal.api.registry import wire_format_of
from foveal.api.wire_format import Events, RequestContext
from foveal.config.settings import ServerSettings
from foveal.errors import FovealError
from foveal.service.backend import Backend, RequestHandle

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache, no-transform"),
    (b"x-accel-buffering", b"no"),  # for nginx
]


class Exchange(Response):
    """A response that does the work itself, so that one `with` block covers the request's life."""

    def __init__(self, backend: Backend, settings: ServerSettings, model: str, path: str) -> None:
        super().__init__()
        self._backend, self._settings, self._model, self._path = backend, settings, model, path
        self._wire_format = wire_format_of(path)
        self._sent_last_event = False  # a client that hangs up after it has not left early

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        with self._backend.admit(request.state.trace) as handle:
            try:
                context = await self._read(request, handle)
            except ClientDisconnect:
                request.state.outcome = "client_left"
                return
            work = asyncio.create_task(self._respond(request, context, send))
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

    async def _read(self, request: Request, handle: RequestHandle) -> RequestContext:
        backend, settings = self._backend, self._settings
        data = await read_body(request, settings, handle.charge)
        limits = settings.max_json_depth, backend.settings.max_text_chars
        body = await asyncio.to_thread(parse_object, data, *limits)
        keep_alive = settings.keep_alive_interval
        return RequestContext(body, handle, self._model, backend.max_model_len, keep_alive)

    async def _respond(self, request: Request, context: RequestContext, send: Send) -> None:
        async def send_in_time(message: Message) -> None:
            async with asyncio.timeout(self._settings.client_timeout):
                await send(message)

        result = await self._wire_format.handlers[self._path](context)
        try:
            if isinstance(result, dict):
                await json_response(result)(request.scope, request.receive, send_in_time)
            else:
                await self._stream(request, result, send_in_time)
        except TimeoutError:
            request.state.outcome = "client_stalled"

    async def _stream(self, request: Request, events: Events, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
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
            ending = sse.event(error_body(error, self._path), self._wire_format.error_event_name)
        await send({"type": "http.response.body", "body": ending.encode()})
