"""Errors in OpenAI's form."""

import json
from collections.abc import Mapping
from typing import Any

from fastapi import Response

from foveal.errors import FovealError, OverloadedError, RequestError, UnavailableError

_STATUS_BY_CODE = {
    "invalid_api_key": 401,
    "model_not_found": 404,
    "not_found": 404,
    "method_not_allowed": 405,
    "request_timeout": 408,
    "request_too_large": 413,
}


def to_json(value: Any) -> str:
    """ASCII, since some clients split a stream's lines at U+2028 and its kin."""
    return json.dumps(value, separators=(",", ":"), allow_nan=False)


def json_response(
    value: Any, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(to_json(value), status, headers, "application/json")


def status_of(error: FovealError) -> int:
    if isinstance(error, RequestError):
        return _STATUS_BY_CODE.get(error.code or "", 400)
    if isinstance(error, OverloadedError):
        return 429
    return 503 if isinstance(error, UnavailableError) else 500


def error_body(error: FovealError) -> dict[str, Any]:
    status = status_of(error)
    usual = "invalid_request_error" if status < 500 else "server_error"
    kind = {401: "authentication_error", 429: "rate_limit_error"}.get(status, usual)
    return {
        "error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}
    }


def error_response(error: FovealError) -> Response:
    status = status_of(error)
    headers = {
        401: {"WWW-Authenticate": "Bearer"},
        408: {"Connection": "close"},
        429: {"Retry-After": "1"},
        503: {"Retry-After": "5"},
    }
    return json_response(error_body(error), status, headers.get(status))
