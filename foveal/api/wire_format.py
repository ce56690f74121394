"""What a wire format supplies: routes that parse and format, and the shape of its errors."""

from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from foveal.api.store import OwnedStore
from foveal.errors import FovealError
from foveal.service.backend import RequestHandle
from foveal.service.catalog.base import Admission, Catalog, ModelInfo

Parsed = TypeVar("Parsed")
Json = dict[str, Any]
Body = Mapping[str, object]  # of a reply or an event: a dict that `json_writer.py` can write
Events = AsyncGenerator[str, None]  # a stream's events, or parts of a large one


@dataclass(frozen=True)
class RequestContext:
    """One admitted POST, and what a route needs to know of the server."""

    handle: RequestHandle
    model: str  # its served name
    admission: Admission
    keep_alive_interval: float  # seconds of silence after which a stream sends a comment
    store: OwnedStore

    @property
    def info(self) -> ModelInfo:
        return self.admission.describe()


@dataclass(frozen=True)
class Endpoint:
    """What /openapi.json says of a path."""

    summary: str
    reply: object  # a TypedDict, or str for plain text
    request: object = None  # a RequestModel or a union of them; None for a GET
    can_stream: bool = False


@dataclass(frozen=True)
class Route(Generic[Parsed]):
    """A path's two steps. They are apart so that the body can be freed before the reply is made."""

    endpoint: Endpoint
    read: Callable[[Json], Parsed]  # it runs in a thread
    respond: Callable[[RequestContext, Parsed], Awaitable[Body | Events]]


@dataclass(frozen=True)
class Query:
    """A path that answers GET."""

    endpoint: Endpoint
    respond: Callable[[Catalog], Body]


@dataclass(frozen=True, kw_only=True)
class WireFormat:
    routes: Mapping[str, Route[Any]]  # by path
    queries: Mapping[str, Query] = field(default_factory=dict)
    prefix: str | None = None  # of further paths whose errors have this shape

    error_body: Callable[[FovealError, int], Body]  # given the HTTP status too
    error_type: object  # the TypedDict that `error_body` returns

    stream_type: str = "text/event-stream; charset=utf-8"
    last_event: str  # or its end. Clients may hang up as soon as they have read it.
    error_event: Callable[[Body], str]  # writes the event that ends a failed stream

    model_fields: Sequence[str] = ("model",)  # that may name the model
    default_tag: str = ""  # which may follow a model's name

    def owns(self, path: str) -> bool:
        return path in self.routes or bool(self.prefix and path.startswith(self.prefix))
