"""Runs uvicorn on connections that foveal accepts itself.

Every use of uvicorn's undocumented names is here: `Server.capture_signals`, `Server.server_state`,
`Config.http_protocol_class` with its arguments, and a protocol's `app`. pyproject.toml caps uvicorn
at the minor version that these were tested with.
"""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn
from starlette.types import ASGIApp


class _ServerWithoutSignals(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Leaves signals to foveal, because uvicorn would cut open streams without an error."""
        yield


class UvicornServer:
    """A uvicorn server that listens on no socket, and serves the connections that it is given."""

    def __init__(self, app: ASGIApp) -> None:
        self._config = uvicorn.Config(
            app,
            http="h11",  # httptools is hardly faster here, and puts no limit on a request's headers
            lifespan="off",
            log_config=None,
            access_log=False,
            ws="none",
            timeout_keep_alive=75,  # longer than clients' and proxies', so that they close first
            timeout_graceful_shutdown=2,
        )
        self._server = _ServerWithoutSignals(self._config)
        self._config.load()
        self.app: ASGIApp = self._config.loaded_app  # inside uvicorn's own middleware

    def new_protocol(self, app: ASGIApp) -> asyncio.Protocol:
        """Returns the protocol for one connection, which sends its requests to `app`."""
        protocol = self._config.http_protocol_class(self._config, self._server.server_state, {})  # type: ignore[call-arg]
        protocol.app = app  # type: ignore[attr-defined]
        return protocol

    async def run(self) -> None:
        await self._server.serve(sockets=[])

    def stop(self) -> None:
        """Makes `run` close the connections and return."""
        self._server.should_exit = True
