"""What stands behind the routes: a service in this process, or replicas of one elsewhere."""

from collections import Counter
from collections.abc import AsyncGenerator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Protocol

from foveal.config.settings import Settings
from foveal.errors import FovealError
from foveal.service.admission import AdmissionQueue
from foveal.service.trace import Trace

Events = AsyncGenerator[str, None]
Result = dict[str, Any] | Events


@dataclass(frozen=True)
class Status:
    max_model_len: int
    num_engines_up: int = 0
    num_running: int = 0
    num_waiting: int = 0
    kv_cache_usage: float = 0
    counts: Counter[str] = field(default_factory=Counter)  # since the start


class Visit(Protocol):
    """One admitted request."""

    def charge(self, num_bytes: int) -> None: ...

    async def answer(self, path: str, body: dict[str, Any]) -> Result: ...


class Backend(Protocol):
    model: str  # its name in requests
    settings: Settings
    queue: AdmissionQueue[Any]

    async def start(self) -> str:
        """Returns a summary for people."""

    async def watch(self) -> None:
        """Raises once there is no hope of serving again."""

    def refusal(self) -> FovealError | None: ...

    async def status(self) -> Status | None:
        """None until it has started."""

    def admit(self, trace: Trace) -> AbstractContextManager[Visit]:
        """Leaving the block stops the request's work."""

    async def aclose(self) -> None: ...
