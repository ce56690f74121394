"""Decides which hosts a link may reach, and connects only to addresses that were checked."""

import asyncio
import ipaddress
import socket
import urllib.request
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from typing import Any

import httpcore
import httpx

from foveal.errors import RequestError, quoted

Resolver = Callable[[str], Awaitable[list[str]]]

# IPv6 ranges whose last 32 bits are an IPv4 address: mapped, compatible and NAT64.
_CARRIERS = [ipaddress.ip_network(net) for net in ("::ffff:0:0/96", "::/96", "64:ff9b::/96")]
_LIMITS = httpx.Limits(max_connections=None, max_keepalive_connections=32)


async def resolve(host: str) -> list[str]:
    found = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
    return list(dict.fromkeys(str(entry[4][0]) for entry in found))


def is_public(address: str) -> bool:
    ip = ipaddress.ip_address(address)
    if isinstance(ip, ipaddress.IPv6Address):
        if ip.is_site_local:
            return False
        carried = any(ip in network for network in _CARRIERS)
        ip = ipaddress.IPv4Address(ip.packed[-4:]) if carried else ip.sixtofour or ip
    return ip.is_global and not ip.is_multicast


def _canonical(host: str) -> str:
    return httpx.URL(host=host.strip("[]").rstrip(".")).raw_host.decode().lower()


class Guard(httpcore.AsyncNetworkBackend):
    """Checks a host's addresses as it connects, so that DNS cannot change them after the check."""

    def __init__(
        self, allow_private: bool, hosts: tuple[str, ...] = (), resolver: Resolver = resolve
    ) -> None:
        self._hosts = {_canonical(host) for host in hosts}
        self._allow_private = allow_private or bool(hosts)
        self._resolve = resolver
        self._network = httpcore.AnyIOBackend()

    def check_name(self, host: str) -> None:
        if self._hosts and _canonical(host) not in self._hosts:
            raise RequestError(
                f"the host {quoted(host)} is not in the server's --allowed-media-domains. "
                "Send the image as a data URL.",
                code="media_not_allowed",
            )

    async def check_addresses(self, host: str) -> list[str]:
        addresses = await self._resolve(host)
        if not self._allow_private and not all(map(is_public, addresses)):
            raise RequestError(
                f"the host {quoted(host)} has a private address. Send the image as a data URL, or "
                "start the server with --allow-private-media or --allowed-media-domains.",
                code="media_not_allowed",
            )
        return addresses

    async def connect_tcp(
        self, host: str, port: int, *args: Any, **options: Any
    ) -> httpcore.AsyncNetworkStream:
        *others, last = await self.check_addresses(host)
        for address in others:
            # A dead IPv6 route must not use up the download's whole deadline.
            with suppress(httpcore.ConnectError, httpcore.ConnectTimeout):
                return await self._network.connect_tcp(address, port, timeout=2)
        return await self._network.connect_tcp(last, port)


class _Body(httpx.AsyncByteStream):
    def __init__(self, response: httpcore.Response) -> None:
        self._response = response

    def __aiter__(self) -> AsyncIterator[bytes]:
        return self._response.aiter_stream()

    async def aclose(self) -> None:
        await self._response.aclose()


class GuardedTransport(httpx.AsyncBaseTransport):
    """Sends each request directly through the guard, or through the environment's proxy."""

    def __init__(self, guard: Guard) -> None:
        self._guard = guard
        self._tls = httpx.create_ssl_context()
        self._direct = httpcore.AsyncConnectionPool(
            self._tls,
            max_connections=_LIMITS.max_connections,
            max_keepalive_connections=_LIMITS.max_keepalive_connections,
            keepalive_expiry=_LIMITS.keepalive_expiry,
            network_backend=guard,
        )
        self._proxies: dict[str, httpx.AsyncHTTPTransport] = {}

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        url = request.url
        host = url.raw_host.decode()
        self._guard.check_name(host)
        if proxy := self._proxy_for(url):
            # The proxy resolves the name itself, and may know names that this machine does not.
            with suppress(socket.gaierror):
                await self._guard.check_addresses(host)
            return await proxy.handle_async_request(request)
        target = httpcore.URL(
            scheme=url.raw_scheme, host=url.raw_host, port=url.port, target=url.raw_path
        )
        response = await self._direct.handle_async_request(
            httpcore.Request(request.method, target, headers=request.headers.raw)
        )
        return httpx.Response(response.status, headers=response.headers, stream=_Body(response))

    async def aclose(self) -> None:
        await self._direct.aclose()
        for proxy in self._proxies.values():
            await proxy.aclose()

    def _proxy_for(self, url: httpx.URL) -> httpx.AsyncHTTPTransport | None:
        proxies = urllib.request.getproxies()
        address = proxies.get(url.scheme) or proxies.get("all")
        if not address or urllib.request.proxy_bypass(url.netloc.decode()):
            return None
        if address not in self._proxies:
            proxy = address if "://" in address else f"http://{address}"
            self._proxies[address] = httpx.AsyncHTTPTransport(
                self._tls, proxy=proxy, limits=_LIMITS
            )
        return self._proxies[address]
