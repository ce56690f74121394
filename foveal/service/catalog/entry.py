"""One model that loads on demand: its state, and the requests that use it or wait for it."""

import asyncio
import math
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from foveal.config.checkpoint import Checkpoint
from foveal.config.named_model import NamedModel
from foveal.config.sharing import Footprint
from foveal.errors import EngineError, FovealError
from foveal.service.backend import Status
from foveal.service.catalog.base import ModelInfo, State
from foveal.service.core import Service
from foveal.service.model_facts import ModelFacts

# After a failed load, so that its requests cannot keep unloading the others. The wait doubles.
_FIRST_RETRY_SECONDS = 10
_LONGEST_RETRY_SECONDS = 300


@dataclass(eq=False)
class Claim:
    """One request's hold on a model. It is settled once the model is there, or has failed."""

    made_at: float = field(default_factory=time.monotonic)
    is_settled: asyncio.Event = field(default_factory=asyncio.Event)
    error: FovealError | None = None


class Entry:
    """Tracks one model. `on_change` is called when there may be something to load or unload."""

    checkpoint: Checkpoint  # found at the server's start, so that no request downloads anything

    def __init__(
        self, model: NamedModel, idle_timeout: float, on_change: Callable[[], None]
    ) -> None:
        self.name = model.names[0]
        self.settings = model.settings
        self.facts = ModelFacts()
        self.service: Service | None = None
        self.footprint: Footprint | None = None  # as it was last planned
        self.is_loading = False
        self.is_leaving = False  # so new requests wait, and it will soon be idle
        self.waiting: dict[Claim, None] = {}  # in their order of arrival
        self.last_used = time.monotonic()
        self._users: set[Claim] = set()
        self._on_change = on_change
        self._default_idle_timeout = idle_timeout
        self._idle_timeout = idle_timeout
        self._max_model_len: int | None = None
        self._counts: Counter[str] = Counter()  # of its earlier engines, so that no total falls
        self._failure = ""
        self._retry_at = 0.0
        self._retry_seconds = _FIRST_RETRY_SECONDS

    @property
    def is_idle(self) -> bool:
        return not self._users

    @property
    def is_unusable(self) -> bool:
        return self._retry_at == math.inf

    @property
    def waited_since(self) -> float:
        return next(iter(self.waiting)).made_at

    @property
    def busy_since(self) -> float:
        """When its oldest open request came."""
        return min(claim.made_at for claim in self._users)

    @property
    def has_given_up(self) -> bool:
        """Whether its engine has failed too often to be restarted again."""
        return self.service is not None and self.service.supervision.done()

    @property
    def expires_at(self) -> float:
        if not (self.service and self.is_idle):
            return math.inf
        return self.last_used + self._idle_timeout

    def check_usable(self) -> None:
        """Raises if its last load has failed, until that may be tried again."""
        if time.monotonic() < self._retry_at:
            raise self._load_failed()

    def claim(self, idle_timeout: float | None) -> Claim:
        """Asks for the model. The latest request says how long it stays once it is idle."""
        self.check_usable()
        self._idle_timeout = self._default_idle_timeout if idle_timeout is None else idle_timeout
        claim = Claim()
        self.waiting[claim] = None
        self.grant()
        if self.waiting:
            self._on_change()
        return claim

    def release(self, claim: Claim) -> None:
        """Ends a request's use of the model, or its wait."""
        self.waiting.pop(claim, None)
        if claim in self._users:
            self._users.remove(claim)
            self.last_used = time.monotonic()
        if self.is_idle:
            self._on_change()

    def grant(self) -> None:
        """Lets every waiting request in, if the model is there and is staying."""
        if self.service and not (self.is_leaving or self.has_given_up):
            self._users.update(self.waiting)
            self._settle()

    def expire(self) -> None:
        """Has the model unloaded as soon as it is idle."""
        self._idle_timeout = 0
        self._on_change()

    def attach(self, service: Service) -> None:
        """Takes the Service that has been started for it, and lets the waiting requests in."""
        self.service = service
        self.facts = service.facts
        self.footprint = service.footprint
        self.last_used = time.monotonic()
        self._max_model_len = service.max_model_len
        self._failure = ""
        self._retry_seconds = _FIRST_RETRY_SECONDS
        self._counts["loads"] += 1
        service.supervision.add_done_callback(lambda _: self._on_change())
        self.grant()

    def detach(self) -> Service:
        """Returns its Service, to be closed. New requests then wait for another."""
        assert self.service
        service = self.service
        self.service = None
        self.is_leaving = False
        self._counts += service.counts
        return service

    def fail(self, cause: str, is_final: bool = False) -> None:
        """Ends the waiting requests, and refuses new ones for a while or for good."""
        self._failure = cause
        self._retry_at = math.inf if is_final else time.monotonic() + self._retry_seconds
        self._retry_seconds = min(2 * self._retry_seconds, _LONGEST_RETRY_SECONDS)
        for claim in self.waiting:
            claim.error = self._load_failed()
        self._settle()

    def describe(self) -> ModelInfo:
        state: State = "failed" if self._failure else "unloaded"
        if self.service:
            state = "loaded"
        elif self.is_loading or self.waiting:
            state = "loading"
        seconds_left = self._idle_timeout
        if self.is_idle:
            seconds_left -= time.monotonic() - self.last_used
        return ModelInfo(
            state=state,
            facts=self.facts,
            max_model_len=self._max_model_len,
            is_on_gpu=self.service is not None and self.service.is_on_gpu,
            footprint=self.footprint,
            failure=self._failure,
            seconds_left=None if seconds_left == math.inf else max(0, seconds_left),
        )

    async def status(self) -> Status:
        status = (await self.service.status() if self.service else None) or Status()
        return replace(
            status,
            num_waiting=status.num_waiting + len(self.waiting),
            counts=status.counts + self._counts,
        )

    def _settle(self) -> None:
        for claim in self.waiting:
            claim.is_settled.set()
        self.waiting.clear()

    def _load_failed(self) -> EngineError:
        return EngineError(f"{self.name} could not be loaded. {self._failure}", code="load_failed")
