"""The local RequestHandle: takes one request through its checks, the engine and detokenising."""

import asyncio
import itertools
import logging
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from foveal.engine.client import EngineCoreClient
from foveal.engine.messages import EngineCoreOutput, EngineCoreRequest
from foveal.errors import EngineError, FovealError, brief, is_out_of_memory, out_of_memory
from foveal.protocol.chat import Chat
from foveal.protocol.completion import RawPrompts
from foveal.protocol.outputs import Piece, Tokenized
from foveal.protocol.prompt import Prompt
from foveal.protocol.sampling import Sampling
from foveal.service.admission import AdmissionQueue
from foveal.service.backend import Source
from foveal.service.defaults import SamplingDefaults
from foveal.service.engine_queue import EngineQueue
from foveal.service.input_processor import InputProcessor, RenderedPrompt
from foveal.service.output.detokenizer import IncrementalDetokenizer
from foveal.service.structured_output import StructuredOutput, StructuredOutputBuilder, Unenforced
from foveal.service.trace import Trace

logger = logging.getLogger(__name__)

_MAX_UNREAD_PIECES = 10_000
_OUTPUTS_PER_TURN = 16
_BYTES_PER_TOKEN = 40  # of a prompt, as a Python integer in a tuple
_request_ids = itertools.count()


class Job:
    """A reply always ends either with a finish reason for each choice or with an error."""

    def __init__(
        self,
        trace: Trace,
        queue: AdmissionQueue["Job"],
        inputs: InputProcessor,
        structured_outputs: StructuredOutputBuilder,
        engine: EngineCoreClient,
        engine_queue: EngineQueue,
        defaults: SamplingDefaults,
        max_model_len: int,
    ) -> None:
        self.trace = trace
        self.is_submitted = False
        self.on_progress: Callable[[int, int], None] | None = None  # tiles done, and in all
        self._queue, self._inputs, self._structured_outputs = queue, inputs, structured_outputs
        self._engine, self._engine_queue = engine, engine_queue
        self._defaults, self._max_model_len = defaults, max_model_len
        self._task: asyncio.Task[None] | None = None
        self._error: FovealError | None = None
        self._checked = asyncio.Event()
        self._unread: asyncio.Queue[Piece | None] = asyncio.Queue()
        self._unfinished: dict[int, IncrementalDetokenizer] = {}  # by the engine's request id
        self._texts: dict[int, list[str]] = defaultdict(list)  # of choices that will be verified
        self._engine_outputs: asyncio.Queue[EngineCoreOutput] = asyncio.Queue()

    @property
    def has_unread(self) -> bool:
        """Whether `next_piece` would return without waiting."""
        return not self._unread.empty()

    def charge(self, num_bytes: int) -> None:
        self._queue.charge(self, num_bytes)

    async def tokenize(self, source: Source) -> Tokenized:
        if isinstance(source, RawPrompts):
            return await self._inputs.tokenize_raw(source)
        rendered = await self._inputs.render(source, self.charge, self.trace)
        return await self._inputs.tokenize(rendered, self.trace)

    async def generate(self, source: Source, sampling: Sampling) -> list[Piece]:
        await self.start(source, sampling)
        pieces, meter = [], self._queue.meter_reply(self)
        while piece := await self.next_piece():
            meter.add(piece)
            pieces.append(piece)
        return pieces

    async def start(self, source: Source, sampling: Sampling) -> None:
        if not self._error:
            self._task = asyncio.create_task(self._run(source, sampling))
            await self._checked.wait()
        if self._error:
            raise self._error

    async def next_piece(self) -> Piece | None:
        piece = await self._unread.get()
        if piece is None and self._error:
            raise self._error
        return piece

    def fail(self, error: FovealError) -> None:
        """Ends the request with `error`, unless it has already ended."""
        if self._error or (self._task and self._task.done()):
            return
        self._error = error.with_traceback(None)  # whose frames would keep the request's data
        if self._task:
            self._task.cancel()
        # The waiting choices go first, or they would start in the running ones' places.
        for request_id in reversed(self._unfinished):
            self._engine.abort(request_id)
        self._checked.set()
        self._unread.put_nowait(None)

    async def _run(self, source: Source, sampling: Sampling) -> None:
        try:
            await self._process(source, self._resolve(sampling))
            self._unread.put_nowait(None)
        except FovealError as error:
            self.fail(error)
        except Exception as error:
            if is_out_of_memory(error):
                return self.fail(out_of_memory())
            logger.exception("A request failed unexpectedly.")
            self.fail(EngineError(f"The request failed unexpectedly ({brief(error)})."))

    def _resolve(self, sampling: Sampling) -> Sampling:
        """Checks the token ids against the vocabulary, and fills in the server's defaults."""
        processor = self._inputs.processor
        for name in ("logit_bias", "stop_token_ids"):
            processor.check_token_ids(getattr(sampling, name) or (), name)
        return self._defaults.fill(sampling)

    async def _process(self, source: Source, sampling: Sampling) -> None:
        rendered: RenderedPrompt | RawPrompts
        if isinstance(source, Chat):
            rendered = await self._inputs.render(source, self.charge, self.trace)
        else:
            rendered = source
        text = rendered.text if isinstance(rendered, RenderedPrompt) else ""
        structured_output = await self._structured_outputs.build(source, text, sampling)
        request = await self._prepare_request(source, sampling, structured_output)
        has_images = isinstance(rendered, RenderedPrompt) and bool(rendered.images)
        build = partial(self._build_prompts, rendered)
        prompts = await self._engine_queue.enter(build, has_images, self.trace)
        try:
            num_tiles = prompts[0].num_encoder_tiles
            self._submit(prompts, request, sampling, structured_output)
            self._echo(prompts, sampling, text)
            del prompts, rendered, build, text
            await self._receive_outputs(num_tiles, sampling.n, structured_output)
        finally:
            self._engine_queue.leave()

    async def _prepare_request(
        self, source: Source, sampling: Sampling, structured_output: StructuredOutput
    ) -> Callable[..., EngineCoreRequest]:
        """Returns a maker of the engine's requests, with all that their choices share filled in."""
        inputs, prediction = self._inputs, tuple[int, ...]()
        if sampling.prediction is not None:
            prediction = await inputs.encode_prediction(sampling.prediction, self._max_model_len)
            self.charge(_BYTES_PER_TOKEN * len(prediction))
            self.trace.has_prediction = True
        eos = () if sampling.ignore_eos else inputs.processor.eos_token_ids
        # Not every template can turn thinking off, but any model's can be ended at once.
        thinks = not isinstance(source, Chat) or source.reasoning_effort != "none"
        return partial(
            EngineCoreRequest,
            sampling=replace(sampling, prediction=None, bad_words=()),
            stop_token_ids=frozenset([*eos, *sampling.stop_token_ids]),
            grammar=structured_output.grammar,
            is_grammar_slow=structured_output.is_grammar_slow,
            parent_id=next(_request_ids),
            prediction=prediction,
            bad_words=self._defaults.bad_words + await inputs.encode_bad_words(sampling.bad_words),
            thinking_budget=structured_output.thinking_budget(
                sampling.thinking_token_budget * thinks
            ),
        )

    async def _build_prompts(self, rendered: RenderedPrompt | RawPrompts) -> list[Prompt]:
        """Makes the last of the checks, after which a stream may begin."""
        if isinstance(rendered, RawPrompts):
            prompts = await self._inputs.build_raw(rendered, self._max_model_len, self.trace)
        else:
            prompts = [await self._inputs.build(rendered, self._max_model_len, self.trace)]
        self.charge(_BYTES_PER_TOKEN * self.trace.prompt_tokens)
        self._checked.set()
        return prompts

    def _submit(
        self,
        prompts: list[Prompt],
        make_request: Callable[..., EngineCoreRequest],
        sampling: Sampling,
        structured_output: StructuredOutput,
    ) -> None:
        requests: list[EngineCoreRequest] = []
        tokenizer = self._inputs.processor.tokenizer
        for prompt in prompts:
            for choice in range(sampling.n):
                seed = None if sampling.seed is None else f"{sampling.seed} {choice}"
                request = make_request(next(_request_ids), prompt, seed=seed)
                self._unfinished[request.id] = IncrementalDetokenizer(
                    len(requests), tokenizer, sampling, structured_output.new_parsers()
                )
                requests.append(request)
        self._engine.submit(requests, self._engine_outputs.put_nowait)
        self.is_submitted = True

    def _echo(self, prompts: list[Prompt], sampling: Sampling, text: str) -> None:
        """Begins each choice with its prompt's tokens or text, if they were asked for."""
        if sampling.return_token_ids or sampling.return_prompt_text:
            shown = (
                self._inputs.processor.tokenizer.unescape(text)
                if sampling.return_prompt_text
                else None
            )
            for index in range(len(prompts) * sampling.n):
                ids = prompts[index // sampling.n].token_ids if sampling.return_token_ids else ()
                self._unread.put_nowait(Piece(index, "", prompt_token_ids=ids, prompt_text=shown))

    async def _receive_outputs(
        self, num_tiles: int, num_choices: int, structured_output: StructuredOutput
    ) -> None:
        # A prompt's progress and cache hits are taken from its first choice, until its first token.
        trace, prefilling = self.trace, set(list(self._unfinished)[::num_choices])
        self._report_progress(0, num_tiles)
        while self._unfinished:
            if self._engine_outputs.qsize() % _OUTPUTS_PER_TURN == _OUTPUTS_PER_TURN - 1:
                await asyncio.sleep(0)  # `get` lets others run only if nothing is waiting
            output = await self._engine_outputs.get()
            if output.error:
                raise output.error
            if output.request_id in prefilling:
                if num_tiles:
                    trace.add("encoder", output.encoder_seconds)
                self._report_progress(output.num_tiles_done, num_tiles)
                if output.tokens:
                    prefilling.remove(output.request_id)
                    trace.cached_tokens += output.num_cached_tokens
                    trace.seconds.setdefault("first_token", trace.elapsed)
            if output.request_id in self._unfinished:
                await self._add_tokens(output, structured_output)

    async def _add_tokens(
        self, output: EngineCoreOutput, structured_output: StructuredOutput
    ) -> None:
        trace = self.trace
        detokenizer = self._unfinished[output.request_id]
        trace.draft_tokens += output.num_draft_tokens
        for number, token in enumerate(output.tokens, 1):
            is_last = number == len(output.tokens)
            trace.completion_tokens += 1
            if not is_last:
                trace.accepted_tokens += 1
            piece = detokenizer.add(token, output.finish_reason if is_last else None)
            if structured_output.unenforced:
                await self._verify(piece, structured_output.unenforced)
            self._deliver(output.request_id, piece)
            if detokenizer.is_reasoning:
                trace.reasoning_tokens += 1
            if piece.finish_reason:  # a stop string may come before the step's last token
                return

    async def _verify(self, piece: Piece, unenforced: Unenforced) -> None:
        """Checks each call, and each answer that is whole, before its end is sent."""
        for call in piece.tool_calls:
            if schema := unenforced.get(call.name):
                await self._structured_outputs.verify(schema, call.arguments)
        self._texts[piece.index].append(piece.text)
        is_whole = piece.finish_reason == "stop" and piece.stop_reason is None
        if is_whole and (schema := unenforced.get(None)):
            await self._structured_outputs.verify(schema, "".join(self._texts.pop(piece.index)))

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
            self._engine.abort(request_id)  # the engine does not see stop strings
            del self._unfinished[request_id]
        if piece != Piece(piece.index, ""):
            self._unread.put_nowait(piece)
