"""The interface of a tool parser, and the parsers that wrap any other."""

import json
import uuid
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Protocol

from foveal.protocol.outputs import FunctionCall
from foveal.protocol.tools import short_call_id

TextAndCalls = tuple[str, list[FunctionCall]]

JSON_DECODER = json.JSONDecoder(parse_constant=int)  # `int` rejects NaN, as JSON does


class ToolParser(Protocol):
    """Extracts tool calls from one answer as it arrives."""

    def feed(self, text: str, is_last: bool) -> TextAndCalls:
        """Takes the answer's next piece, and returns the text and calls that can now be sent."""


def make_call(function: object) -> FunctionCall | None:
    """Returns the call that an object with a name and arguments states, with a new id."""
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        return None
    arguments = function.get("arguments", function.get("parameters")) or {}
    if not isinstance(arguments, str):
        try:
            arguments = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
            arguments.encode()  # it raises on half a character
        except ValueError:
            return None
    return FunctionCall(f"call_{uuid.uuid4().hex[:24]}", function["name"], arguments)


class ShortIds:
    """Gives another parser's calls the short ids that the template demands, all different."""

    def __init__(self, parser: ToolParser, taken: Collection[str]) -> None:
        self._parser = parser
        self._taken = set(taken)

    def feed(self, text: str, is_last: bool) -> TextAndCalls:
        shown, calls = self._parser.feed(text, is_last)
        for i, call in enumerate(calls):
            call_id = short_call_id(uuid.uuid4().hex if call.id in self._taken else call.id)
            calls[i] = replace(call, id=call_id)
            self._taken.add(call_id)
        return shown, calls


class AllOrNothing:
    """Gives an answer to another parser only if it begins with one of `starts`."""

    def __init__(self, parser: ToolParser, starts: Sequence[str]) -> None:
        self._parser = parser
        self._starts = tuple(starts)
        self._held = ""
        self._is_call: bool | None = None

    def feed(self, text: str, is_last: bool) -> TextAndCalls:
        if self._is_call is None:
            self._held += text
            text = self._held
            is_call = text.startswith(self._starts)
            may_become_call = any(start.startswith(text) for start in self._starts)
            if may_become_call and not (is_call or is_last):
                return "", []
            self._is_call = is_call
        return self._parser.feed(text, is_last) if self._is_call else (text, [])
