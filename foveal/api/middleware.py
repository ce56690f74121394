"""Middleware that gives each request an id and a log line, and checks the API key."""

import hashlib
import hmac
import logging
import re
import uuid
from collections.abc import Callable, Sequence
from typing import Any
from urllib.parse import quote

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from foveal.api import page
from foveal.api.errors import error_response
from foveal.api.page import markdown
from foveal.api.root_path import route_path
from foveal.errors import EngineError, FovealError, RequestError, is_out_of_memory, out_of_memory
from foveal.service.trace import Trace

logger = logging.getLogger(__name__)

HEALTH_PATHS = ("/health", "/health/live")
_POLLED_PATHS = (*HEALTH_PATHS, "/metrics", markdown.PATH)
_OPEN_PATHS = (*HEALTH_PATHS, *page.PATHS)  # the page asks for the key itself
_CLIENT_LEFT = 499  # nginx's status for it
# W3C Trace Context. An id of zeros is no id, and a later version may add fields.
_TRACEPARENT = re.compile(
    r"(?!ff)[0-9a-f]{2}-(?!0{32})(?P<trace_id>[0-9a-f]{32})-[0-9a-f]{16}-[0-9a-f]{2}(-.*)?"
)


class Observe:
    """Gives each request an id and a trace, and logs one line when it ends."""

    def __init__(
        self, app: ASGIApp, record: Callable[[Trace, int, str], None], logs_requests: bool
    ) -> None:
        self._app = app
        self._record = record
        self._logs_requests = logs_requests

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        request_id = Headers(scope=scope).get("x-request-id", "")
        if not re.fullmatch(r"[\w.:-]{1,128}", request_id, re.ASCII):
            request_id = uuid.uuid4().hex
        state: dict[str, Any] = {"trace": Trace(), "outcome": "", "param": None, "owner": ""}
        scope["state"] = state
        status = None

        async def send_with_id(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                message["headers"] = [
                    *message["headers"],
                    (b"x-request-id", request_id.encode()),  # OpenAI's name
                    (b"request-id", request_id.encode()),  # Anthropic's
                ]
            await send(message)

        try:
            await self._app(scope, receive, send_with_id)
        except Exception as cause:
            error: FovealError = out_of_memory()
            if not is_out_of_memory(cause):
                logger.exception("Request %s failed unexpectedly.", request_id)
                error = EngineError(
                    f"Internal error; see request {request_id} in the server's log."
                )
            state["outcome"] = error.code or "internal_error"
            if status is None:
                await error_response(error, route_path(scope))(scope, receive, send_with_id)
        finally:
            if route_path(scope) not in _POLLED_PATHS:
                status = status or _CLIENT_LEFT
                if self._logs_requests:
                    self._log(scope, request_id, status)
                self._record(state["trace"], status, state["outcome"])

    def _log(self, scope: Scope, request_id: str, status: int) -> None:
        state = scope["state"]
        trace: Trace = state["trace"]
        head = {
            "method": scope["method"],
            # It is quoted as in a URL, since a space in it would begin another field.
            "path": quote(route_path(scope)[:100], errors="replace"),
            "status": status,
        }
        fields: dict[str, object] = {"id": request_id}
        parent = _TRACEPARENT.fullmatch(Headers(scope=scope).get("traceparent", ""))
        if parent:
            fields["trace_id"] = parent["trace_id"]
        if trace.model:
            fields["model"] = quote(trace.model, errors="replace")
        if trace.lora:
            fields["lora"] = quote(trace.lora, errors="replace")
        outcome = state["outcome"] or ",".join(sorted(set(trace.finish_reasons)))
        if outcome:
            fields["outcome"] = outcome
        if state["param"]:  # which may hold a key of the caller's
            fields["param"] = quote(state["param"][:100], safe="[]", errors="replace")
        if trace.prompt_tokens:
            fields["images"] = trace.num_images
            fields["prompt"] = trace.prompt_tokens
            fields["cached"] = trace.cached_tokens
            fields["completion"] = trace.completion_tokens
        stages = trace.seconds | {"total": trace.elapsed}
        words = [str(value) for value in head.values()]
        words += (f"{name}={value}" for name, value in fields.items())
        words += (f"{name}={value:.3f}s" for name, value in stages.items())
        seconds = {"seconds": {name: round(value, 3) for name, value in stages.items()}}
        logger.info(" ".join(words), extra={"fields": head | fields | seconds})


class RequireKey:
    """Answers 401 to a request that has none of the API keys, and notes which one it has."""

    def __init__(self, app: ASGIApp, keys: Sequence[str]) -> None:
        self._app = app
        # Digests are compared, so that the time taken does not reveal a key's length.
        self._digests = [hashlib.sha256(key.encode()).digest() for key in keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or route_path(scope) in _OPEN_PATHS:
            return await self._app(scope, receive, send)
        owner = self._find_owner(scope)
        if owner:
            scope["state"]["owner"] = owner
            return await self._app(scope, receive, send)
        error = RequestError(
            "The API key is missing or wrong. Send the header Authorization: Bearer KEY, or "
            "x-api-key: KEY.",
            code="invalid_api_key",
        )
        return await error_response(error, route_path(scope))(scope, receive, send)

    def _find_owner(self, scope: Scope) -> str | None:
        """Returns the digest of the request's key, if that is one of the server's."""
        headers = Headers(scope=scope)
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        keys = [headers.get("x-api-key", "")]
        if scheme.lower() == "bearer":
            keys.append(bearer)
        for key in keys:
            digest = hashlib.sha256(key.encode("latin-1").strip()).digest()
            if any(hmac.compare_digest(digest, known) for known in self._digests):
                return digest.hex()
        return None
