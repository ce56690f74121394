"""Anthropic's wire format: messages, and counting their tokens."""

from foveal.api.anthropic import messages, requests
from foveal.api.wire_format import Json, Route, WireFormat
from foveal.errors import FovealError

_TYPES_BY_STATUS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}


def _error_body(error: FovealError, status: int) -> Json:
    kind = _TYPES_BY_STATUS.get(status, "invalid_request_error" if status < 500 else "api_error")
    # Anthropic's clients shorten a conversation when they read these words.
    opening = "prompt is too long: " if error.code == "context_length_exceeded" else ""
    return {"type": "error", "error": {"type": kind, "message": f"{opening}{error}"}}


ANTHROPIC = WireFormat(
    routes={
        "/v1/messages": Route(requests.read_request, messages.respond),
        "/v1/messages/count_tokens": Route(requests.read_chat, messages.count_tokens),
    },
    error_body=_error_body,
    last_event=messages.LAST_EVENT,
    error_event_name="error",
)
