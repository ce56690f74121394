"""Reads a line in OpenAI's batch format, and makes the row of its output."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import httpx

from foveal.cli.batch.journal import Row
from foveal.errors import RequestError
from foveal.utils import validation

_URLS = (
    "/v1/chat/completions",
    "/v1/completions",
    "/v1/responses",
    "/v1/embeddings",
    "/v1/rerank",
    "/v1/score",
)


@dataclass
class BatchRequest:
    """One line. Its id comes from its text, so a run knows it again wherever it has moved to."""

    digest: str
    number: int
    custom_id: str | None = None
    url: str = ""
    body: Mapping[str, Any] = field(default_factory=dict)
    fault: RequestError | None = None  # why it cannot be sent

    @property
    def id(self) -> str:
        # Only a line at fault can have the same text as another.
        ending = f"line_{self.number}" if self.fault else "1"
        return f"batch_req_{self.digest}_{ending}"

    @property
    def name(self) -> str:
        return f"line {self.number}"

    @property
    def model(self) -> str | None:
        """The model that the request names, if it names one."""
        model = self.body.get("model")
        return model if model and isinstance(model, str) else None

    def encode_body(self) -> bytes:
        return json.dumps(self.body).encode()

    def as_row(self, response: Row | None, code: str | None = None, message: str = "") -> Row:
        error = {"code": code, "message": message, "line": self.number} if code else None
        return {"id": self.id, "custom_id": self.custom_id, "response": response, "error": error}

    def row_of(self, response: httpx.Response) -> Row:
        """Returns the row for a server's reply, with its answer or its error."""
        try:
            body = dict(response.json())
        except (ValueError, TypeError):
            message = f"The server sent {response.status_code} with no JSON."
            return self.as_row(None, "invalid_reply", message)
        request_id = response.headers.get("x-request-id")
        reply = {"status_code": response.status_code, "request_id": request_id, "body": body}
        if response.is_success:
            return self.as_row(reply)
        cause = body["error"] if isinstance(body.get("error"), dict) else body
        code = str(cause.get("code") or "invalid_request")
        return self.as_row(reply, code, str(cause.get("message")))


def read_request(line: str, number: int) -> BatchRequest:
    """Reads one line. What is wrong with it becomes its `fault`."""
    digest = hashlib.sha256(line.encode(errors="backslashreplace")).hexdigest()
    request = BatchRequest(digest[:32], number)
    try:
        fields = validation.mapping(_parse(line), "the line")
        request.custom_id = validation.string(fields.get("custom_id"), "custom_id")
        validation.choice(str(fields.get("method", "POST")).upper(), ("POST",), "method")
        request.url = validation.choice(fields.get("url"), _URLS, "url")
        request.body = validation.mapping(fields.get("body"), "body")
        if request.body.get("stream"):
            raise RequestError("cannot be used in a batch. Leave it out.", param="body.stream")
    except RequestError as error:
        request.fault = error.with_traceback(None)
    return request


def _parse(line: str) -> Any:
    try:
        return json.loads(line.encode())
    except UnicodeError:
        message = "The line is not UTF-8. Save the file in that."
    except json.JSONDecodeError as error:
        message = f"The line is not valid JSON at column {error.colno} ({error.msg})."
    except (ValueError, RecursionError):
        message = "The line's JSON is too deep, or has too long a number."
    raise RequestError(message, code="invalid_json")
