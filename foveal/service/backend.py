"""What answers for one model: the Service in this process, or replicas of it on Ray.

A backend takes a Chat or RawPrompts and returns Pieces, or inputs to pool and returns vectors, or
questions and returns their probabilities. It never sees a path, JSON or SSE.
"""

from collections import Counter
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Protocol

from foveal.config.settings import Settings
from foveal.errors import FovealError
from foveal.protocol.chat import Chat
from foveal.protocol.completion import RawPrompts
from foveal.protocol.decisions import DecisionOutput, DecisionRequest
from foveal.protocol.outputs import Piece, Tokenized
from foveal.protocol.pooling import PoolingRequest, Vectors
from foveal.protocol.sampling import Sampling
from foveal.service.model_facts import ModelFacts
from foveal.service.scope import Scope
from foveal.service.trace import Trace

Source = Chat | RawPrompts
AnyRequest = Source | PoolingRequest | DecisionRequest

MAX_PIECES_AT_ONCE = 256  # since handling a list of them holds up other requests


@dataclass(frozen=True)
class Status:
    """A backend's load and counters, for the metrics."""

    num_engines_up: int = 0
    num_running: int = 0
    num_waiting: int = 0
    kv_cache_usage: float = 0
    counts: Counter[str] = field(default_factory=Counter)  # since the start


class RequestHandle(Protocol):
    """One admitted request. It is asked to do one thing, once."""

    trace: Trace
    scope: Scope

    def charge(self, num_bytes: int) -> None:
        """Counts bytes that the request holds. Raises OverloadedError if there is no room."""

    async def tokenize(self, source: Source) -> Tokenized: ...

    async def pool(self, request: PoolingRequest) -> Vectors:
        """Returns a vector for each input to embed, or a number for each pair to score."""

    async def decide(self, request: DecisionRequest) -> DecisionOutput: ...

    async def generate(self, source: Source, sampling: Sampling) -> list[Piece]:
        """Returns all of a reply's pieces at its end, so that they cross a cluster together."""

    async def start(self, source: Source, sampling: Sampling) -> None:
        """Starts a stream. It returns once every check has passed, so a response may begin."""

    async def next_pieces(self) -> list[Piece]:
        """Waits for a piece, and returns it with those behind it, or none at the stream's end.

        Cancelling a call loses nothing.
        """


class Backend(Protocol):
    settings: Settings
    max_model_len: int  # 0 until it has started
    facts: ModelFacts
    is_on_gpu: bool

    async def start(self) -> str:
        """Loads the model, and returns a summary for the log."""

    async def watch(self) -> None:
        """Runs for as long as the backend does, and raises if it can never serve again."""

    def refusal(self) -> FovealError | None:
        """Returns the error that a new request would get now, if any."""

    def admit(self, trace: Trace) -> AbstractContextManager[RequestHandle]:
        """Takes a request in, or raises `refusal()`. Leaving the block aborts the request."""

    async def status(self) -> Status | None:
        """Returns None until the backend has started."""

    async def drain(self, grace: float) -> None:
        """Refuses new requests, and waits up to `grace` seconds for the open ones."""

    async def aclose(self) -> None: ...
