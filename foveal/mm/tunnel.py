"""Opens connections through an HTTP proxy, with CONNECT."""

import base64
import ssl
from typing import Any

import httpcore
import httpx


class TunnelRefusedError(httpcore.ConnectError):
    """The proxy was reached, and did not open the tunnel."""


class Tunnels(httpcore.AsyncNetworkBackend):
    """A network whose every connection is a tunnel through one proxy.

    httpcore's own tunnels cannot go to an address and then check a certificate against a name.
    """

    def __init__(self, proxy: httpx.Proxy, tls: ssl.SSLContext) -> None:
        self._proxy = proxy
        self._tls = tls

    async def connect_tcp(
        self, host: str, port: int, timeout: float | None = None, *args: Any, **options: Any
    ) -> httpcore.AsyncNetworkStream:
        target = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        request = self._connect_request(target.encode(), timeout)
        connection = httpcore.AsyncHTTPConnection(request.url.origin, self._tls)
        response = await connection.handle_async_request(request)
        if not httpx.codes.is_success(response.status):
            await connection.aclose()
            raise TunnelRefusedError
        stream: httpcore.AsyncNetworkStream = response.extensions["network_stream"]
        return stream

    def _connect_request(self, target: bytes, timeout: float | None) -> httpcore.Request:
        headers = [(b"Host", target)]
        if self._proxy.raw_auth:
            credentials = base64.b64encode(b":".join(self._proxy.raw_auth))
            headers.append((b"Proxy-Authorization", b"Basic " + credentials))
        url = httpcore.URL(
            scheme=self._proxy.url.raw_scheme,
            host=self._proxy.url.raw_host,
            port=self._proxy.url.port,
            target=target,
        )
        timeouts = {"connect": timeout, "read": timeout}
        return httpcore.Request("CONNECT", url, headers=headers, extensions={"timeout": timeouts})
