"""What a wire format supplies: routes that parse and format, and the shape of its errors."""

from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from foveal.api.store import ConversationStore
from foveal.errors import FovealError, RequestError, quoted
from foveal.service.backend import RequestHandle
from foveal.utils import validation

Parsed = TypeVar("Parsed")
Json = dict[str, Any]
Body = Mapping[str, object]  # of a reply or an event: a dict that `json_writer.py` can write
Events = AsyncGenerator[str, None]  # server-sent events, or parts of a large one


@dataclass(frozen=True)
class RequestContext:
    """One admitted POST, and what a route needs to know of the server."""

    handle: RequestHandle
    model: str  # its served name
    max_model_len: int
    keep_alive: float  # seconds of silence after which a stream sends a comment
    store: ConversationStore


@dataclass(frozen=True)
class Endpoint:
    """What /openapi.json says of a path."""

    summary: str
    reply: object  # a TypedDict
    request: object = None  # a RequestModel or a union of them; None for a GET
    can_stream: bool = False


@dataclass(frozen=True)
class Route(Generic[Parsed]):
    """A path's two steps. They are apart so that the body can be freed before the reply is made."""

    endpoint: Endpoint
    read: Callable[[Json], Parsed]  # it runs in a thread
    respond: Callable[[RequestContext, Parsed], Awaitable[Body | Events]]


@dataclass(frozen=True)
class WireFormat:
    routes: Mapping[str, Route[Any]]  # by path
    error_body: Callable[[FovealError, int], Body]  # given the HTTP status too
    error_type: object  # the TypedDict that `error_body` returns
    last_event: str  # clients may hang up as soon as they have read it
    error_event_name: str | None = None  # of the event that ends a failed stream


def check_model(value: object, served_names: Sequence[str]) -> None:
    """Refuses a request for another model. One that names no model is for the served one."""
    if value is None:
        return
    name = validation.string(value, "model")
    if name and name not in served_names:
        raise RequestError(
            f"{quoted(name)} is not served here. Use {served_names[0]!r}.",
            param="model",
            code="model_not_found",
        )
