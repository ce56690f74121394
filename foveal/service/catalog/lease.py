"""One request to a server whose models load on demand."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack

from foveal.errors import FovealError, RequestError
from foveal.protocol.chat import Chat
from foveal.protocol.decisions import DecisionOutput, DecisionRequest
from foveal.protocol.outputs import Piece, Tokenized
from foveal.protocol.pooling import EmbedRequest, PoolingRequest, Vectors
from foveal.protocol.sampling import Sampling
from foveal.service.admission import AdmissionQueue, restarting
from foveal.service.backend import Source
from foveal.service.catalog.base import ModelInfo
from foveal.service.catalog.entry import Claim, Entry
from foveal.service.job import Job
from foveal.service.model_facts import NEEDED_CAPABILITIES, Capability, TaskName
from foveal.service.scope import Scope
from foveal.service.trace import Trace


class Lease:
    """Waits for a request's model, and keeps it loaded until the request is closed.

    It is the request's Admission, and then its RequestHandle.
    """

    _entry: Entry

    def __init__(
        self, entries: Mapping[str, Entry], queue: AdmissionQueue["Lease"], trace: Trace
    ) -> None:
        self.trace = trace
        self.scope = Scope()
        self._entries = entries
        self._queue = queue
        self._idle_timeout: float | None = None
        self._claim: Claim | None = None
        self._job: Job | None = None
        self._error: FovealError | None = None
        self._held = ExitStack()

    def charge(self, num_bytes: int) -> None:
        self._queue.charge(self, num_bytes)

    def select(self, name: str) -> "Lease":
        self._entry = self._entries[name]
        self.trace.model = name
        return self

    def describe(self) -> ModelInfo:
        return self._entry.describe()

    def keep_loaded(self, seconds: float) -> None:
        self._idle_timeout = seconds

    async def load(self) -> None:
        if self._error:
            raise self._error
        claim = self._claim = self._entry.claim(self._idle_timeout)
        self._held.callback(self._entry.release, claim)
        if not claim.is_settled.is_set():
            with self.trace.timing("load"):
                await claim.is_settled.wait()
        error = self._error or claim.error
        if error:
            raise error

    def unload(self) -> None:
        self._entry.expire()

    async def tokenize(self, source: Source) -> Tokenized:
        job = await self._open_job(None, [source])
        return await job.tokenize(source)

    async def pool(self, request: PoolingRequest) -> Vectors:
        task: TaskName = "embed" if isinstance(request, EmbedRequest) else "score"
        job = await self._open_job(task, request.inputs)
        return await job.pool(request)

    async def decide(self, request: DecisionRequest) -> DecisionOutput:
        job = await self._open_job("generate", request.inputs)
        return await job.decide(request)

    async def generate(self, source: Source, sampling: Sampling) -> list[Piece]:
        job = await self._open_job("generate", [source])
        return await job.generate(source, sampling)

    async def start(self, source: Source, sampling: Sampling) -> None:
        job = await self._open_job("generate", [source])
        await job.start(source, sampling)

    async def next_pieces(self) -> list[Piece]:
        assert self._job
        return await self._job.next_pieces()

    def fail(self, error: FovealError) -> None:
        """Ends the request with `error`, unless it has already ended."""
        self._error = self._error or error
        if self._claim:
            self._claim.is_settled.set()
        if self._job:
            self._job.fail(error)

    def close(self) -> None:
        self._held.close()

    async def _open_job(self, task: TaskName | None, sources: Sequence[Source]) -> Job:
        # These come before the load, so that a request that cannot be answered unloads no model.
        self._entry.check_usable()
        if task:
            self._require(NEEDED_CAPABILITIES[task], task, "unsupported_task")
        if any(isinstance(source, Chat) and source.images for source in sources):
            self._require("vision", "take images", "images_not_supported")
        await self.load()
        service = self._entry.service
        if not service:  # its engine gave up just now
            raise restarting()
        self._job = self._held.enter_context(service.admit(self.trace, self.charge, self.scope))
        return self._job

    def _require(self, capability: Capability, verb: str, code: str) -> None:
        """Refuses what the chosen model cannot do, and names a model that can."""
        capabilities = self._entry.facts.capabilities
        if capability in capabilities:
            return
        able = [e.name for e in self._entries.values() if capability in e.facts.capabilities]
        advice = f"Of the models here, {able[0]!r} can" if able else "No model here can"
        raise RequestError(
            f"this model cannot {verb}, as it has only {', '.join(capabilities)}. {advice}.",
            param="model",
            code=code,
        )
