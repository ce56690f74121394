"""A replica: one whole Service, which answers each of the front's calls with a few messages."""

import time
from collections.abc import AsyncIterator
from dataclasses import dataclass, field, replace
from typing import Any

from foveal.config.settings import Settings
from foveal.errors import FovealError
from foveal.protocol.decisions import DecisionOutput, DecisionRequest
from foveal.protocol.outputs import Piece, Tokenized
from foveal.protocol.pooling import PoolingRequest, Vectors
from foveal.service.backend import MAX_PIECES_AT_ONCE, AnyRequest, Status
from foveal.service.core import Service
from foveal.service.model_facts import ModelFacts
from foveal.service.scope import Scope
from foveal.service.tasks.generate import Generate
from foveal.service.tasks.tokenize import Tokenize
from foveal.service.trace import Trace
from foveal.utils import log_format, memory


@dataclass(frozen=True)
class ReplicaCall:
    """One request, as the front sends it."""

    source: AnyRequest
    task: Generate | Tokenize | None  # for a Source. The other requests say for themselves.
    is_stream: bool
    num_bytes: int  # that the request holds
    elapsed: float  # since the request arrived, because the machines' clocks need not agree
    trace: Trace = field(default_factory=Trace)  # so far
    scope: Scope = field(default_factory=Scope)


@dataclass(frozen=True)
class Refused:
    """The replica has not admitted the request, so another may be asked."""

    replica: str
    error: FovealError


class Accepted:
    """The replica has admitted the request. If it dies now, the request fails and is not resent."""


class Started:
    """A stream has passed every check, so its response may begin."""


# After Accepted come the tokens, the vectors, the decisions, or lists of pieces, which in a stream
# follow Started. An error may end any of these.
ReplicaMessage = (
    Refused | Accepted | Started | Tokenized | Vectors | DecisionOutput | list[Piece] | FovealError
)


@dataclass(frozen=True)
class ReplicaStatus:
    replica: str
    summary: str
    max_model_len: int
    facts: ModelFacts
    is_on_gpu: bool
    status: Status


class Replica:
    """A Service behind the methods that Ray Serve calls."""

    def __init__(self, name: str, settings: Settings) -> None:
        self._name = name
        self._service = Service(settings, owns_process=True)

    async def start(self) -> None:
        memory.leave_out_triton()
        log_format.log_to_stderr("foveal")
        self._summary = await self._service.start()

    async def answer(
        self, call: ReplicaCall, **_routing: Any
    ) -> AsyncIterator[tuple[ReplicaMessage, Trace]]:
        """Yields each message with the trace so far, from which the front takes its usage."""
        trace = replace(call.trace, started=time.perf_counter() - call.elapsed)
        refusal = self._service.refusal()
        if refusal:
            yield Refused(self._name, refusal), trace
            return
        try:
            with self._service.admit(trace, scope=call.scope) as job:
                yield Accepted(), trace
                job.charge(call.num_bytes)
                if isinstance(call.source, PoolingRequest):
                    yield await job.pool(call.source), trace
                elif isinstance(call.source, DecisionRequest):
                    yield await job.decide(call.source), trace
                elif not isinstance(call.task, Generate):
                    yield await job.tokenize(call.source), trace
                elif not call.is_stream:
                    whole = await job.generate(call.source, call.task.sampling)
                    for start in range(0, len(whole), MAX_PIECES_AT_ONCE):
                        yield whole[start : start + MAX_PIECES_AT_ONCE], trace
                else:
                    await job.start(call.source, call.task.sampling)
                    yield Started(), trace
                    while pieces := await job.next_pieces():
                        yield pieces, trace
        except FovealError as error:
            yield error, trace

    async def status(self) -> ReplicaStatus:
        status = await self._service.status()
        assert status
        return ReplicaStatus(
            replica=self._name,
            summary=self._summary,
            max_model_len=self._service.max_model_len,
            facts=self._service.facts,
            is_on_gpu=self._service.is_on_gpu,
            status=status,
        )

    async def check_health(self) -> None:
        """Fails only once the service has given up restarting its engine. Ray then replaces it."""
        if self._service.supervision.done():
            await self._service.watch()
