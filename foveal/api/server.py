"""Runs the app on uvicorn. It binds the port first, logs when it is ready, and drains on exit."""

import asyncio
import errno
import gc
import logging
import signal
import socket
import ssl

from foveal.api.app import create_app
from foveal.api.connections import Connections
from foveal.api.uvicorn_server import UvicornServer
from foveal.config.settings import ServerSettings
from foveal.errors import ConfigError, brief
from foveal.service.catalog.base import Catalog

logger = logging.getLogger(__name__)

_BACKLOG = 4096


async def serve(catalog: Catalog, options: ServerSettings) -> None:
    """Serves until a signal. Raises if the catalog cannot start, or can never serve again."""
    tls = _load_certificate(options)
    listener = _listen(options.host, options.port)
    server = UvicornServer(create_app(catalog, options))
    connections = Connections(server, options.client_timeout, tls)
    # Both start now, so that /health/live answers while the model loads.
    http = asyncio.create_task(server.run())
    accepting = asyncio.create_task(connections.accept_forever(listener))

    signals: asyncio.Queue[int] = asyncio.Queue()
    loop = asyncio.get_running_loop()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda n, _: loop.call_soon_threadsafe(signals.put_nowait, n))

    async def finishes(task: asyncio.Task[object]) -> bool:
        """Waits for the task or a signal, and says whether the task ended first."""
        signalled = asyncio.create_task(signals.get())
        await asyncio.wait([task, signalled, accepting], return_when=asyncio.FIRST_COMPLETED)
        signalled.cancel()
        if accepting.done():
            accepting.result()
        if task.done():
            task.result()
        return task.done()

    logger.info("Loading %s", catalog.settings.model)
    starting = asyncio.create_task(catalog.start())
    try:
        if not await finishes(starting):
            return
        gc.enable()
        for line in starting.result().splitlines():
            logger.info(line)
        logger.info("foveal is ready at %s", _url(options, listener))
        await finishes(asyncio.create_task(catalog.watch()))
        await finishes(asyncio.create_task(catalog.drain(options.shutdown_grace)))
    finally:
        starting.cancel()
        await catalog.aclose()
        accepting.cancel()
        server.stop()
        await http


def _load_certificate(options: ServerSettings) -> ssl.SSLContext | None:
    if not options.ssl_certfile:
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(options.ssl_certfile, options.ssl_keyfile, password="")
    except OSError as error:
        raise ConfigError(
            f"--ssl-certfile and --ssl-keyfile cannot be used ({brief(error)}); give a PEM "
            "certificate and its unencrypted key."
        ) from None
    return context


def _listen(host: str, port: int) -> socket.socket:
    try:
        entries = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, *_, address = min(entries, key=lambda entry: entry[0] != socket.AF_INET)
        listener = socket.create_server(address, family=family, backlog=_BACKLOG)
    except (OSError, UnicodeError) as error:
        number = getattr(error, "errno", None)
        if number in (errno.EADDRINUSE, errno.EACCES):
            problem = "is already in use" if number == errno.EADDRINUSE else "needs root"
            other_port = port + 1 if 1024 <= port < 65535 else 8000
            raise ConfigError(
                f"--port {port} {problem}; use another, such as --port {other_port}."
            ) from None
        raise ConfigError(
            f"--host {host} is not an address of this machine; use --host 127.0.0.1, or "
            "--host 0.0.0.0 for all of them."
        ) from None
    # Connections inherit this. Without it, a small write waits until the last is acknowledged.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _url(options: ServerSettings, listener: socket.socket) -> str:
    host = f"[{options.host}]" if ":" in options.host else options.host
    scheme = "https" if options.ssl_certfile else "http"
    port = listener.getsockname()[1]
    return f"{scheme}://{host}:{port}"
