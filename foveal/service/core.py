"""Starts the engine, admits requests within fixed bounds, and shuts down in order."""

import asyncio
from contextlib import suppress

from foveal.engine.supervisor import Supervisor
from foveal.errors import EngineError, FovealError, OverloadedError, RequestError, UnavailableError
from foveal.service.job import Job
from foveal.service.prompts import Prompts, load_processor
from foveal.service.steering import Steerer
from foveal.service.trace import Trace
from foveal.settings import Settings

_SPARE_PLACES = 8  # requests that wait inside the engine, so that it never waits for one


class Service:
    engine: Supervisor
    prompts: Prompts
    steerer: Steerer
    places: asyncio.Semaphore  # in the engine; the other open requests queue for one
    supervision: asyncio.Task[None]  # fails when the engine is given up on

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.jobs: set[Job] = set()
        self.has_started = False
        self._num_bytes = 0
        self._is_closing = False

    @property
    def max_model_len(self) -> int:
        return self.engine.ready.capacity.max_model_len

    async def start(self) -> None:
        self.engine = Supervisor(self.settings)
        try:
            processor = await asyncio.to_thread(load_processor, self.settings)
            if self.settings.load_format != "dummy":
                await asyncio.to_thread(processor.family.checkpoint.fetch_weights)
            await self.engine.load(processor.family.checkpoint)
        except BaseException:
            await self.engine.close()
            raise
        self.prompts, self.steerer = Prompts(self.settings, processor), Steerer(processor)
        self.places = asyncio.Semaphore(self.engine.ready.capacity.max_num_seqs + _SPARE_PLACES)
        self.supervision = asyncio.create_task(self.engine.run(on_loss=self._fail_all))
        self.has_started = True

    def refusal(self) -> FovealError | None:
        """Why a request could not be served now, if it could not."""
        if self._is_closing:
            return UnavailableError("The server is shutting down.", code="shutting_down")
        if not self.has_started:
            return UnavailableError("The model is loading. Try again shortly.", code="not_ready")
        if self.supervision.done():
            return UnavailableError(str(self.supervision.exception()), code="engine_failed")
        if not self.engine.is_up:
            return UnavailableError(
                "The engine is restarting. Try again shortly.", code="not_ready"
            )
        if len(self.jobs) >= self.settings.max_queued_requests:
            return _overloaded(f"{len(self.jobs):,} requests (--max-queued-requests)")
        return None

    def admit(self, trace: Trace | None = None) -> Job:
        """A place in the queue, for use in a `with` block."""
        if error := self.refusal():
            raise error
        job = Job(self, trace or Trace())
        self.jobs.add(job)
        return job

    def reserve(self, job: Job, num_bytes: int) -> None:
        limit = self.settings.max_queued_bytes
        if job.num_bytes + num_bytes > limit:  # waiting would never help
            raise RequestError(
                f"The request needs over {limit:,} bytes (--max-queued-bytes). Send less.",
                code="request_too_large",
            )
        if self._num_bytes + num_bytes > limit:
            raise _overloaded(f"{self._num_bytes:,} bytes of requests (--max-queued-bytes)")
        if job in self.jobs:  # a download can outlive its request by a moment
            job.num_bytes += num_bytes
            self._num_bytes += num_bytes

    def release(self, job: Job) -> None:
        self.jobs.remove(job)
        self._num_bytes -= job.num_bytes

    async def drain(self, grace: float) -> None:
        """Take no more requests, and give the open ones `grace` seconds to finish."""
        self._is_closing = True
        with suppress(TimeoutError):
            async with asyncio.timeout(grace):
                while self.jobs:
                    await asyncio.sleep(0.05)

    async def aclose(self) -> None:
        self._is_closing = True
        if not self.has_started:
            return
        self._fail_all(UnavailableError("The server shut down mid-request.", code="shutting_down"))
        self.supervision.cancel()
        with suppress(asyncio.CancelledError, EngineError):
            await self.supervision
        await self.engine.close()
        await self.prompts.aclose()
        self.steerer.close()

    def _fail_all(self, error: FovealError) -> None:
        for job in self.jobs:
            job.fail(error)


def _overloaded(held: str) -> OverloadedError:
    return OverloadedError(
        f"The server is full, with {held}. Try again shortly.", code="overloaded"
    )
