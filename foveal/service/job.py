"""One request, from admission until it is closed. Closing it frees whatever it holds."""

import asyncio
import itertools
import logging
import secrets
from collections.abc import Callable
from typing import TYPE_CHECKING, Self

from foveal.engine.messages import EngineCoreOutput, EngineCoreRequest
from foveal.errors import EngineError, FovealError, brief
from foveal.protocol.chat import Chat
from foveal.protocol.completion import RawPrompts
from foveal.protocol.outputs import Piece, Reply, join
from foveal.protocol.prompt import Prompt
from foveal.protocol.sampling import Sampling, with_defaults
from foveal.service.input_processor import RenderedPrompt, Tokenised
from foveal.service.output.detokenizer import IncrementalDetokenizer
from foveal.service.structured_output import StructuredOutput
from foveal.service.trace import Trace

if TYPE_CHECKING:
    from foveal.service.core import Service

logger = logging.getLogger(__name__)

_MAX_UNREAD_PIECES = 10_000
_request_ids = itertools.count()


class Job:
    """Call `start`, then `next_piece` or `reply`. Either ends with finish reasons or raises."""

    def __init__(self, service: "Service", trace: Trace) -> None:
        self.trace = trace
        self.is_submitted = False
        self.on_progress: Callable[[int, int], None] | None = None  # tiles done, and in all
        self._service = service
        self._task: asyncio.Task[None] | None = None
        self._error: FovealError | None = None
        self._checked = asyncio.Event()
        self._unread: asyncio.Queue[Piece | None] = asyncio.Queue()
        self._answers: dict[
            int, IncrementalDetokenizer
        ] = {}  # unfinished, by the engine's request id
        self._deltas: asyncio.Queue[EngineCoreOutput] = asyncio.Queue()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.fail(EngineError("The request was closed."))
        self._service.queue.release(self)

    def charge(self, num_bytes: int) -> None:
        """Count bytes that this request holds. Raises OverloadedError if there is no room."""
        self._service.queue.reserve(self, num_bytes)

    async def tokenise(self, source: Chat | RawPrompts) -> Tokenised:
        prompts = self._service.prompts
        if isinstance(source, RawPrompts):
            return await prompts.tokenise_raw(source)
        rendered = await prompts.render(source, self.charge, self.trace)
        return await prompts.tokenise(rendered, self.trace)

    async def start(self, source: Chat | RawPrompts, sampling: Sampling) -> None:
        """Returns once the request has passed every check, so that a response may begin."""
        if not self._error:
            self._task = asyncio.create_task(self._run(source, sampling))
            await self._checked.wait()
        if self._error:
            raise self._error

    async def next_piece(self) -> Piece | None:
        """None at the end. Cancelling a call loses nothing."""
        piece = await self._unread.get()
        if piece is None and self._error:
            raise self._error
        return piece

    async def reply(self) -> Reply:
        pieces = []
        while piece := await self.next_piece():
            pieces.append(piece)
        return Reply(join(pieces), self.trace.usage)

    def fail(self, error: FovealError) -> None:
        """End the request with `error`, unless it has ended already."""
        if self._error or (self._task and self._task.done()):
            return
        self._error = error
        if self._task:
            self._task.cancel()
        for request_id in reversed(self._answers):  # or waiting ones would take the freed seats
            self._service.engine.abort(request_id)
        self._checked.set()
        self._unread.put_nowait(None)

    async def _run(self, source: Chat | RawPrompts, sampling: Sampling) -> None:
        try:
            await self._generate(source, self._settle(sampling))
            self._unread.put_nowait(None)
        except FovealError as error:
            self.fail(error)
        except Exception as error:
            logger.exception("A request failed unexpectedly.")
            self.fail(EngineError(f"The request failed unexpectedly ({brief(error)})."))

    def _settle(self, sampling: Sampling) -> Sampling:
        processor = self._service.prompts.processor
        for name in ("logit_bias", "stop_token_ids"):
            processor.check_token_ids(getattr(sampling, name) or (), name)
        return with_defaults(sampling, processor.generation_config)

    async def _generate(self, source: Chat | RawPrompts, sampling: Sampling) -> None:
        service = self._service
        rendered: RenderedPrompt | RawPrompts
        if isinstance(source, Chat):
            rendered = await service.prompts.render(source, self.charge, self.trace)
        else:
            rendered = source
        text = rendered.text if isinstance(rendered, RenderedPrompt) else ""
        structured_output = await service.structured_outputs.build(source, text, sampling)
        prompts = await self._build(rendered, self.trace)
        self._checked.set()
        if service.places.locked():
            prompts = []  # tiles are many times their file's size; they are cut again in turn
        with self.trace.timing("queue"):
            await service.places.acquire()
        try:
            prompts = prompts or await self._build(rendered, Trace())
            num_tiles = prompts[0].num_encoder_tiles
            self._submit(prompts, sampling, structured_output)
            del prompts, rendered
            await self._follow(num_tiles, sampling.n)
        finally:
            service.places.release()

    async def _build(self, rendered: RenderedPrompt | RawPrompts, trace: Trace) -> list[Prompt]:
        prompts, limit = self._service.prompts, self._service.max_model_len
        if isinstance(rendered, RawPrompts):
            return await prompts.build_raw(rendered, limit, trace)
        return [await prompts.build(rendered, limit, trace)]

    def _submit(
        self, prompts: list[Prompt], sampling: Sampling, structured_output: StructuredOutput
    ) -> None:
        processor = self._service.prompts.processor
        eos = () if sampling.ignore_eos else processor.eos_token_ids
        stop_ids = frozenset([*eos, *sampling.stop_token_ids])
        requests: list[EngineCoreRequest] = []
        for prompt in prompts:
            seed = secrets.randbits(64) if sampling.seed is None else sampling.seed
            for choice in range(sampling.n):
                request = EngineCoreRequest(
                    next(_request_ids),
                    prompt,
                    sampling,
                    stop_ids,
                    f"{seed} {choice}",
                    structured_output.grammar,
                )
                self._answers[request.id] = IncrementalDetokenizer(
                    len(requests), processor.tokenizer, sampling, structured_output.new_parsers()
                )
                requests.append(request)
        self._service.engine.submit(requests, self._deltas.put_nowait)
        self.is_submitted = True

    async def _follow(self, num_tiles: int, num_choices: int) -> None:
        # Each prompt's first choice speaks for it, until it has a token.
        trace, reading = self.trace, set(list(self._answers)[::num_choices])
        self._report_progress(0, num_tiles)
        while self._answers:
            delta = await self._deltas.get()
            if delta.error:
                raise EngineError(delta.error, code="request_failed")
            if delta.request_id in reading:
                if num_tiles:
                    trace.add("encoder", delta.encoder_seconds)
                self._report_progress(delta.num_tiles_done, num_tiles)
                if delta.token:
                    reading.remove(delta.request_id)
                    trace.cached_tokens += delta.num_cached_tokens
                    trace.seconds.setdefault("first_token", trace.elapsed)
            if delta.token and (answer := self._answers.get(delta.request_id)):
                trace.completion_tokens += 1
                self._deliver(delta.request_id, answer.add(delta.token, delta.finish_reason))
                trace.reasoning_tokens += answer.is_reasoning

    def _report_progress(self, num_done: int, num_tiles: int) -> None:
        if self.on_progress and num_tiles:
            self.on_progress(num_done, num_tiles)

    def _deliver(self, request_id: int, piece: Piece) -> None:
        if self._unread.qsize() >= _MAX_UNREAD_PIECES:
            raise EngineError(
                f"The answer was stopped with {_MAX_UNREAD_PIECES:,} tokens unread. Read faster.",
                code="slow_reader",
            )
        if piece.finish_reason:
            self.trace.finish_reasons.append(piece.finish_reason)
            self._service.engine.abort(request_id)  # it knows nothing of stop strings
            del self._answers[request_id]
        if piece != Piece(piece.index, ""):
            self._unread.put_nowait(piece)
