"""Turns the engine's tokens into the pieces of one reply."""

from collections import defaultdict
from collections.abc import Callable, Sequence

from foveal.engine.messages import EngineCoreOutput
from foveal.protocol.outputs import Piece
from foveal.protocol.sampling import Sampling
from foveal.service.output.detokenizer import IncrementalDetokenizer
from foveal.service.served_model import ServedModel
from foveal.service.structured_output import StructuredOutput
from foveal.service.trace import Trace


class OutputProcessor:
    """Detokenises and parses each choice, checks it against its schema, and counts its tokens."""

    def __init__(
        self,
        request_ids: Sequence[int],
        sampling: Sampling,
        structured_output: StructuredOutput,
        model: ServedModel,
        trace: Trace,
    ) -> None:
        """`request_ids` are the engine's, in the order of the choices."""
        self._model = model
        self._trace = trace
        self._unenforced = structured_output.unenforced
        self._texts: dict[int, list[str]] = defaultdict(list)  # of choices that will be validated
        self._unfinished: dict[int, IncrementalDetokenizer] = {}
        tokenizer = model.inputs.processor.tokenizer
        for index, request_id in enumerate(request_ids):
            parsers = structured_output.new_parsers()
            detokenizer = IncrementalDetokenizer(index, tokenizer, sampling, parsers)
            self._unfinished[request_id] = detokenizer

    @property
    def has_unfinished(self) -> bool:
        return bool(self._unfinished)

    async def process(self, output: EngineCoreOutput, deliver: Callable[[Piece], None]) -> None:
        """Delivers the pieces of one step's tokens. Those after a choice's end are dropped."""
        detokenizer = self._unfinished.get(output.request_id)
        if not detokenizer:
            return
        trace = self._trace
        source = output.draft_source
        if source:
            trace.drafted[source] += output.num_draft_tokens
        for number, token in enumerate(output.tokens, 1):
            is_last = number == len(output.tokens)
            trace.completion_tokens += 1
            if source and not is_last:
                trace.accepted[source] += 1
            piece = detokenizer.add(token, output.finish_reason if is_last else None)
            if self._unenforced:
                await self._validate(piece)
            if piece != Piece(piece.index, ""):
                deliver(piece)
            if detokenizer.is_reasoning:
                trace.reasoning_tokens += 1
            if piece.finish_reason:  # a stop string may come before the step's last token
                trace.finish_reasons.append(piece.finish_reason)
                self._model.engine.abort(output.request_id)  # the engine does not see stop strings
                del self._unfinished[output.request_id]
                return

    async def _validate(self, piece: Piece) -> None:
        """Checks each call, and each answer that is whole, before its end is sent."""
        validate = self._model.structured_outputs.validate
        for call in piece.tool_calls:
            schema = self._unenforced.get(call.name)
            if schema:
                await validate(schema, call.arguments)
        self._texts[piece.index].append(piece.text)
        schema = self._unenforced.get(None)
        is_whole = piece.finish_reason == "stop" and piece.stop_reason is None
        if schema and is_whole:
            await validate(schema, "".join(self._texts.pop(piece.index)))
