"""OpenAI's error body."""

from foveal.api.wire_format import Json
from foveal.errors import FovealError

_TYPES_BY_STATUS = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


def error_body(error: FovealError, status: int) -> Json:
    kind = _TYPES_BY_STATUS.get(status, "invalid_request_error" if status < 500 else "server_error")
    return {
        "error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}
    }
