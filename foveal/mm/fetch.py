"""Downloads a link within one deadline and one size cap."""

import asyncio
import socket
import ssl
from collections.abc import Callable
from contextlib import aclosing
from http.cookiejar import CookieJar, DefaultCookiePolicy
from importlib.metadata import version

import httpcore
import httpx

from foveal.errors import RequestError, quoted
from foveal.mm.network import Guard, GuardedTransport
from foveal.mm.tunnel import TunnelRefusedError
from foveal.utils.inflate import InflateError, Inflater

Charge = Callable[[int], None]  # counts bytes as they arrive, and raises if there is no room

_MAX_REDIRECTS = 5
_MAX_DOWNLOADS = 256
_MAX_PORT = 65535
_NETWORK_ERRORS = (
    httpx.HTTPError,
    httpcore.NetworkError,
    httpcore.ProtocolError,
    httpcore.TimeoutException,
    OSError,
)


def too_many_bytes(limit: int) -> RequestError:
    return RequestError(
        f"the image is over {limit:,} bytes (--max-image-bytes). Send a smaller file.",
        code="image_too_large",
    )


def _failed(cause: str, remedy: str = "Check the link, or send a data URL") -> RequestError:
    return RequestError(f"{cause}. {remedy}.", code="image_fetch_failed")


class Fetcher:
    """Downloads the links that one guard allows."""

    def __init__(self, guard: Guard, max_bytes: int, timeout: float) -> None:
        self._max_bytes = max_bytes
        self._timeout = timeout
        self._downloads = asyncio.Semaphore(_MAX_DOWNLOADS)
        self._client = httpx.AsyncClient(
            transport=GuardedTransport(guard),
            headers={
                "User-Agent": f"foveal/{version('foveal')} (vision-language server; image fetch)",
                "Accept": "image/jpeg,image/png,image/*;q=0.9,*/*;q=0.5",
                "Accept-Encoding": "gzip",
            },
            # No cookies are kept, or one caller's would be sent with another's links.
            cookies=CookieJar(DefaultCookiePolicy(allowed_domains=[])),
            timeout=None,
        )

    async def fetch(self, link: str, charge: Charge) -> bytes:
        try:
            async with self._downloads, asyncio.timeout(self._timeout):
                return await self._follow(link, charge)
        except TimeoutError:
            cause = f"the download timed out after {self._timeout:g} s (--media-timeout)"
            raise _failed(cause) from None
        except (httpx.InvalidURL, ValueError):
            raise _failed("the link, or one that it redirects to, is not a valid URL") from None
        except InflateError as error:
            raise _failed(f"the link's compressed data {error}") from None
        except _NETWORK_ERRORS as error:
            raise _failed(_explain(error)) from None

    async def aclose(self) -> None:
        await self._client.aclose()

    async def _follow(self, link: str, charge: Charge) -> bytes:
        request = self._client.build_request("GET", link)
        # Redirects are followed here, because httpx reads a redirect's whole body, however large.
        for _ in range(_MAX_REDIRECTS + 1):
            url = request.url
            has_valid_port = 0 <= (url.port or 0) <= _MAX_PORT
            if url.scheme not in ("http", "https") or not url.host or not has_valid_port:
                raise httpx.InvalidURL("not an http link")
            async with aclosing(await self._client.send(request, stream=True)) as response:
                if response.next_request is None:
                    return await self._read(response, charge)
                request = response.next_request
        raise _failed(f"the link redirects more than {_MAX_REDIRECTS} times", "Use a direct link")

    async def _read(self, response: httpx.Response, charge: Charge) -> bytes:
        if response.status_code not in (200, 203):
            status = response.status_code
            raise _failed(f"the link returned {status} {httpx.codes.get_reason_phrase(status)}")
        declared = response.headers.get("Content-Length", "")
        if declared.isdecimal() and int(declared) > self._max_bytes:
            raise too_many_bytes(self._max_bytes)
        encoding = response.headers.get("Content-Encoding", "").lower()
        if encoding in ("br", "zstd", "compress"):
            raise _failed(f"the link's reply has the unsupported encoding {quoted(encoding)}")
        is_packed = encoding in ("gzip", "x-gzip", "deflate")
        inflater = Inflater(self._max_bytes) if is_packed else None

        chunks = []
        size = 0
        async for raw in response.aiter_raw():
            chunk = await asyncio.to_thread(inflater.feed, raw) if inflater else raw
            size += len(chunk)
            if max(size, response.num_bytes_downloaded) > self._max_bytes:
                raise too_many_bytes(self._max_bytes)
            charge(len(chunk))
            chunks.append(chunk)
            if inflater and inflater.has_trailing_bytes:
                break  # the file is whole, and browsers ignore such padding too
        if inflater:
            inflater.finish()
        return b"".join(chunks)


def _explain(error: BaseException) -> str:
    """Describes a network error. The library's message could quote the link or the host's reply."""
    cause: BaseException | None = error
    while cause:
        if isinstance(cause, socket.gaierror):
            return "the link's host name was not found"
        if isinstance(cause, ssl.SSLError):
            return "the link's host has no valid TLS certificate"
        cause = cause.__cause__ or cause.__context__
    if isinstance(error, httpx.ProxyError | TunnelRefusedError):
        return "the server's proxy refused the link"
    if isinstance(error, httpx.ConnectError | httpcore.ConnectError):
        return "could not connect to the link's host"
    return "the download was truncated, or the link's host does not speak HTTP"
