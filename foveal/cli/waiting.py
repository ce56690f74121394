"""Tells a server that is still loading from a wrong address, and waits for it.

While they load, foveal and llama.cpp answer 503. vLLM holds its port, but refuses connections.
"""

import asyncio
import re
import socket
import sys
import time

import httpx
import psutil

from foveal.cli.terminal import escaped
from foveal.errors import ConfigError

LOADING_SECONDS = 3600  # a large model may have to be downloaded first
BUSY_SECONDS = 120  # for a server that is full, or a gateway whose server is away
BUSY_STATUSES = (429, 502, 503, 504)
LOOPBACK_HOSTS = ("localhost", "127.0.0.1", "::1")
_PAUSE_SECONDS = 1


class ServerWait:
    """One wait for a server, which is announced once."""

    def __init__(self, url: httpx.URL) -> None:
        self._url = url
        self._started = time.monotonic()
        self.is_announced = False

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._started

    async def pause(self, state: str, limit: float) -> None:
        """Sleeps until the next try, or raises if the wait has lasted `limit` seconds."""
        if self.seconds > limit:
            raise ConfigError(
                f"{self._url} is still {state} after {limit / 60:g} minutes; see the server's log, "
                "and run the command again once it is ready."
            )
        if not self.is_announced:
            self.is_announced = True
            clear_line = "\r\x1b[K" if sys.stderr.isatty() else ""
            notice = f"{self._url} is {state}. Waiting for up to {limit / 60:g} minutes."
            print(clear_line + escaped(notice), file=sys.stderr, flush=True)
        await asyncio.sleep(_PAUSE_SECONDS)

    async def pause_for_loading(self) -> None:
        await self.pause("loading its model", LOADING_SECONDS)


def is_loading(response: httpx.Response) -> bool:
    """Says whether a reply is foveal's or llama.cpp's word that the model is not there yet."""
    if response.status_code != 503:
        return False
    text = response.text.lower()
    return "not_ready" in text or (bool(re.search(r"\bloading\b", text)) and "fail" not in text)


def is_port_reserved(url: httpx.URL) -> bool:
    """Says whether a server on this machine has bound the URL's port and does not listen yet.

    No table of sockets lists such a port. It shows in that it can be bound only with
    SO_REUSEADDR, which servers set, while no closed connection lingers on it.
    """
    if url.host not in (*LOOPBACK_HOSTS, "0.0.0.0") or url.port is None:
        return False
    host = "::1" if url.host == "::1" else "127.0.0.1"
    if _can_bind(host, url.port, reuses_address=False):
        return False
    if not _can_bind(host, url.port, reuses_address=True):
        return False
    addresses = [connection.laddr for connection in psutil.net_connections("tcp")]
    return not any(address and address.port == url.port for address in addresses)


def _can_bind(host: str, port: int, reuses_address: bool) -> bool:
    try:
        with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, reuses_address)
            probe.bind((host, port))
    except (OSError, OverflowError):
        return False
    return True
