"""The front: passes each request to a replica through a Ray Serve handle, and relays its answer."""

import asyncio
import logging
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from foveal.api.openai.responses import ending_in_failure
from foveal.cluster.affinity import first_picture
from foveal.cluster.replica import Accepted, Call, News, Refused, Report
from foveal.config.settings import ServerSettings, Settings
from foveal.errors import EngineError, FovealError, brief
from foveal.service.admission import AdmissionQueue, cut_short, loading, restarting
from foveal.service.backend import Events, Result, Status
from foveal.service.trace import Trace

logger = logging.getLogger(__name__)

_POLL_SECONDS = 1
_REPORT_SECONDS = 3


class RayBackend:
    def __init__(self, settings: Settings, options: ServerSettings) -> None:
        self.model = options.served_model_name or settings.model
        self.settings = settings
        self.queue: AdmissionQueue[_Visit] = AdmissionQueue(settings)
        self.handle: Any = None
        self._reports: list[Report] = []  # of the replicas that answered the last poll
        self._counts: dict[str, Counter[str]] = {}  # of all that ever did, so that no total falls
        self._max_model_len = 0

    @property
    def unfit(self) -> set[str]:
        """The replicas that are gone, silent or restarting."""
        return self._counts.keys() - {r.replica for r in self._reports if r.status.num_engines_up}

    async def start(self) -> str:
        await self._poll()
        while not self._reports:
            await asyncio.sleep(_POLL_SECONDS)
            await self._poll()
        return f"Replicas: {len(self._reports)}, of which one says:\n{self._reports[0].summary}"

    async def watch(self) -> None:
        """Ray replaces lost replicas for as long as it runs."""
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            await self._poll()

    def refusal(self) -> FovealError | None:
        if error := self.queue.refusal():
            return error
        if not self._max_model_len:
            return loading()
        return None if any(r.status.num_engines_up for r in self._reports) else restarting()

    async def status(self) -> Status | None:
        if not self._max_model_len:
            return None
        await self._poll()
        each = [report.status for report in self._reports]
        return Status(
            self._max_model_len,
            sum(status.num_engines_up for status in each),
            sum(status.num_running for status in each),
            sum(status.num_waiting for status in each) + sum(not v.is_accepted for v in self.queue),
            sum(status.kv_cache_usage / len(each) for status in each),
            sum(self._counts.values(), Counter()),
        )

    @contextmanager
    def admit(self, trace: Trace) -> Iterator["_Visit"]:
        if error := self.refusal():
            raise error
        visit = self.queue.add(_Visit(self, trace))
        try:
            yield visit
        finally:
            visit.fail(EngineError("The request was closed."))
            self.queue.release(visit)

    async def aclose(self) -> None:
        self.queue.is_closed = True
        for visit in self.queue:
            visit.fail(cut_short())

    async def _poll(self) -> None:
        replies = []
        with suppress(Exception):  # there is no replica, or no Ray
            # Its async twin would lose every report for one replica that is frozen.
            wait = self.handle.broadcast("report").results
            replies = await asyncio.to_thread(
                wait, timeout_s=_REPORT_SECONDS, return_exceptions=True
            )
        self._reports = [reply for reply in replies if isinstance(reply, Report)]
        self._counts |= {report.replica: report.status.counts for report in self._reports}
        lengths = (report.status.max_model_len for report in self._reports)
        self._max_model_len = min(lengths, default=self._max_model_len)
        if not self._reports:  # Ray would hold these for as long as it has no replica
            for visit in self.queue:
                if not visit.is_accepted:
                    visit.fail(restarting())


class _Visit:
    def __init__(self, fleet: RayBackend, trace: Trace) -> None:
        self.is_accepted = False
        self._fleet, self._trace, self._num_bytes = fleet, trace, 0
        self._news: asyncio.Queue[News] = asyncio.Queue()
        self._task: asyncio.Task[None] | None = None

    def charge(self, num_bytes: int) -> None:
        self._fleet.queue.reserve(self, num_bytes)
        self._num_bytes += num_bytes

    async def answer(self, path: str, body: dict[str, Any]) -> Result:
        if self._news.empty():  # or it has failed already
            self._task = asyncio.create_task(self._relay(path, body))
        if isinstance(first := await self._next(), dict):
            return first
        return ending_in_failure(self._events()) if path == "/v1/responses" else self._events()

    def fail(self, error: FovealError) -> None:
        self._news.put_nowait(error)
        if self._task:
            self._task.cancel()

    async def _next(self) -> News:
        if isinstance(news := await self._news.get(), FovealError):
            raise news
        return news

    async def _events(self) -> Events:
        while isinstance(event := await self._next(), str):
            yield event

    async def _relay(self, path: str, body: dict[str, Any]) -> None:
        refusers: set[str] = set()
        try:
            picture = await asyncio.to_thread(first_picture, body)
            call = Call(path, body, self._num_bytes, self._trace.elapsed)
            while isinstance(last := await self._ask(call, picture, refusers), Refused):
                if last.replica in refusers:  # the router had no other
                    return self._news.put_nowait(last.error)
                refusers.add(last.replica)
            self._news.put_nowait(last)
        except Exception as error:
            logger.warning("A replica was lost (%s).", brief(error))
            lost = EngineError("The replica was lost. Send the request again.", code="engine_lost")
            self._news.put_nowait(lost)

    async def _ask(self, call: Call, picture: bytes | None, avoided: set[str]) -> News:
        """Passes on a stream as it comes, and returns how the call ended."""
        method = self._fleet.handle.options(method_name="answer", stream=True)
        notes = method.remote(call, picture=picture, avoided=avoided | self._fleet.unfit)
        last = None
        try:
            async for news, trace in notes:
                vars(self._trace).update(vars(trace), started=self._trace.started)
                if isinstance(news, Accepted):
                    self.is_accepted = True
                elif isinstance(news, str | None):
                    self._news.put_nowait(news)
                else:
                    last = news
        except asyncio.CancelledError:
            notes.cancel()
            raise
        return last
