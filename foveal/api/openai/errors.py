"""OpenAI's error body."""

from typing_extensions import TypedDict

from foveal.errors import FovealError

_TYPES_BY_STATUS = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class OpenAIError(TypedDict):
    message: str
    type: str
    param: str | None
    code: str | None


class OpenAIErrorBody(TypedDict):
    error: OpenAIError


def error_body(error: FovealError, status: int) -> OpenAIErrorBody:
    kind = _TYPES_BY_STATUS.get(status, "invalid_request_error" if status < 500 else "server_error")
    return {"error": OpenAIError(message=str(error), type=kind, param=error.param, code=error.code)}
