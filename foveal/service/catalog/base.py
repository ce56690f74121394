"""What the routes ask of a server's models."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Literal, Protocol

from foveal.config.settings import Settings
from foveal.config.sharing import Footprint
from foveal.errors import FovealError
from foveal.service.backend import RequestHandle, Status
from foveal.service.model_facts import ModelFacts
from foveal.service.trace import Trace

State = Literal["unloaded", "loading", "loaded", "failed"]


@dataclass(frozen=True)
class AdapterInfo:
    root: str  # its path
    parent: str  # its base model
    digest: str


@dataclass(frozen=True)
class ModelInfo:
    """One model, as it is now."""

    state: State
    facts: ModelFacts
    max_model_len: int | None  # None until it has been loaded once
    is_on_gpu: bool
    footprint: Footprint | None = None  # if it shares its device by a plan
    failure: str = ""  # why its last load failed
    seconds_left: float | None = None  # until it is unloaded for being idle
    adapter: AdapterInfo | None = None


class Admission(Protocol):
    """One request's place in the server. It is taken before the body, which names the model."""

    def charge(self, num_bytes: int) -> None:
        """Counts bytes that the request holds. Raises OverloadedError if there is no room."""

    def select(self, name: str) -> RequestHandle:
        """Chooses the model. The handle's calls wait for it to load."""

    def describe(self) -> ModelInfo:
        """Describes the chosen model, even if it is no longer on offer."""

    def keep_loaded(self, seconds: float) -> None:
        """Sets how long the chosen model stays once it is idle after this request."""

    async def load(self) -> None:
        """Waits for the chosen model, and asks it nothing."""

    def unload(self) -> None:
        """Lets the chosen model go as soon as it is idle."""


class Catalog(Protocol):
    settings: Settings  # the first model's, which has the limits of the whole server
    # Each model's names in requests, under the first of them. The first model is the default.
    names: Mapping[str, Sequence[str]]

    async def start(self) -> str:
        """Loads the first model, and returns a summary for the log."""

    async def watch(self) -> None:
        """Runs for as long as the server does, and raises if it can never serve again."""

    def describe(self, name: str) -> ModelInfo:
        """Raises UnavailableError until the catalog has started."""

    def refusal(self) -> FovealError | None:
        """Returns the error that a new request would get now, if any."""

    def admit(self, trace: Trace) -> AbstractContextManager[Admission]:
        """Takes a request in, or raises `refusal()`. Leaving the block aborts the request."""

    async def statuses(self) -> Mapping[str, Status]:
        """Returns each model's load and counters, or none until the catalog has started."""

    async def drain(self, grace: float) -> None:
        """Refuses new requests, and waits up to `grace` seconds for the open ones."""

    async def aclose(self) -> None: ...
