"""Runs one POST from admission to its last byte, and stops its work if the client leaves."""

import asyncio
from contextlib import aclosing
from typing import Any

from fastapi import Request, Response
from starlette.requests import ClientDisconnect
from starlette.types import Message, Receive, Scope, Send

from foveal.api.body import parse_object, read_body
from foveal.api.openai.errors import error_body, json_response, to_json
from foveal.api.openai.replies import DONE
from foveal.config.settings import ServerSettings
from foveal.errors import FovealError
from foveal.service.backend import Backend, Events, Visit

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache, no-transform"),
    (b"x-accel-buffering", b"no"),  # for nginx
]


class Exchange(Response):
    """A response that does the work itself, so that one `with` block covers the request's life."""

    def __init__(self, backend: Backend, settings: ServerSettings, path: str) -> None:
        super().__init__()
        self._backend, self._settings, self._path = backend, settings, path
        self._has_said_all = False  # clients hang up at [DONE], which is no leaving early

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        with self._backend.admit(request.state.trace) as visit:
            try:
                body = await self._read(request, visit)
            except ClientDisconnect:
                request.state.outcome = "client_left"
                return
            work = asyncio.create_task(self._respond(request, visit, body, send))
            leaving = asyncio.ensure_future(receive())  # all that can follow the body
            try:
                await asyncio.wait([work, leaving], return_when=asyncio.FIRST_COMPLETED)
                if work.done():
                    work.result()
                elif not self._has_said_all:
                    request.state.outcome = "client_left"
            finally:
                work.cancel()
                leaving.cancel()

    async def _read(self, request: Request, visit: Visit) -> dict[str, Any]:
        body = await read_body(request, self._settings, visit.charge)
        limits = self._settings.max_json_depth, self._backend.settings.max_text_chars
        return await asyncio.to_thread(parse_object, body, *limits)

    async def _respond(
        self, request: Request, visit: Visit, body: dict[str, Any], send: Send
    ) -> None:
        async def send_in_time(message: Message) -> None:
            async with asyncio.timeout(self._settings.client_timeout):
                await send(message)
            self._has_said_all |= message.get("body", b"").endswith(DONE.encode())

        result = await visit.answer(self._path, body)
        try:
            if isinstance(result, dict):
                await json_response(result)(request.scope, request.receive, send_in_time)
            else:
                await _stream(request, result, send_in_time)
        except TimeoutError:
            request.state.outcome = "client_stalled"


async def _stream(request: Request, events: Events, send: Send) -> None:
    await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
    last = ""
    try:
        async with aclosing(events):
            async for event in events:
                await send(
                    {"type": "http.response.body", "body": event.encode(), "more_body": True}
                )
    except FovealError as error:
        # A stream that simply ended would be taken for a whole answer.
        request.state.outcome = error.code or "error"
        last = f"data: {to_json(error_body(error))}\n\n"
    await send({"type": "http.response.body", "body": last.encode()})
