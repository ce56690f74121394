"""The local RequestHandle. It prepares one request, runs a task on it, and buffers the reply."""

import asyncio
import logging
from collections import deque
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TypeVar

from foveal.errors import EngineError, FovealError, brief, is_out_of_memory, out_of_memory
from foveal.mm.fetch import Charge
from foveal.protocol.chat import Chat
from foveal.protocol.decisions import DecisionOutput, DecisionRequest
from foveal.protocol.outputs import Piece, Tokenized
from foveal.protocol.pooling import EmbedRequest, PoolingRequest, Vectors
from foveal.protocol.sampling import Sampling
from foveal.service.admission import ReplyMeter
from foveal.service.backend import MAX_PIECES_AT_ONCE, Source
from foveal.service.decisions.decide import decide
from foveal.service.input_processor import PreparedRequest
from foveal.service.pooling.embed import embed
from foveal.service.pooling.score import score
from foveal.service.scope import Scope
from foveal.service.served_model import ServedModel
from foveal.service.tasks.generate import Generate
from foveal.service.tasks.task import Task, TaskContext
from foveal.service.tasks.tokenize import Tokenize
from foveal.service.trace import Trace
from foveal.service.truncation import drop_oldest_turns

logger = logging.getLogger(__name__)

Result = TypeVar("Result")

_MAX_UNREAD_PIECES = 10_000


class Job:
    """One admitted request. Its reply ends with a finish reason for each choice, or an error."""

    def __init__(
        self, model: ServedModel, trace: Trace, scope: Scope, charge: Charge, max_queued_bytes: int
    ) -> None:
        self.trace = trace
        self.scope = scope
        self.on_progress: Callable[[int, int], None] | None = None  # tiles done, and in all
        self._model = model
        self._charge = charge
        self._max_queued_bytes = max_queued_bytes
        self._context = TaskContext(model, trace, scope, self.charge, self._report_progress)
        self._producer: asyncio.Task[None] | None = None
        self._error: FovealError | None = None
        self._unread: deque[Piece] = deque()
        self._has_ended = False
        self._has_news = asyncio.Event()  # a piece, or the end

    @property
    def is_submitted(self) -> bool:
        """Whether the request has reached the engine."""
        return self._context.is_submitted

    def charge(self, num_bytes: int) -> None:
        self._charge(num_bytes)

    async def prepare(self, source: Source, max_tokens: int | None = None) -> PreparedRequest:
        if isinstance(source, Chat) and source.may_drop_turns:
            source = await drop_oldest_turns(source, max_tokens, self._context)
        return await self._context.prepare(source)

    async def run(self, prepared: PreparedRequest, task: Task[Result]) -> Result:
        return await task.run(prepared, self._context)

    async def tokenize(self, source: Source) -> Tokenized:
        return await self.run(await self.prepare(source), Tokenize())

    async def pool(self, request: PoolingRequest) -> Vectors:
        if isinstance(request, EmbedRequest):
            return await self._finish(partial(embed, request, self._context))
        return await self._finish(partial(score, request, self._context))

    async def decide(self, request: DecisionRequest) -> DecisionOutput:
        return await self._finish(partial(decide, request, self._context))

    async def generate(self, source: Source, sampling: Sampling) -> list[Piece]:
        await self.start(source, sampling)
        pieces = []
        meter = ReplyMeter(self._charge, self._max_queued_bytes)
        while waiting := await self.next_pieces():
            for piece in waiting:
                meter.add(piece)
            pieces += waiting
        return pieces

    async def start(self, source: Source, sampling: Sampling) -> None:
        self._begin(partial(self._generate, source, sampling))
        await self._context.is_checked.wait()
        if self._error:
            raise self._error

    async def next_pieces(self) -> list[Piece]:
        while not (self._unread or self._has_ended):
            self._has_news.clear()
            await self._has_news.wait()
        if self._error and not self._unread:
            raise self._error
        count = min(len(self._unread), MAX_PIECES_AT_ONCE)
        return [self._unread.popleft() for _ in range(count)]

    def fail(self, error: FovealError) -> None:
        """Ends the request with `error`, unless it has already ended."""
        self._context.leave_engine()
        if self._error or (self._producer and self._producer.done()):
            return
        self._error = error.with_traceback(None)  # whose frames would keep the request's data
        if self._producer:
            self._producer.cancel()
        self._context.is_checked.set()
        self._end()

    async def _generate(self, source: Source, sampling: Sampling) -> None:
        """Fills `_unread` with the reply."""
        self._model.facts.check_task("generate")
        task = Generate(self._model.resolve(sampling))
        generation = await self.run(await self.prepare(source, task.sampling.max_tokens), task)
        await generation.stream(self._deliver)

    async def _finish(self, work: Callable[[], Awaitable[Result]]) -> Result:
        """Returns the result of work that makes no pieces. `fail` can stop it."""
        results = []

        async def keep_result() -> None:
            results.append(await work())

        self._begin(keep_result)
        await self.next_pieces()  # there are none, so it waits for the end
        return results[0]

    def _begin(self, work: Callable[[], Awaitable[None]]) -> None:
        """Runs the work beside the reader, which may be slow. `fail` can then stop it."""
        if not self._error:
            self._producer = asyncio.create_task(self._produce(work))

    async def _produce(self, work: Callable[[], Awaitable[None]]) -> None:
        try:
            await work()
            self._end()
        except Exception as error:
            self.fail(_as_foveal_error(error))
        finally:
            self._context.leave_engine()

    def _deliver(self, piece: Piece) -> None:
        if len(self._unread) >= _MAX_UNREAD_PIECES:
            raise EngineError(
                f"The answer was stopped with {_MAX_UNREAD_PIECES:,} tokens unread. Read faster.",
                code="slow_reader",
            )
        self._unread.append(piece)
        self._has_news.set()

    def _end(self) -> None:
        self._has_ended = True
        self._has_news.set()

    def _report_progress(self, num_done: int, num_tiles: int) -> None:
        if self.on_progress:
            self.on_progress(num_done, num_tiles)


def _as_foveal_error(error: Exception) -> FovealError:
    if isinstance(error, FovealError):
        return error
    if is_out_of_memory(error):
        return out_of_memory()
    logger.error("A request failed unexpectedly.", exc_info=error)
    return EngineError(f"The request failed unexpectedly ({brief(error)}).")
