"""Starts the engine, admits requests within fixed bounds, and shuts down in order."""

import asyncio
from contextlib import suppress

from foveal.config.settings import Settings
from foveal.engine.client import Supervisor
from foveal.errors import EngineError, FovealError, UnavailableError
from foveal.service.admission import Queue, cut_short, loading, restarting
from foveal.service.input_processor import Prompts, load_processor
from foveal.service.job import Job
from foveal.service.structured_output import Steerer
from foveal.service.trace import Trace

_SPARE_PLACES = 8  # requests that wait inside the engine, so that it never waits for one


class Service:
    engine: Supervisor
    prompts: Prompts
    steerer: Steerer
    places: asyncio.Semaphore  # in the engine; the other open requests queue for one
    supervision: asyncio.Task[None]  # fails when the engine is given up on

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.queue: Queue[Job] = Queue(settings)
        self.has_started = False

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
        if error := self.queue.refusal():
            return error
        if not self.has_started:
            return loading()
        if self.supervision.done():
            return UnavailableError(str(self.supervision.exception()), code="engine_failed")
        return None if self.engine.is_up else restarting()

    def admit(self, trace: Trace | None = None) -> Job:
        """A place in the queue, for use in a `with` block."""
        if error := self.refusal():
            raise error
        return self.queue.add(Job(self, trace or Trace()))

    async def aclose(self) -> None:
        self.queue.is_closed = True
        if not self.has_started:
            return
        self._fail_all(cut_short())
        self.supervision.cancel()
        with suppress(asyncio.CancelledError, EngineError):
            await self.supervision
        await self.engine.close()
        await self.prompts.aclose()
        self.steerer.close()

    def _fail_all(self, error: FovealError) -> None:
        for job in self.queue:
            job.fail(error)
