"""Serves the web page at the server's root."""

from importlib.resources import files
from pathlib import PurePath

from fastapi import Request, Response

_FOLDER = files(__name__)
_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
_ASSETS = sorted(file.name for file in _FOLDER.iterdir() if file.name.endswith((".css", ".js")))
_ASSET_PATHS = [f"/{name}" for name in _ASSETS]
PATHS = ("/", *_ASSET_PATHS)

# Even markup that got into the page could run no script and load nothing from elsewhere.
_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "connect-src 'self'",
    "img-src data:",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
)
_HEADERS = {
    "Cache-Control": "no-cache",
    "Content-Security-Policy": "; ".join(_POLICY),
    "X-Content-Type-Options": "nosniff",
}


async def serve(request: Request) -> Response:
    name = request.scope["route"].path.removeprefix("/") or "index.html"
    media_type = _MEDIA_TYPES[PurePath(name).suffix]
    return Response((_FOLDER / name).read_bytes(), headers=_HEADERS, media_type=media_type)
