"""Reads and parses a request's JSON, within limits on its bytes, time, depth and values."""

import asyncio
import json
import re
import time
from collections.abc import Callable

from fastapi import Request

from foveal.api.wire_format import Json, Parsed
from foveal.config.settings import ServerSettings
from foveal.errors import RequestError, quoted
from foveal.mm.fetch import Charge
from foveal.utils.inflate import InflateError, Inflater
from foveal.utils.validation import is_deeper, load_json

_MAX_VALUES = 1_000_000
_MAX_OBJECTS = 500_000
_MAX_SPARSE_VALUES = 50_000
# A string is matched whole, so that the brackets inside it are not counted.
_OBJECT = re.compile(rb'[\[{]|"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
_MIN_BYTES_PER_SECOND = 4096  # that a body must average, beyond its first --client-timeout


async def read_body(request: Request, settings: ServerSettings, charge: Charge) -> bytearray:
    """Returns the body, unpacked if it is in gzip. Its bytes go to `charge` as they arrive."""
    limit = settings.max_body_bytes
    too_large = RequestError(
        f"The request's body is over {limit:,} bytes (--max-body-bytes). Send smaller images, or "
        "links to them.",
        code="request_too_large",
    )
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    inflater = Inflater(limit) if _is_gzip(request.headers.get("content-encoding", "")) else None
    body = bytearray()
    chunks = request.stream()
    started = time.monotonic()
    num_received = 0

    def seconds_left() -> float:
        lag = time.monotonic() - started - num_received / _MIN_BYTES_PER_SECOND
        return settings.client_timeout - max(0, lag)

    try:
        while chunk := await asyncio.wait_for(anext(chunks, b""), seconds_left()):
            num_received += len(chunk)
            if inflater:
                chunk = await asyncio.to_thread(inflater.feed, chunk)
                if inflater.has_trailing_bytes:
                    raise InflateError("has other bytes after its end")
            if max(num_received, len(body) + len(chunk)) > limit:
                raise too_large
            charge(len(chunk))
            body += chunk
        if inflater:
            inflater.finish()
    except TimeoutError:
        raise RequestError(
            f"The request's body stopped arriving, or fell behind {_MIN_BYTES_PER_SECOND:,} bytes "
            f"a second, for {settings.client_timeout:g} s (--client-timeout). Send it again.",
            code="request_timeout",
        ) from None
    except InflateError as error:
        raise RequestError(
            f"The request's gzip stream {error}. Send the body as one whole gzip stream.",
            code="invalid_json",
        ) from None
    finally:
        await chunks.aclose()
    return body


def _is_gzip(encoding: str) -> bool:
    name = encoding.strip().lower()
    if name not in ("", "identity", "gzip", "x-gzip"):
        raise RequestError(
            f"The request's Content-Encoding, {quoted(encoding)}, is not supported. Use gzip.",
            code="invalid_json",
        )
    return "gzip" in name


class BodyParser:
    """Parses bodies in threads. A parsed value takes up to thirty times its bytes.

    No JSON library limits the number of values, so they are counted before `json.loads` makes any,
    and bodies with many are parsed one at a time.
    """

    def __init__(self, max_depth: int, max_text_chars: int) -> None:
        self._max_depth = max_depth
        self._max_marks = _MAX_VALUES + max_text_chars
        self._dense_lock = asyncio.Lock()

    async def parse(self, body: bytearray, read: Callable[[Json], Parsed]) -> Parsed:
        """Returns what `read` makes of the JSON object, which is then freed."""

        def parse_and_read() -> Parsed:
            return read(_parse_object(body, self._max_depth))

        may_be_dense = len(body) > _MAX_SPARSE_VALUES
        num_marks = await asyncio.to_thread(_count_marks, body) if may_be_dense else 0
        if num_marks <= _MAX_SPARSE_VALUES:
            return await asyncio.to_thread(parse_and_read)
        if num_marks > self._max_marks:
            raise RequestError(
                "The request's body has too many JSON values, or too much text (--max-text-chars). "
                "Send less.",
                code="invalid_json",
            )
        async with self._dense_lock:
            if num_marks >= _MAX_OBJECTS // 2:  # with fewer, it cannot have too many
                await asyncio.to_thread(_check_num_objects, body)
            return await asyncio.to_thread(parse_and_read)


def _check_num_objects(body: bytearray) -> None:
    """Refuses a body with too many of the costly values: objects, lists and strings."""
    for count, _ in enumerate(_OBJECT.finditer(body), 1):
        if count > _MAX_OBJECTS:
            raise RequestError(
                f"The request's body has over {_MAX_OBJECTS:,} JSON objects, lists and strings. "
                "Send less.",
                code="invalid_json",
            )


def _count_marks(body: bytearray) -> int:
    """Counts the characters that a value may follow. Base64 has none, and text has some."""
    return sum(body.count(mark) for mark in b"[{,:")


def _parse_object(body: bytearray, max_depth: int) -> Json:
    too_deep = RequestError(
        f"The request's JSON is nested over {max_depth} deep (--max-json-depth). Flatten it.",
        code="invalid_json",
    )
    try:
        parsed = load_json(body)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        cause = str(error) if isinstance(error, json.JSONDecodeError) else "bad UTF-8 or number"
        raise RequestError(
            f"The request's body is not valid JSON ({cause}). Send one JSON object.",
            code="invalid_json",
        ) from None
    if not isinstance(parsed, dict):
        raise RequestError("The request's body must be a JSON object.", code="invalid_json")
    if is_deeper(parsed, max_depth):
        raise too_deep
    return parsed
