"""Reads and parses a request's JSON, within limits on its bytes, time, depth and values."""

import asyncio
import json
from typing import Any

from fastapi import Request

from foveal.config.settings import ServerSettings
from foveal.errors import RequestError
from foveal.mm.fetch import Charge
from foveal.utils.validation import is_deeper

_MAX_VALUES = 1_000_000


async def read_body(request: Request, settings: ServerSettings, charge: Charge) -> bytearray:
    limit = settings.max_body_bytes
    too_large = RequestError(
        f"The request's body is over {limit:,} bytes (--max-body-bytes). Send smaller images, or "
        "links to them.",
        code="request_too_large",
    )
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    body, chunks = bytearray(), request.stream()
    try:
        while chunk := await asyncio.wait_for(anext(chunks, b""), settings.client_timeout):
            if len(body) + len(chunk) > limit:
                raise too_large
            charge(len(chunk))
            body += chunk
    except TimeoutError:
        raise RequestError(
            f"The request's body stopped arriving for {settings.client_timeout:g} s "
            "(--client-timeout). Send it again.",
            code="request_timeout",
        ) from None
    finally:
        await chunks.aclose()
    return body


def parse_object(body: bytearray, max_depth: int, max_text_chars: int) -> dict[str, Any]:
    # A parsed value takes thirty times its bytes, so values are counted first by their punctuation.
    # Base64 has none of it, and text is allowed for.
    if sum(map(body.count, b"[{,")) > _MAX_VALUES + max_text_chars:
        raise RequestError(
            "The request's body has too many JSON values, or too much text (--max-text-chars). "
            "Send less.",
            code="invalid_json",
        )
    too_deep = RequestError(
        f"The request's JSON is nested over {max_depth} deep (--max-json-depth). Flatten it.",
        code="invalid_json",
    )
    try:
        parsed = json.loads(body)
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
