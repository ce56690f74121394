"""Reads a file in OpenAI's batch format, and makes the rows of its output."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from foveal.cli.batch.journal import Row
from foveal.cli.jsonl import read_lines
from foveal.errors import RequestError
from foveal.utils import validation

_URLS = ("/v1/chat/completions", "/v1/completions", "/v1/responses")


class BatchRequest(NamedTuple):
    """One line. Its id comes from its text, so a run knows it again wherever it has moved to."""

    id: str
    number: int
    custom_id: str | None
    url: str = ""
    body: bytes = b""
    fault: RequestError | None = None  # why it cannot be sent

    def as_row(self, response: Row | None, code: str | None = None, message: str = "") -> Row:
        error = {"code": code, "message": message, "line": self.number} if code else None
        return {"id": self.id, "custom_id": self.custom_id, "response": response, "error": error}


def read_requests(path: Path) -> Iterator[BatchRequest]:
    repeats, first_lines = Counter[bytes](), dict[str, int]()
    for number, line in read_lines(path, "--input-file"):
        digest = hashlib.sha256(line.encode(errors="backslashreplace")).digest()
        repeats[digest] += 1
        request = BatchRequest(f"batch_req_{digest.hex()[:32]}_{repeats[digest]}", number, None)
        try:
            given = validation.mapping(_parse(line), "the line")
            custom_id = validation.string(given.get("custom_id"), "custom_id")
            request = request._replace(custom_id=custom_id)
            if (first := first_lines.setdefault(custom_id, number)) != number:
                raise RequestError(f"is also line {first}'s. Give each its own.", param="custom_id")
            validation.choice(str(given.get("method", "POST")).upper(), ("POST",), "method")
            url = validation.choice(given.get("url"), _URLS, "url")
            if (body := validation.mapping(given.get("body"), "body")).get("stream"):
                raise RequestError("cannot be used in a batch. Leave it out.", param="body.stream")
            yield request._replace(url=url, body=json.dumps(body).encode())
        except RequestError as error:
            yield request._replace(fault=error.with_traceback(None))


def _parse(line: str) -> Any:
    try:
        return validation.parse_json(line.encode(), "the line")
    except UnicodeError:
        raise RequestError(
            "The line is not UTF-8. Save the file in that.", code="invalid_json"
        ) from None
