"""Serves the routes under --root-path, whether or not the proxy in front strips that prefix."""

from collections.abc import Sequence
from urllib.parse import quote

from starlette.responses import RedirectResponse
from starlette.routing import BaseRoute, Match
from starlette.types import ASGIApp, Receive, Scope, Send


def route_path(scope: Scope) -> str:
    """Returns a request's path without the prefix, as the routes are named."""
    path: str = scope["path"]
    return path.removeprefix(scope["root_path"])


class UnderRootPath:
    """Gives each request the form that ASGI prescribes: its `path` begins with its `root_path`."""

    def __init__(self, app: ASGIApp, prefix: str | None, routes: Sequence[BaseRoute]) -> None:
        self._app = app
        self._prefix = prefix
        self._routes = routes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        # Ray Serve passes its application's route_prefix in the scope.
        prefix = self._prefix or scope.get("root_path", "").rstrip("/")
        path = scope["path"]
        if prefix and not self._has_prefix(scope, prefix):
            path = prefix + path
        if prefix and path == prefix:  # the page's links are relative, so its URL ends in a slash
            return await RedirectResponse(quote(prefix) + "/")(scope, receive, send)
        return await self._app({**scope, "path": path, "root_path": prefix}, receive, send)

    def _has_prefix(self, scope: Scope, prefix: str) -> bool:
        if not f"{scope['path']}/".startswith(f"{prefix}/"):
            return False
        # Under the prefix /v1, the path /v1/models comes from a proxy that has stripped it.
        unprefixed = {**scope, "root_path": ""}
        return all(route.matches(unprefixed)[0] is Match.NONE for route in self._routes)
