"""Serves the web page at the server's root."""

from importlib.resources import files

from fastapi import Request, Response

_SCRIPTS = ("page", "chat", "dom", "pending", "server", "turn")
_FILES = {
    "/": ("index.html", "text/html"),
    "/page.css": ("page.css", "text/css"),
    **{f"/{name}.js": (f"{name}.js", "text/javascript") for name in _SCRIPTS},
}
PATHS = tuple(_FILES)
_HEADERS = {
    "Cache-Control": "no-cache",
    "Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
}


async def serve(request: Request) -> Response:
    name, kind = _FILES[request.scope["route"].path]
    return Response((files(__name__) / name).read_bytes(), headers=_HEADERS, media_type=kind)
