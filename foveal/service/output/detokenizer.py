"""Detokenises one choice incrementally.

It buffers incomplete characters, and text that may begin a stop string, a reasoning tag or a tool
call.
"""

import codecs
from collections.abc import Set
from dataclasses import dataclass
from typing import TYPE_CHECKING

from foveal.engine.messages import Token
from foveal.protocol.outputs import FinishReason, Logprob, PackedLogprobs, Piece
from foveal.protocol.sampling import Sampling
from foveal.service.output.reasoning_parser import ReasoningParser
from foveal.service.output.repetition import RepetitionDetector
from foveal.tool_formats.parser import ToolParser
from foveal.tool_formats.parsing.answer import Parsed
from foveal.utils.partial_match import split_partial_match

if TYPE_CHECKING:
    from foveal.processors.tokenizer import Tokenizer


@dataclass(frozen=True)
class OutputParsers:
    """The parsers of one choice's text."""

    reasoning_parser: ReasoningParser | None = None
    tool_parser: ToolParser | None = None
    is_parallel: bool = True  # or else the answer ends with its first call
    answer_prefix: str = ""  # text that a grammar forces first, and that is removed
    marker_ids: frozenset[int] = frozenset()  # the special tokens that the parsers need to see


class IncrementalDetokenizer:
    """Turns one choice's tokens into pieces, one token at a time."""

    def __init__(
        self,
        index: int,
        tokenizer: "Tokenizer",
        sampling: Sampling,
        parsers: OutputParsers,
    ) -> None:
        self._index = index
        self._tokenizer = tokenizer
        self._sampling = sampling
        self._parsers = parsers
        self._hidden_ids = _find_hidden_ids(tokenizer, sampling) - parsers.marker_ids
        self._min_tokens = sampling.min_tokens or 0
        self._repetition: RepetitionDetector | None = None
        if sampling.repetition_detection:
            self._repetition = RepetitionDetector(**sampling.repetition_detection)
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._answer_prefix = parsers.answer_prefix  # until it has been removed
        self._pending = ""  # that may begin a stop string
        self._num_tokens = 0
        self._has_called = False

    @property
    def is_reasoning(self) -> bool:
        parser = self._parsers.reasoning_parser
        return parser is not None and parser.stage == "reasoning"

    def add(self, token: Token, reason: FinishReason | None) -> Piece:
        """Returns the piece for a token.

        It has a finish reason if one is given or the text ends it.
        """
        self._num_tokens += 1
        is_looping = self._repetition and self._repetition.add(token.id)
        if is_looping and self._num_tokens >= self._min_tokens:
            reason = reason or "repetition"
        text = self._decode(token.id, reason)

        # Stop strings and tool calls are looked for in the answer alone.
        reasoning = ""
        if self._parsers.reasoning_parser:
            reasoning, text = self._parsers.reasoning_parser.feed(text, is_last=reason is not None)
        text, stop = self._cut_at_stop(text, is_last=reason is not None)
        if stop is not None:
            reason = "stop"

        parsed = self._parse_calls(text, reason)
        self._has_called = self._has_called or bool(parsed.calls)
        if self._has_called and (reason == "stop" or not self._parsers.is_parallel):
            reason = "tool_calls"

        return Piece(
            index=self._index,
            text=parsed.text,
            finish_reason=reason,
            logprobs=self._logprobs(token),
            tool_calls=parsed.calls,
            call_deltas=parsed.call_deltas,
            reasoning=reasoning if self._sampling.include_reasoning else "",
            stop_reason=stop,
            token_ids=(token.id,) if self._sampling.return_token_ids else (),
        )

    def _parse_calls(self, text: str, reason: FinishReason | None) -> Parsed:
        parser = self._parsers.tool_parser
        if not parser:
            return Parsed(text)
        if reason is None:
            parsed = parser.feed(text)
        else:
            parsed = parser.feed(text, "whole" if reason == "stop" else "cut")
        if self._parsers.is_parallel:
            return parsed
        return Parsed(parsed.text, parsed.call_deltas[:1], parsed.calls[:1])

    def _decode(self, token_id: int, reason: FinishReason | None) -> str:
        """Returns the characters that a token completes."""
        is_hidden = reason == "stop" or token_id in self._hidden_ids
        data = b"" if is_hidden else self._tokenizer.token_bytes(token_id)
        text = self._utf8.decode(data, final=reason is not None)
        if text and self._answer_prefix:
            text = text.removeprefix(self._answer_prefix)
            self._answer_prefix = ""
        return text

    def _cut_at_stop(self, text: str, is_last: bool) -> tuple[str, str | None]:
        """Returns the text that can be sent, and the stop string that ends it, if any."""
        text = self._pending + text
        stops = self._sampling.stop
        matches = [(text.index(stop), stop) for stop in stops if stop in text]
        if matches and self._num_tokens > self._min_tokens:
            end, stop = min(matches)
            if self._sampling.include_stop_str_in_output:
                end += len(stop)
            return text[:end], stop
        if not is_last:
            text, self._pending = split_partial_match(text, stops)
        return text, None

    def _logprobs(self, token: Token) -> tuple[Logprob, ...]:
        if token.logprob is None:
            return ()
        top = PackedLogprobs((*self._spell(i), value) for i, value in token.top_logprobs)
        text, data = self._spell(token.id)
        return (Logprob(text, data, token.logprob, top or ()),)

    def _spell(self, token_id: int) -> tuple[str, bytes]:
        data = self._tokenizer.token_bytes(token_id)
        try:
            return data.decode(), data
        except UnicodeDecodeError:  # part of a character, spelled as OpenAI does
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data), data


def _find_hidden_ids(tokenizer: "Tokenizer", sampling: Sampling) -> Set[int]:
    """Returns the tokens that an answer does not show. By default, the structural ones."""
    hidden_ids: Set[int] = frozenset()
    if sampling.skip_special_tokens is None:
        hidden_ids = tokenizer.structural_ids
    elif sampling.skip_special_tokens:
        hidden_ids = tokenizer.special_ids
    return hidden_ids
