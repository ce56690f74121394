"""Gives each error its HTTP status and headers, and the body of its path's wire format."""

from collections.abc import Mapping

from fastapi import Response

from foveal.api.json_writer import to_json
from foveal.api.registry import wire_format_of
from foveal.api.wire_format import Body
from foveal.errors import FovealError, OverloadedError, RequestError, UnavailableError

_STATUS_BY_CODE = {
    "invalid_api_key": 401,
    "origin_not_allowed": 403,
    "model_not_found": 404,
    "not_found": 404,
    "method_not_allowed": 405,
    "request_timeout": 408,
    "request_too_large": 413,
}
_HEADERS_BY_STATUS = {
    401: {"WWW-Authenticate": "Bearer"},
    408: {"Connection": "close"},
    429: {"Retry-After": "1"},
    503: {"Retry-After": "5"},
}


def json_response(
    value: Body, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(to_json(value), status, headers, "application/json")


def status_of(error: FovealError) -> int:
    if isinstance(error, RequestError):
        return _STATUS_BY_CODE.get(error.code or "", 400)
    if isinstance(error, OverloadedError):
        return 429
    return 503 if isinstance(error, UnavailableError) else 500


def error_body(error: FovealError, path: str) -> Body:
    return wire_format_of(path).error_body(error, status_of(error))


def error_response(error: FovealError, path: str) -> Response:
    status = status_of(error)
    return json_response(error_body(error, path), status, _HEADERS_BY_STATUS.get(status))
