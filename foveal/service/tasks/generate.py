"""The task of every route that answers a prompt."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from foveal.engine.messages import EngineCoreOutput, EngineCoreRequest
from foveal.protocol.chat import Chat
from foveal.protocol.outputs import Piece
from foveal.protocol.prompt import Prompt
from foveal.protocol.sampling import Sampling
from foveal.service.backend import Source
from foveal.service.input_processor import PreparedRequest
from foveal.service.output_processor import OutputProcessor
from foveal.service.structured_output import StructuredOutput
from foveal.service.tasks.task import TaskContext, new_request_id

_OUTPUTS_BETWEEN_YIELDS = 16


@dataclass(frozen=True)
class Generate:
    """Samples `sampling.n` choices for each prompt."""

    sampling: Sampling

    async def run(self, prepared: PreparedRequest, context: TaskContext) -> "Generation":
        """Returns once the engine has the sequences, so that their files and tiles can be freed."""
        model = context.model
        sampling = self.sampling
        source = prepared.source
        structured_output = await model.structured_outputs.build(source, prepared.text, sampling)
        make_request = await self._encode_options(source, structured_output, context)
        prompts = await context.enter_engine([prepared])

        requests = []
        for prompt in prompts:
            for choice in range(sampling.n):
                seed = None if sampling.seed is None else f"{sampling.seed} {choice}"
                requests.append(make_request(new_request_id(), prompt, seed=seed))
        output_processor = OutputProcessor(
            request_ids=[request.id for request in requests],
            sampling=sampling,
            structured_output=structured_output,
            model=model,
            trace=context.trace,
        )
        return Generation(
            context=context,
            outputs=context.submit(requests),
            output_processor=output_processor,
            echoes=self._echo(prompts, prepared.text, context),
            first_choices={request.id for request in requests[:: sampling.n]},
            num_tiles=prompts[0].num_encoder_tiles,
        )

    async def _encode_options(
        self, source: Source, structured_output: StructuredOutput, context: TaskContext
    ) -> Callable[..., EngineCoreRequest]:
        """Returns a maker of the engine's requests, with all that the choices share filled in."""
        model = context.model
        sampling = self.sampling
        encoder = model.inputs.text_encoder
        prediction: tuple[int, ...] = ()
        if sampling.prediction is not None:
            prediction = await encoder.encode_prediction(sampling.prediction, model.max_model_len)
            context.charge_tokens(len(prediction))
            context.trace.has_prediction = True

        stop_token_ids = frozenset(sampling.stop_token_ids)
        if not sampling.ignore_eos:
            stop_token_ids |= model.inputs.processor.eos_token_ids

        max_thinking_tokens = sampling.thinking_token_budget
        if isinstance(source, Chat) and source.reasoning_effort == "none":
            # Not every template can turn thinking off, but any model's can be ended at once.
            max_thinking_tokens = 0

        return partial(
            EngineCoreRequest,
            sampling=replace(sampling, prediction=None, bad_words=()),
            stop_token_ids=stop_token_ids,
            grammar=structured_output.grammar,
            is_grammar_slow=structured_output.is_grammar_slow,
            parent_id=new_request_id(),
            prediction=prediction,
            bad_words=model.defaults.bad_words + await encoder.encode_bad_words(sampling.bad_words),
            thinking_budget=structured_output.thinking_budget(max_thinking_tokens),
        )

    def _echo(self, prompts: list[Prompt], text: str, context: TaskContext) -> list[Piece]:
        """Returns a first piece for each choice with its prompt's tokens or text, if asked for."""
        sampling = self.sampling
        if not (sampling.return_token_ids or sampling.return_prompt_text):
            return []
        prompt_text = None
        if sampling.return_prompt_text:
            prompt_text = context.model.inputs.processor.tokenizer.unescape(text)
        pieces = []
        for index in range(len(prompts) * sampling.n):
            token_ids = prompts[index // sampling.n].token_ids if sampling.return_token_ids else ()
            pieces.append(Piece(index, "", prompt_token_ids=token_ids, prompt_text=prompt_text))
        return pieces


@dataclass(frozen=True)
class Generation:
    """A reply that the engine is working on."""

    context: TaskContext
    outputs: asyncio.Queue[EngineCoreOutput]
    output_processor: OutputProcessor
    echoes: list[Piece]
    # A prompt's progress and cache hits are taken from its first choice, until its first token.
    first_choices: set[int]
    num_tiles: int

    async def stream(self, deliver: Callable[[Piece], None]) -> None:
        """Delivers each piece as it is made, and returns when every choice has ended."""
        for piece in self.echoes:
            deliver(piece)
        if self.num_tiles:
            self.context.on_progress(0, self.num_tiles)
        while self.output_processor.has_unfinished:
            if (self.outputs.qsize() + 1) % _OUTPUTS_BETWEEN_YIELDS == 0:
                await asyncio.sleep(0)  # `get` lets others run only if nothing is waiting
            output = await self.outputs.get()
            if output.error:
                raise output.error
            if output.request_id in self.first_choices:
                self._record_prefill(output)
            await self.output_processor.process(output, deliver)

    def _record_prefill(self, output: EngineCoreOutput) -> None:
        trace = self.context.trace
        if self.num_tiles:
            self.context.on_progress(output.num_tiles_done, self.num_tiles)
        if output.tokens:
            self.first_choices.remove(output.request_id)
            trace.cached_tokens += output.num_cached_tokens
            trace.note_first_token()
