"""Accepts connections within the limit on open files, and closes those that send no request.

uvicorn has neither a deadline for a request's headers nor a bound on idle connections.
"""

import asyncio
import logging
import resource
import socket
import ssl
import time
from collections.abc import Callable
from contextlib import suppress
from typing import cast

from starlette.types import Receive, Scope, Send

from foveal.api.uvicorn_server import UvicornServer

logger = logging.getLogger(__name__)

_WANTED_FILES = 65_536
_RESERVED_FILES = 512  # for downloads, pipes and files
_MIN_IDLE_SECONDS = 0.25  # that a new connection has for its request, even when there is no room
_MAX_CROWDED_HANDSHAKE_SECONDS = 2
_POLL_SECONDS = 0.02


class Connections:
    """Accepts a listener's connections, and keeps their number within the limit on open files."""

    def __init__(
        self, server: UvicornServer, client_timeout: float, tls: ssl.SSLContext | None = None
    ) -> None:
        self.server = server
        self.client_timeout = client_timeout
        self.num_open = 0
        self.idle_since: dict[_Connection, float] = {}  # those with no request, oldest first
        num_files = _raise_open_file_limit()
        self._max_open = num_files - min(_RESERVED_FILES, num_files // 2)
        self._has_warned = False
        self._tls = tls
        self._handshakes: dict[asyncio.Task[None], float] = {}  # with their starts, oldest first

    async def accept_forever(self, listener: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        listener.setblocking(False)
        while True:
            try:
                client, _ = await loop.sock_accept(listener)
            except ConnectionError:  # it was reset while it waited
                continue
            except (OSError, MemoryError):  # something else has used up the descriptors or memory
                await self._make_room()
                continue
            while self.num_open + len(self._handshakes) >= self._max_open:
                await self._make_room()
            if self._tls:  # a slow handshake must not hold up the next client
                task = asyncio.create_task(self._connect(client))
                self._handshakes[task] = time.monotonic()
                task.add_done_callback(self._handshakes.pop)
            else:
                await self._connect(client)

    async def _connect(self, client: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        timeout = self.client_timeout if self._tls else None
        with suppress(OSError, MemoryError):
            await loop.connect_accepted_socket(
                lambda: _Connection(self), client, ssl=self._tls, ssl_handshake_timeout=timeout
            )

    async def _make_room(self) -> None:
        """Closes the connection that has been idle for longest, or else waits a moment."""
        if not self._has_warned:
            self._has_warned = True
            logger.warning(
                "%s connections are open, which nears the limit on open files (ulimit -n). "
                "Idle ones are now closed to make room, and otherwise new ones wait.",
                f"{self.num_open:,}",
            )
        oldest = next((c for c in self.idle_since if not c.transport.get_write_buffer_size()), None)
        if oldest and time.monotonic() - self.idle_since[oldest] > _MIN_IDLE_SECONDS:
            oldest.transport.abort()
            await asyncio.sleep(0)
            return
        if self._handshakes:
            task, started = next(iter(self._handshakes.items()))
            if time.monotonic() - started > _MAX_CROWDED_HANDSHAKE_SECONDS:
                task.cancel()
        await asyncio.sleep(_POLL_SECONDS)


class _Connection(asyncio.Protocol):
    """Passes everything on to uvicorn's protocol, and keeps a deadline between requests.

    The deadline runs from connecting, from a later request's first byte, and while the end of a
    reply is unread. A connection that is merely kept alive is left to uvicorn's own timeout.
    """

    transport: asyncio.Transport

    def __init__(self, connections: Connections) -> None:
        self._connections = connections
        self._http = connections.server.new_protocol(self._run_request)
        self._deadline: asyncio.TimerHandle | None = None
        self._reading_deadline: asyncio.TimerHandle | None = None
        self._num_requests = 0  # a pipelined one may start before the last has returned

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self._connections.num_open += 1
        self._connections.idle_since[self] = time.monotonic()
        self._start_deadline()
        self._http.connection_made(transport)

    def connection_lost(self, error: Exception | None) -> None:
        self._connections.num_open -= 1
        self._stop_idling()
        self._num_requests += 1  # so that it never counts as idle again
        self._http.connection_lost(error)

    def data_received(self, data: bytes) -> None:
        if not self._num_requests:
            self._start_deadline()
        self._http.data_received(data)

    def pause_writing(self) -> None:
        self._http.pause_writing()

    def resume_writing(self) -> None:
        self._http.resume_writing()

    async def _run_request(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._num_requests += 1
        self._stop_idling()
        try:
            await self._connections.server.app(scope, receive, send)
        finally:
            self._num_requests -= 1
            if not self._num_requests:
                self._connections.idle_since[self] = time.monotonic()
                if self.transport.get_write_buffer_size():
                    self._reading_deadline = self._call_later(self._abort_if_unread)

    def _start_deadline(self) -> None:
        if self._deadline is None:
            self._deadline = self._call_later(self.transport.abort)

    def _call_later(self, callback: Callable[[], None]) -> asyncio.TimerHandle:
        return asyncio.get_running_loop().call_later(self._connections.client_timeout, callback)

    def _abort_if_unread(self) -> None:
        if self.transport.get_write_buffer_size():
            self.transport.abort()

    def _stop_idling(self) -> None:
        self._connections.idle_since.pop(self, None)
        for timer in filter(None, [self._deadline, self._reading_deadline]):
            timer.cancel()
        self._deadline = self._reading_deadline = None


def _raise_open_file_limit() -> int:
    """Raises the soft limit, whose usual 1,024 is below the queue's size, and returns it."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY:
        return _WANTED_FILES
    wanted = _WANTED_FILES if hard == resource.RLIM_INFINITY else min(hard, _WANTED_FILES)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]
