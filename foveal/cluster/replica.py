"""One whole service, which answers the front's calls with a stream of notes."""

import logging
import time
from collections.abc import AsyncIterator
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any

from foveal.api.local import Local
from foveal.config.settings import ServerSettings, Settings
from foveal.errors import FovealError
from foveal.service.backend import Status
from foveal.service.trace import Trace
from foveal.utils import memory


@dataclass(frozen=True)
class Call:
    path: str
    body: dict[str, Any]
    num_bytes: int
    elapsed: float  # since it arrived; the machines' clocks need not agree


@dataclass(frozen=True)
class Refused:
    """Nothing has been done, so another replica may be asked."""

    replica: str
    error: FovealError


class Accepted:
    """From here on, the request ends with its replica at the latest."""


# After Accepted: a whole reply, or None and then a stream's events. An error ends either.
News = Refused | Accepted | dict[str, Any] | str | None | FovealError


@dataclass(frozen=True)
class Report:
    replica: str
    summary: str
    status: Status


class Replica:
    def __init__(self, name: str, settings: Settings, options: ServerSettings) -> None:
        self._name, self._local = name, Local(settings, options)

    async def start(self) -> None:
        memory.leave_out_triton()
        logging.getLogger("foveal").addHandler(logging.StreamHandler())
        self._summary = await self._local.start()

    async def answer(self, call: Call, **_routing: Any) -> AsyncIterator[tuple[News, Trace]]:
        trace = Trace(started=time.perf_counter() - call.elapsed)
        if error := self._local.refusal():
            yield Refused(self._name, error), trace
            return
        try:
            with self._local.admit(trace) as visit:
                yield Accepted(), trace
                visit.charge(call.num_bytes)
                if isinstance(result := await visit.answer(call.path, call.body), dict):
                    yield result, trace
                    return
                async with aclosing(result):
                    yield None, trace
                    async for event in result:
                        yield event, trace
        except FovealError as error:
            yield error, trace

    async def report(self) -> Report:
        status = await self._local.status()
        assert status
        return Report(self._name, self._summary, status)

    async def check_health(self) -> None:
        """The service restarts its own engine. Ray is to step in only once that has given up."""
        if self._local.service.supervision.done():
            await self._local.watch()
