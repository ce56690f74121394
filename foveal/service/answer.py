"""Turns one choice's tokens into text, holding back only what may yet turn out not to be text."""

import codecs
import json
import uuid
from typing import TYPE_CHECKING

from foveal.engine.messages import Token
from foveal.replies import FinishReason, FunctionCall, Logprob, Piece
from foveal.sampling import Sampling
from foveal.service import thinking
from foveal.service.holding import hold_back

if TYPE_CHECKING:
    from foveal.processors.tokenizer import Tokenizer

_CALL_START, _CALL_END = "<tool_call>", "</tool_call>"


class _CallReader:
    """Takes `<tool_call>{...}</tool_call>` out of the text. What does not parse stays text."""

    def __init__(self) -> None:
        self._held = ""

    def feed(self, text: str, is_last: bool) -> tuple[str, list[FunctionCall]]:
        shown, calls, rest = "", [], self._held + text
        while _CALL_END in rest.partition(_CALL_START)[2]:
            before, _, inside = rest.partition(_CALL_START)
            body, _, rest = inside.partition(_CALL_END)
            if call := _parse_call(body):
                calls.append(call)
            shown += before if call else before + _CALL_START + body + _CALL_END
        before, start, inside = rest.partition(_CALL_START)
        plain, self._held = (before, start + inside) if start else hold_back(rest, [_CALL_START])
        return shown + (rest if is_last else plain), calls


def _parse_call(body: str) -> FunctionCall | None:
    try:
        call = json.loads(body)
    except (ValueError, RecursionError):
        return None
    if not isinstance(call, dict) or not isinstance(call.get("name"), str):
        return None
    arguments = call.get("arguments", {})
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    return FunctionCall(f"call_{uuid.uuid4().hex[:24]}", call["name"], text)


class Answer:
    def __init__(
        self,
        index: int,
        tokenizer: "Tokenizer",
        sampling: Sampling,
        max_calls: float = 0,
        thoughts: thinking.ThoughtReader | None = None,
    ) -> None:
        self._index, self._tokenizer, self._stops = index, tokenizer, sampling.stop
        hidden = {None: tokenizer.structural_ids, True: tokenizer.special_ids, False: frozenset()}
        self._hidden = hidden[sampling.skip_special_tokens]
        self._thoughts = thoughts
        self._characters = codecs.getincrementaldecoder("utf-8")("replace")
        self._held = ""
        self._calls = _CallReader() if max_calls else None
        self._max_calls, self._num_calls = max_calls, 0

    def add(self, token: Token, reason: FinishReason | None) -> Piece:
        """The next piece. It has a finish reason if `reason` is given or the text calls for one."""
        data = self._tokenizer.token_bytes(token.id)
        is_tag = self._thoughts and data in (thinking.START.encode(), thinking.END.encode())
        if reason == "stop" or (token.id in self._hidden and not is_tag):
            data = b""
        thought, text = "", self._characters.decode(data, final=reason is not None)
        if self._thoughts:  # stop strings and tool calls are looked for in the answer alone
            thought, text = self._thoughts.feed(text, is_last=reason is not None)
        text = self._held + text
        if found := [text.index(stop) for stop in self._stops if stop in text]:
            text, reason = text[: min(found)], "stop"
        elif reason is None:
            text, self._held = hold_back(text, self._stops)

        calls: list[FunctionCall] = []
        if self._calls:
            text, calls = self._calls.feed(text, is_last=reason is not None)
            self._num_calls += len(calls)
            if self._num_calls >= self._max_calls or (self._num_calls and reason == "stop"):
                reason = "tool_calls"

        logprobs: tuple[Logprob, ...] = ()
        if token.logprob is not None:
            top = tuple(self._logprob(*pair) for pair in token.top_logprobs)
            logprobs = (self._logprob(token.id, token.logprob, top),)
        return Piece(self._index, text, reason, logprobs, tuple(calls), thought)

    def _logprob(self, token_id: int, value: float, top: tuple[Logprob, ...] = ()) -> Logprob:
        data = self._tokenizer.token_bytes(token_id)
        try:
            spelling = data.decode()
        except UnicodeDecodeError:  # part of a character, spelled as OpenAI does
            spelling = "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
        return Logprob(spelling, data, value, top)
