"""Starts the engine, admits requests within fixed bounds, and shuts down in order."""

import asyncio
from contextlib import suppress

from foveal.config.settings import Settings
from foveal.engine.client import EngineCoreClient
from foveal.errors import EngineError, FovealError, UnavailableError
from foveal.service.admission import AdmissionQueue, cut_short, loading, restarting
from foveal.service.input_processor import InputProcessor, load_processor
from foveal.service.job import Job
from foveal.service.structured_output import StructuredOutputBuilder
from foveal.service.trace import Trace

_SPARE_PLACES = 8  # requests that wait inside the engine, so that it never waits for one


class Service:
    engine: EngineCoreClient
    prompts: InputProcessor
    structured_outputs: StructuredOutputBuilder
    places: asyncio.Semaphore  # in the engine; the other open requests queue for one
    supervision: asyncio.Task[None]  # fails when the engine is given up on

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.queue: AdmissionQueue[Job] = AdmissionQueue(settings)
        self.has_started = False

    @property
    def max_model_len(self) -> int:
        return self.engine.ready.cache_config.max_model_len

    async def start(self) -> None:
        self.engine = EngineCoreClient(self.settings)
        try:
            processor = await asyncio.to_thread(load_processor, self.settings)
            if self.settings.load_format != "dummy":
                await asyncio.to_thread(processor.family.checkpoint.fetch_weights)
            await self.engine.load(processor.family.checkpoint)
        except BaseException:
            await self.engine.close()
            raise
        self.prompts, self.structured_outputs = (
            InputProcessor(self.settings, processor),
            StructuredOutputBuilder(processor),
        )
        self.places = asyncio.Semaphore(
            self.engine.ready.scheduler_config.max_num_seqs + _SPARE_PLACES
        )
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
        self.structured_outputs.close()

    def _fail_all(self, error: FovealError) -> None:
        for job in self.queue:
            job.fail(error)
