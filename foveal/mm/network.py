"""Decides which hosts a link may reach, and connects only to addresses that were checked."""

import asyncio
import ipaddress
import socket
import ssl
import urllib.request
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from typing import Any

import httpcore
import httpx

from foveal.errors import RequestError, quoted
from foveal.mm.tunnel import TunnelRefusedError, Tunnels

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
        if any(ip in network for network in _CARRIERS):
            ip = ipaddress.IPv4Address(ip.packed[-4:])
        elif ip.sixtofour:
            ip = ip.sixtofour
    return ip.is_global and not ip.is_multicast


def _canonical(host: str) -> str:
    return httpx.URL(host=host.strip("[]").rstrip(".")).raw_host.decode().lower()


class Guard:
    """Says which hosts and addresses a link may reach."""

    def __init__(
        self, allow_private: bool, hosts: tuple[str, ...] = (), resolver: Resolver = resolve
    ) -> None:
        self.allows_private = allow_private or bool(hosts)
        self._hosts = {_canonical(host) for host in hosts}
        self._resolve = resolver

    def check_name(self, host: str) -> None:
        if self._hosts and _canonical(host) not in self._hosts:
            raise RequestError(
                f"the host {quoted(host)} is not in the server's --allowed-media-domains. "
                "Send the image as a data URL.",
                code="media_not_allowed",
            )

    async def check_addresses(self, host: str) -> list[str]:
        addresses = await self._resolve(host)
        if not self.allows_private and not all(map(is_public, addresses)):
            raise RequestError(
                f"the host {quoted(host)} has a private address. Send the image as a data URL, or "
                "start the server with --allow-private-media or --allowed-media-domains.",
                code="media_not_allowed",
            )
        return addresses


class _GuardedNetwork(httpcore.AsyncNetworkBackend):
    """Checks a host's addresses as it connects, so that DNS cannot change them after the check."""

    def __init__(self, guard: Guard, network: httpcore.AsyncNetworkBackend) -> None:
        self._guard = guard
        self._network = network

    async def connect_tcp(
        self, host: str, port: int, *args: Any, **options: Any
    ) -> httpcore.AsyncNetworkStream:
        *others, last = await self._guard.check_addresses(host)
        for address in others:
            # A dead IPv6 route must not use up the download's whole deadline.
            with suppress(httpcore.ConnectError, httpcore.TimeoutException):
                return await self._network.connect_tcp(address, port, timeout=2)
        return await self._network.connect_tcp(last, port)


class _Body(httpx.AsyncByteStream):
    def __init__(self, response: httpcore.Response) -> None:
        self._response = response

    def __aiter__(self) -> AsyncIterator[bytes]:
        return self._response.aiter_stream()

    async def aclose(self) -> None:
        await self._response.aclose()


class _CheckedTransport(httpx.AsyncBaseTransport):
    """Speaks HTTP and TLS to a link's host by its name, over a connection to a checked address."""

    def __init__(
        self, guard: Guard, network: httpcore.AsyncNetworkBackend, tls: ssl.SSLContext
    ) -> None:
        self._pool = httpcore.AsyncConnectionPool(
            tls,
            max_connections=_LIMITS.max_connections,
            max_keepalive_connections=_LIMITS.max_keepalive_connections,
            keepalive_expiry=_LIMITS.keepalive_expiry,
            network_backend=_GuardedNetwork(guard, network),
        )

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        url = request.url
        target = httpcore.URL(
            scheme=url.raw_scheme, host=url.raw_host, port=url.port, target=url.raw_path
        )
        response = await self._pool.handle_async_request(
            httpcore.Request(request.method, target, headers=request.headers.raw)
        )
        return httpx.Response(response.status, headers=response.headers, stream=_Body(response))

    async def aclose(self) -> None:
        await self._pool.aclose()


class _CheckedProxyTransport(httpx.AsyncBaseTransport):
    """Gives a proxy only checked addresses. It could resolve a name to some other address."""

    def __init__(self, guard: Guard, proxy: httpx.Proxy, tls: ssl.SSLContext) -> None:
        self._guard = guard
        self._is_socks = proxy.url.scheme.startswith("socks")
        self._tunnelled = _CheckedTransport(guard, Tunnels(proxy, tls), tls)
        # No connection is kept, as the next link to its address may have another name.
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        self._forwarded = httpx.AsyncHTTPTransport(tls, proxy=proxy, limits=limits)

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        try:
            return await self._send(request)
        except socket.gaierror:
            raise RequestError(
                f"the host {quoted(request.url.host)} was not found, so its address cannot be "
                "checked. Check the link. If only the proxy knows that name, start the server with "
                "--allowed-media-domains or --allow-private-media.",
                code="media_not_allowed",
            ) from None

    async def aclose(self) -> None:
        await self._tunnelled.aclose()
        await self._forwarded.aclose()

    async def _send(self, request: httpx.Request) -> httpx.Response:
        if self._is_socks:
            return await self._forward(request)
        # A tunnel comes first, since a proxy that forwards a request may replace its Host header.
        try:
            return await self._tunnelled.handle_async_request(request)
        except TunnelRefusedError:
            if request.url.scheme == "https":
                raise
        return await self._forward(request)  # many proxies open tunnels to port 443 alone

    async def _forward(self, request: httpx.Request) -> httpx.Response:
        """Has the proxy send the request, with an address in place of the link's name."""
        host = request.url.raw_host.decode()
        addresses = await self._guard.check_addresses(host)
        ipv4_addresses = [address for address in addresses if ":" not in address]
        by_address = httpx.Request(
            request.method,
            request.url.copy_with(host=(ipv4_addresses or addresses)[0]),
            headers=request.headers,
            extensions={"sni_hostname": host} if request.url.scheme == "https" else {},
        )
        return await self._forwarded.handle_async_request(by_address)


class GuardedTransport(httpx.AsyncBaseTransport):
    """Sends each request within the guard's rules, directly or through the environment's proxy."""

    def __init__(self, guard: Guard) -> None:
        self._guard = guard
        self._tls = httpx.create_ssl_context()
        self._direct = _CheckedTransport(guard, httpcore.AnyIOBackend(), self._tls)
        self._proxies: dict[str, httpx.AsyncBaseTransport] = {}

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        self._guard.check_name(request.url.raw_host.decode())
        return await self._transport_for(request.url).handle_async_request(request)

    async def aclose(self) -> None:
        await self._direct.aclose()
        for proxy in self._proxies.values():
            await proxy.aclose()

    def _transport_for(self, url: httpx.URL) -> httpx.AsyncBaseTransport:
        proxies = urllib.request.getproxies()
        address = proxies.get(url.scheme) or proxies.get("all")
        if not address or urllib.request.proxy_bypass(url.netloc.decode()):
            return self._direct
        if address not in self._proxies:
            self._proxies[address] = self._open_proxy(address)
        return self._proxies[address]

    def _open_proxy(self, address: str) -> httpx.AsyncBaseTransport:
        proxy = httpx.Proxy(address if "://" in address else f"http://{address}")
        if self._guard.allows_private:  # any address will do, so the proxy may look the name up
            return httpx.AsyncHTTPTransport(self._tls, proxy=proxy, limits=_LIMITS)
        return _CheckedProxyTransport(self._guard, proxy, self._tls)
