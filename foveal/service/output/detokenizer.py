"""Detokenises one choice incrementally.

It buffers incomplete characters, and text that may begin a stop string, a reasoning tag or a tool
call.
"""

import codecs
import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

from foveal.engine.messages import Token
from foveal.protocol.outputs import FinishReason, FunctionCall, Logprob, PackedLogprobs, Piece
from foveal.protocol.sampling import Sampling
from foveal.service.output.partial_match import split_partial_match
from foveal.service.output.reasoning_parser import ReasoningParser
from foveal.service.output.repetition import RepetitionDetector
from foveal.service.output.tool_parser import ToolParser

if TYPE_CHECKING:
    from foveal.processors.tokenizer import Tokenizer


@dataclass(frozen=True)
class OutputParsers:
    """The parsers of one choice's text."""

    reasoning_parser: ReasoningParser | None = None
    tool_parser: ToolParser | None = None
    max_calls: float = math.inf
    answer_prefix: str = ""  # text that a grammar forces first, and that is removed
    marker_ids: frozenset[int] = frozenset()  # the special tokens that the parsers need to see


class IncrementalDetokenizer:
    def __init__(
        self,
        index: int,
        tokenizer: "Tokenizer",
        sampling: Sampling,
        parsers: OutputParsers,
    ) -> None:
        self._index, self._tokenizer, self._stops = index, tokenizer, sampling.stop
        hidden = {None: tokenizer.structural_ids, True: tokenizer.special_ids, False: frozenset()}
        self._hidden = hidden[sampling.skip_special_tokens] - parsers.marker_ids
        self._reasoning_parser, self._tool_parser = parsers.reasoning_parser, parsers.tool_parser
        self._answer_prefix = parsers.answer_prefix
        self._characters = codecs.getincrementaldecoder("utf-8")("replace")
        self._pending = ""
        self._min_tokens = sampling.min_tokens or 0
        self._max_calls, self._num_calls = parsers.max_calls, 0
        self._sampling, self._num_tokens, loops = sampling, 0, sampling.repetition_detection
        self._repetition = RepetitionDetector(**loops) if loops else None

    @property
    def is_reasoning(self) -> bool:
        return self._reasoning_parser is not None and self._reasoning_parser.stage == "reasoning"

    def add(self, token: Token, reason: FinishReason | None) -> Piece:
        """Returns the piece for a token.

        It has a finish reason if one is given or the text ends it.
        """
        sampling, self._num_tokens = self._sampling, self._num_tokens + 1
        is_looping = self._repetition and self._repetition.add(token.id)
        if is_looping and self._num_tokens >= self._min_tokens:
            reason = reason or "repetition"
        data = self._tokenizer.token_bytes(token.id)
        if reason == "stop" or token.id in self._hidden:
            data = b""
        reasoning, text = "", self._characters.decode(data, final=reason is not None)
        if text and self._answer_prefix:
            text, self._answer_prefix = text.removeprefix(self._answer_prefix), ""
        if self._reasoning_parser:  # stop strings and tool calls are looked for in the answer alone
            reasoning, text = self._reasoning_parser.feed(text, is_last=reason is not None)
        text, stop = self._pending + text, None
        stops = self._stops if self._num_tokens > self._min_tokens else ()
        if found := [(text.index(stop), stop) for stop in stops if stop in text]:
            at, stop = min(found)
            text, reason = text[: at + len(stop) * sampling.include_stop_str_in_output], "stop"
        elif reason is None:
            text, self._pending = split_partial_match(text, self._stops)

        calls: list[FunctionCall] = []
        if self._tool_parser:
            text, calls = self._tool_parser.feed(text, is_last=reason is not None)
            calls = [call for i, call in enumerate(calls, self._num_calls) if i < self._max_calls]
            self._num_calls += len(calls)
            if self._num_calls >= self._max_calls or (self._num_calls and reason == "stop"):
                reason = "tool_calls"

        logprobs: tuple[Logprob, ...] = ()
        if token.logprob is not None:
            top = PackedLogprobs((*self._spell(i), value) for i, value in token.top_logprobs)
            logprobs = (Logprob(*self._spell(token.id), token.logprob, top or ()),)
        reasoning = reasoning if sampling.include_reasoning else ""
        token_ids = (token.id,) if sampling.return_token_ids else ()
        return Piece(self._index, text, reason, logprobs, tuple(calls), reasoning, stop, token_ids)

    def _spell(self, token_id: int) -> tuple[str, bytes]:
        data = self._tokenizer.token_bytes(token_id)
        try:
            return data.decode(), data
        except UnicodeDecodeError:  # part of a character, spelled as OpenAI does
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data), data
