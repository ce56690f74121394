"""The local Backend. It starts the engine, admits requests within limits, and shuts down."""

import asyncio
import gc
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

from foveal.config.checkpoint import Checkpoint
from foveal.config.settings import Settings
from foveal.config.sharing import Footprint, Sharing
from foveal.engine.client import EngineCoreClient
from foveal.engine.messages import Ready
from foveal.errors import FovealError, UnavailableError
from foveal.mm.fetch import Charge
from foveal.service.admission import AdmissionQueue, loading, restarting, shut_down
from foveal.service.backend import Status
from foveal.service.defaults import SamplingDefaults
from foveal.service.engine_queue import EngineQueue
from foveal.service.input_processor import InputProcessor, load_processor
from foveal.service.job import Job
from foveal.service.model_facts import ModelFacts
from foveal.service.resources import Resources
from foveal.service.scope import Scope
from foveal.service.served_model import ServedModel
from foveal.service.structured_output import StructuredOutputBuilder
from foveal.service.trace import Trace
from foveal.utils.process import Child

if TYPE_CHECKING:
    from foveal.processors.processor import Processor

_SPARE_REQUESTS = 8  # that wait inside the engine, so that it never idles for the next one


@dataclass(frozen=True)
class Hosting:
    """What a Service is given by a server that has other models too."""

    name: str
    checkpoint: Checkpoint
    resources: Resources
    sharing: Sharing


class Service:
    """Serves one model from this process.

    `owns_process` lets it tune the whole process, which it must not do as a library.
    `engine_process` is one that has been started early.
    """

    _model: ServedModel
    supervision: asyncio.Task[None]  # fails once the engine has been restarted too often

    def __init__(
        self,
        settings: Settings,
        owns_process: bool = False,
        engine_process: Child | None = None,
        hosting: Hosting | None = None,
    ) -> None:
        self.settings = settings
        self.max_model_len = 0
        self.facts = ModelFacts()
        self.is_on_gpu = False
        self.footprint: Footprint | None = None
        self._hosting = hosting
        self._owns_process = owns_process
        self._engine_process = engine_process
        self._queue: AdmissionQueue[Job] = AdmissionQueue(settings)

    @property
    def counts(self) -> Counter[str]:
        return self._model.engine.counts

    async def start(self) -> str:
        settings = self.settings
        hosting = self._hosting
        if hosting:
            engine = EngineCoreClient(settings, self._engine_process, hosting.sharing, hosting.name)
        else:
            engine = EngineCoreClient(settings, self._engine_process)
        try:
            processor, defaults, ready = await _load(settings, engine, hosting)
            self._model = self._assemble(processor, defaults, engine, ready)
        except BaseException:
            await engine.close()
            raise
        self.supervision = asyncio.create_task(engine.run(on_loss=self._fail_all))
        self.max_model_len = self._model.max_model_len
        self.facts = self._model.facts
        self.is_on_gpu = ready.is_on_gpu
        self.footprint = ready.footprint
        if self._owns_process:
            tune_process()
        return ready.summary

    async def watch(self) -> None:
        await self.supervision

    def refusal(self) -> FovealError | None:
        error = self._queue.refusal()
        if error:
            return error
        if not self.max_model_len:
            return loading()
        if self.supervision.done():
            return UnavailableError(str(self.supervision.exception()), code="engine_failed")
        return None if self._model.engine.is_up else restarting()

    @contextmanager
    def admit(
        self, trace: Trace, charge: Charge | None = None, scope: Scope | None = None
    ) -> Iterator[Job]:
        """Takes a request in. Its bytes go to `charge`, if it already has a place elsewhere."""

        def charge_here(num_bytes: int) -> None:
            self._queue.charge(job, num_bytes)

        error = self.refusal()
        if error:
            raise error
        job = Job(
            self._model,
            trace,
            scope or Scope(),
            charge or charge_here,
            self.settings.max_queued_bytes,
        )
        with self._queue.hold(job):
            yield job

    async def status(self) -> Status | None:
        if not self.max_model_len:
            return None
        engine = self._model.engine
        step = engine.last_step
        num_unsubmitted = sum(not job.is_submitted for job in self._queue)
        # The last step does not know of those that have come during this one, which may be long.
        num_unserved = max(0, engine.num_requests - step.num_served)
        return Status(
            num_engines_up=1 if engine.is_up else 0,
            num_running=step.num_running,
            num_waiting=num_unserved + num_unsubmitted,
            kv_cache_usage=step.kv_cache_usage,
            counts=self.counts.copy(),
        )

    async def drain(self, grace: float) -> None:
        await self._queue.drain(grace)

    async def aclose(self) -> None:
        self._queue.is_closed = True
        if not self.max_model_len:
            return
        self._fail_all(shut_down())
        self.supervision.cancel()
        await asyncio.gather(self.supervision, return_exceptions=True)
        await self._model.engine.close()
        if not self._hosting:
            await self._model.inputs.aclose()

    def _assemble(
        self,
        processor: "Processor",
        defaults: SamplingDefaults,
        engine: EngineCoreClient,
        ready: Ready,
    ) -> ServedModel:
        max_model_len = ready.cache_config.max_model_len
        resources = self._hosting.resources if self._hosting else Resources(self.settings)
        num_places = ready.scheduler_config.max_num_seqs + _SPARE_REQUESTS
        return ServedModel(
            facts=ModelFacts.of(self.settings, processor),
            inputs=InputProcessor(self.settings, processor, max_model_len, resources),
            structured_outputs=StructuredOutputBuilder(processor, resources.grammars),
            defaults=defaults,
            engine_queue=EngineQueue(num_places, resources.waiting_tiles),
            lora_engine_queue=EngineQueue(num_places, resources.waiting_tiles),
            engine=engine,
            max_model_len=max_model_len,
        )

    def _fail_all(self, error: FovealError) -> None:
        for job in self._queue:
            job.fail(error)


async def _load(
    settings: Settings, engine: EngineCoreClient, hosting: Hosting | None
) -> tuple["Processor", SamplingDefaults, Ready]:
    """Loads the processor and the engine side by side, and puts the processor's errors first.

    Weights that have to be downloaded wait for the processor, which may refuse the model.
    """
    checkpoint = hosting.checkpoint if hosting else await asyncio.to_thread(Checkpoint.of, settings)
    engine_ready: asyncio.Task[Ready] | None = None
    if hosting or settings.load_format == "dummy" or checkpoint.has_weights():
        engine_ready = asyncio.create_task(engine.load(checkpoint))
    try:
        processor = await asyncio.to_thread(load_processor, settings, checkpoint)
        defaults = SamplingDefaults(settings, processor.generation_config)
    except BaseException:
        if engine_ready:
            engine_ready.cancel()
            await asyncio.gather(engine_ready, return_exceptions=True)
        raise
    if engine_ready:
        return processor, defaults, await engine_ready
    await asyncio.to_thread(checkpoint.fetch_weights)
    return processor, defaults, await engine.load(checkpoint)


def tune_process() -> None:
    """Tunes a process that only serves, once it has imported its libraries."""
    import torch

    torch.set_num_threads(1)  # images are resized in parallel, and the engine needs the cores
    # The loop waits this long for a busy thread after each system call.
    sys.setswitchinterval(0.0005)
    gc.freeze()  # or every full collection would walk the libraries, and stall the streams
