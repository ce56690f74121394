"""The Backend of the front. It passes each request to a replica through a Ray Serve handle."""

import asyncio
import logging
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any, cast

from foveal.cluster.affinity import affinity_key
from foveal.cluster.replica import Accepted, Refused, ReplicaCall, ReplicaMessage, ReplicaStatus
from foveal.config.settings import Settings
from foveal.errors import EngineError, FovealError, brief
from foveal.protocol.decisions import DecisionOutput, DecisionRequest
from foveal.protocol.outputs import Piece, Tokenized
from foveal.protocol.pooling import PoolingRequest, Vectors
from foveal.protocol.sampling import Sampling
from foveal.service.admission import AdmissionQueue, loading, restarting, shut_down
from foveal.service.backend import AnyRequest, Source, Status
from foveal.service.model_facts import ModelFacts
from foveal.service.scope import Scope
from foveal.service.tasks.generate import Generate
from foveal.service.tasks.tokenize import Tokenize
from foveal.service.trace import Trace

logger = logging.getLogger(__name__)

_POLL_INTERVAL = 1
_POLL_TIMEOUT = 3


class RayBackend:
    """Admits requests, and polls the replicas. `deployment` is their Serve handle."""

    def __init__(self, settings: Settings, deployment: Any = None) -> None:
        self.settings = settings
        self.deployment = deployment
        self.max_model_len = 0
        self.facts = ModelFacts()
        self.is_on_gpu = False
        self.queue: AdmissionQueue[RayRequest] = AdmissionQueue(settings)
        self._replicas: list[ReplicaStatus] = []  # those that answered the last poll
        self._counts: dict[str, Counter[str]] = {}  # of lost replicas too, so that no total falls

    @property
    def unavailable(self) -> set[str]:
        """The replicas that are gone, silent or restarting."""
        return self._counts.keys() - self._available

    @property
    def _available(self) -> set[str]:
        return {reply.replica for reply in self._replicas if reply.status.num_engines_up}

    async def start(self) -> str:
        await self._poll()
        while not self._replicas:
            await asyncio.sleep(_POLL_INTERVAL)
            await self._poll()
        return f"Replicas: {len(self._replicas)}, of which one says:\n{self._replicas[0].summary}"

    async def watch(self) -> None:
        """Polls the replicas. It never raises, because Ray never stops replacing lost ones."""
        while True:
            await asyncio.sleep(_POLL_INTERVAL)
            await self._poll()

    def refusal(self) -> FovealError | None:
        error = self.queue.refusal()
        if error:
            return error
        if not self.max_model_len:
            return loading()
        return None if self._available else restarting()

    @contextmanager
    def admit(self, trace: Trace) -> Iterator["RayRequest"]:
        error = self.refusal()
        if error:
            raise error
        with self.queue.hold(RayRequest(self, trace)) as request:
            yield request

    async def status(self) -> Status | None:
        if not self.max_model_len:
            return None
        await self._poll()
        statuses = [replica.status for replica in self._replicas]
        num_unrouted = sum(not request.is_accepted for request in self.queue)
        return Status(
            num_engines_up=sum(status.num_engines_up for status in statuses),
            num_running=sum(status.num_running for status in statuses),
            num_waiting=sum(status.num_waiting for status in statuses) + num_unrouted,
            kv_cache_usage=sum(status.kv_cache_usage / len(statuses) for status in statuses),
            counts=sum(self._counts.values(), Counter()),
        )

    async def drain(self, grace: float) -> None:
        await self.queue.drain(grace)

    async def aclose(self) -> None:
        self.queue.is_closed = True
        for request in self.queue:
            request.fail(shut_down())

    async def _poll(self) -> None:
        replies = []
        with suppress(Exception):  # there is no replica, or no Ray
            # The async version would lose every reply if one replica were frozen.
            wait = self.deployment.broadcast("status").results
            replies = await asyncio.to_thread(wait, timeout_s=_POLL_TIMEOUT, return_exceptions=True)
        self._replicas = [reply for reply in replies if isinstance(reply, ReplicaStatus)]
        self._counts |= {replica.replica: replica.status.counts for replica in self._replicas}
        lengths = (replica.max_model_len for replica in self._replicas)
        self.max_model_len = min(lengths, default=self.max_model_len)
        if self._replicas:
            self.facts = self._replicas[0].facts
            self.is_on_gpu = self._replicas[0].is_on_gpu
        else:  # Ray would queue these requests for as long as it has no replica
            for request in self.queue:
                if not request.is_accepted:
                    request.fail(restarting())


class RayRequest:
    """The RequestHandle of a request that a replica answers."""

    def __init__(self, backend: RayBackend, trace: Trace) -> None:
        self.trace = trace
        self.scope = Scope()
        self.is_accepted = False
        self._backend = backend
        self._num_bytes = 0
        self._messages: asyncio.Queue[ReplicaMessage | None] = asyncio.Queue()  # None: the end
        self._relaying: asyncio.Task[None] | None = None

    def charge(self, num_bytes: int) -> None:
        self._backend.queue.charge(self, num_bytes)
        self._num_bytes += num_bytes

    async def tokenize(self, source: Source) -> Tokenized:
        return cast(Tokenized, await self._send(source, Tokenize(), is_stream=False))

    async def pool(self, request: PoolingRequest) -> Vectors:
        return cast(Vectors, await self._send(request, None, is_stream=False))

    async def decide(self, request: DecisionRequest) -> DecisionOutput:
        return cast(DecisionOutput, await self._send(request, None, is_stream=False))

    async def generate(self, source: Source, sampling: Sampling) -> list[Piece]:
        pieces = cast(list[Piece], await self._send(source, Generate(sampling), is_stream=False))
        meter = self._backend.queue.meter_reply(self)
        for piece in pieces:
            meter.add(piece)
        return pieces

    async def start(self, source: Source, sampling: Sampling) -> None:
        await self._send(source, Generate(sampling), is_stream=True)

    async def next_pieces(self) -> list[Piece]:
        pieces = await self._receive()
        return pieces if isinstance(pieces, list) else []

    def fail(self, error: FovealError) -> None:
        self._messages.put_nowait(error)
        if self._relaying:
            self._relaying.cancel()

    async def _send(
        self, source: AnyRequest, task: Generate | Tokenize | None, is_stream: bool
    ) -> ReplicaMessage | None:
        """Sends the request to a replica, and returns the first message after Accepted."""
        if self._messages.empty():  # otherwise it has already failed
            call = ReplicaCall(
                source=source,
                task=task,
                is_stream=is_stream,
                num_bytes=self._num_bytes,
                elapsed=self.trace.elapsed,
                trace=replace(self.trace),
                scope=self.scope,
            )
            self._relaying = asyncio.create_task(self._route(call))
        return await self._receive()

    async def _receive(self) -> ReplicaMessage | None:
        message = await self._messages.get()
        if isinstance(message, FovealError):
            raise message
        return message

    async def _route(self, call: ReplicaCall) -> None:
        """Tries replicas until one admits the request, or the router has no other to offer."""
        refusers: set[str] = set()
        try:
            key = await asyncio.to_thread(affinity_key, call.source)
            while isinstance(last := await self._relay(call, key, refusers), Refused):
                if last.replica in refusers:
                    last = last.error
                    break
                refusers.add(last.replica)
        except Exception as error:
            logger.warning("A replica was lost (%s).", brief(error))
            last = EngineError("The replica was lost. Send the request again.", code="engine_lost")
        self._messages.put_nowait(last)

    async def _relay(
        self, call: ReplicaCall, key: bytes | None, avoided: set[str]
    ) -> ReplicaMessage | None:
        """Queues a stream's messages as they come, and returns the message that ends the call."""
        method = self._backend.deployment.options(method_name="answer", stream=True)
        messages = method.remote(call, affinity=key, avoided=avoided | self._backend.unavailable)
        last: ReplicaMessage | None = None
        try:
            async for message, trace in messages:
                vars(self.trace).update(vars(trace), started=self.trace.started)
                if isinstance(message, Accepted):
                    self.is_accepted = True
                elif call.is_stream and not isinstance(message, Refused | FovealError):
                    self._messages.put_nowait(message)
                elif isinstance(last, list) and isinstance(message, list):
                    last += message
                else:
                    last = message
        except asyncio.CancelledError:
            messages.cancel()
            raise
        return last
