"""What a wire format supplies: handlers that parse and format, and the shape of its errors."""

import json
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any

from foveal.errors import FovealError
from foveal.service.backend import RequestHandle

Json = dict[str, Any]
Events = AsyncGenerator[str, None]  # server-sent events, ready to be written


@dataclass(frozen=True)
class RequestContext:
    """One admitted POST, and what a handler needs to know of the server."""

    body: Json
    handle: RequestHandle
    model: str  # its served name
    max_model_len: int
    keep_alive: float  # seconds of silence after which a stream sends a comment


# Parses the body into neutral types, calls the handle, and formats the whole reply or its events.
Handler = Callable[[RequestContext], Awaitable[Json | Events]]


@dataclass(frozen=True)
class WireFormat:
    handlers: Mapping[str, Handler]  # by path
    error_body: Callable[[FovealError, int], Json]  # given the HTTP status too
    last_event: str  # clients may hang up as soon as they have read it
    error_event_name: str | None = None  # of the event that ends a failed stream


def to_json(value: Any) -> str:
    """Writes ASCII only, since some clients split a stream's lines at characters such as U+2028."""
    return json.dumps(value, separators=(",", ":"), allow_nan=False)
