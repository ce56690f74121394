"""Anthropic's error body."""

from typing import Literal

from typing_extensions import TypedDict

from foveal.errors import FovealError

_TYPES_BY_STATUS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}


class AnthropicError(TypedDict):
    type: str
    message: str


class AnthropicErrorBody(TypedDict):
    type: Literal["error"]
    error: AnthropicError


def error_body(error: FovealError, status: int) -> AnthropicErrorBody:
    kind = _TYPES_BY_STATUS.get(status, "invalid_request_error" if status < 500 else "api_error")
    # Anthropic's clients shorten a conversation when they read these words.
    opening = "prompt is too long: " if error.code == "context_length_exceeded" else ""
    return {"type": "error", "error": {"type": kind, "message": f"{opening}{error}"}}
