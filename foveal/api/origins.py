"""Refuses requests from other sites' web pages.

CORS only hides a reply from such a page. Its request would still start work.
"""

import ipaddress
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from foveal.api import page
from foveal.api.errors import error_response
from foveal.api.root_path import route_path
from foveal.config.settings import ServerSettings
from foveal.errors import RequestError, quoted

# The server's page sends this header. Another site's page may only after a preflight request,
# which is refused.
_PAGE_HEADER = "x-foveal-page"
_DEFAULT_PORTS = {"http": ":80", "https": ":443"}


def allowed_origins(settings: ServerSettings) -> list[str]:
    """Returns --allowed-origins as a browser would write them."""
    origins = []
    for origin in settings.allowed_origins:
        origin = origin.lower().rstrip("/")
        scheme = origin.partition("://")[0]
        origins.append(origin.removesuffix(_DEFAULT_PORTS.get(scheme, "")))
    return origins


class RefuseForeignOrigins:
    """Answers 403 to an Origin that is neither the server's own nor allowed."""

    def __init__(self, app: ASGIApp, settings: ServerSettings) -> None:
        self._app = app
        self._settings = settings
        self._allowed = allowed_origins(settings)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or self._is_accepted(scope):
            return await self._app(scope, receive, send)
        origin = Headers(scope=scope)["origin"]
        error = RequestError(
            f"Web pages from {quoted(origin)} may not call this server. To allow them, start it "
            "with that origin in --allowed-origins.",
            code="origin_not_allowed",
        )
        scope["state"]["outcome"] = error.code
        return await error_response(error, route_path(scope))(scope, receive, send)

    def _is_accepted(self, scope: Scope) -> bool:
        headers = Headers(scope=scope)
        origin = headers.get("origin")
        if origin is None or origin in self._allowed or "*" in self._allowed:
            return True
        # A browser asks for the page's scripts with an Origin, and with no header of the page's.
        if route_path(scope) in page.PATHS:
            return True
        return _is_same_origin(origin, headers) and not self._may_be_rebound(scope, headers)

    def _may_be_rebound(self, scope: Scope, headers: Headers) -> bool:
        """Says whether a site may have pointed its own name at this machine (DNS rebinding).

        The browser then takes the server for that site, and only the name gives it away.
        """
        if self._settings.api_key or not self._is_loopback_only(scope):
            return False
        # No script can set this header, and the site has no certificate on this machine.
        if headers["origin"].startswith("https://") and _browser_says_same_origin(headers):
            return False
        name = _host_name(headers.get("host", ""))
        is_local_name = name in ("localhost", self._settings.host.lower())
        return not (is_local_name or name.endswith(".localhost") or _address(name))

    def _is_loopback_only(self, scope: Scope) -> bool:
        """Says whether the server is meant for this machine alone."""
        if self._settings.published_at:
            published = _address(_host_name(self._settings.published_at))
            return bool(published and published.is_loopback)
        listening = _address(self._settings.host)
        if listening and not listening.is_loopback:
            return False
        # --host may be a name, and Ray's proxy does not listen on it.
        reached = _address(scope["server"][0]) if scope.get("server") else None
        return reached is None or reached.is_loopback


def _is_same_origin(origin: str, headers: Headers) -> bool:
    """Says whether the browser sent the request to the origin of the page that made it."""
    scheme, _, authority = origin.lower().partition("://")
    if scheme not in _DEFAULT_PORTS:  # such as "null", from a file or a sandboxed frame
        return False
    host = headers.get("host", "").lower()
    if host in (authority, authority + _DEFAULT_PORTS[scheme]):
        return True
    # A proxy may have replaced Host, as nginx does by default.
    return _browser_says_same_origin(headers) or _PAGE_HEADER in headers


def _browser_says_same_origin(headers: Headers) -> bool:
    """Browsers send this header over HTTPS and to localhost alone."""
    return headers.get("sec-fetch-site") == "same-origin"


def _host_name(authority: str) -> str:
    try:
        return urlsplit(f"//{authority}").hostname or ""
    except ValueError:
        return ""


def _address(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(name)
    except ValueError:
        return None
