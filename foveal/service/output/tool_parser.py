"""Extracts tool calls from an answer as it arrives.

Anything that is not a valid call stays text.
"""

import json
import re
import uuid
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from foveal.protocol.markers import CALL_END, CALL_START
from foveal.protocol.outputs import FunctionCall
from foveal.service.output.partial_match import split_partial_match

Found = tuple[str, list[FunctionCall]]

_PLAIN_CALL = re.compile(r'\s*{"name": "(?:[^"\\]|\\.)*", "arguments": ({.*})}\s*', re.DOTALL)
_FLUSH = "\0"  # matches no delimiter, so it makes a parser release what it has buffered


class ToolParser(Protocol):
    def feed(self, text: str, is_last: bool) -> Found: ...


class HermesToolParser:
    """Parses `<tool_call>{...}</tool_call>`, which the renderer asks for and a grammar forces."""

    def __init__(self, is_all_or_nothing: bool = False) -> None:
        """With `is_all_or_nothing`, an answer that begins as text is never searched for calls."""
        self._is_undecided, self._is_text = is_all_or_nothing, False
        self._held, self._has_called = "", False

    def feed(self, text: str, is_last: bool) -> Found:
        shown, calls, rest, self._held = "", [], self._held + text, ""
        if self._is_undecided and not CALL_START.startswith(rest):
            self._is_undecided, self._is_text = False, not rest.startswith(CALL_START)
        if self._is_text:
            return rest, []
        while CALL_START in rest:
            before, _, inside = rest.partition(CALL_START)
            if (length := _body_length(inside)) is None:
                break
            body, rest = inside[:length], inside[length + len(CALL_END) :]
            if call := _parse(body):
                calls.append(call)
                self._has_called = True
            shown += before.rstrip() if call else before + CALL_START + body + CALL_END
        plain = rest.partition(CALL_START)[0]
        if is_last:
            return shown + (rest.rstrip() if self._has_called else rest), calls
        # Trailing whitespace is buffered, to be dropped if a call follows it.
        plain = (
            plain if CALL_START in rest else split_partial_match(plain, [CALL_START])[0]
        ).rstrip()
        self._held = rest[len(plain) :]
        return shown + plain, calls


def _body_length(inside: str) -> int | None:
    """Returns the length up to the first closing tag outside a JSON string, if there is one."""
    if CALL_END not in inside:
        return None
    marks = re.finditer(rf'"(?:[^"\\]|\\.)*(?:"|\\?\Z)|{CALL_END}', inside, re.DOTALL)
    return next((mark.start() for mark in marks if mark[0] == CALL_END), None)


def _parse(body: str) -> FunctionCall | None:
    try:
        stated = json.loads(body, parse_constant=int)  # `int` rejects NaN, as JSON does
    except (ValueError, RecursionError):
        return None
    if isinstance(stated, dict) and len(stated) == 2 and (plain := _PLAIN_CALL.fullmatch(body)):
        stated["arguments"] = plain[1]  # as written, so that no number is rounded
    return _call(stated)


def _call(function: Any) -> FunctionCall | None:
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        return None
    arguments = function.get("arguments", function.get("parameters")) or {}
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    return FunctionCall(f"call_{uuid.uuid4().hex[:24]}", function["name"], text)


class ResponseTemplateToolParser:
    """Parses a model's own call format, using transformers' response template for it."""

    def __init__(self, template: Mapping[str, Any], tools: Sequence[Any]) -> None:
        fields = {"tool_calls": template["fields"]["tool_calls"], "content": {"content": "text"}}
        self._template, self._tools = {**template, "fields": fields}, list(tools)
        self._parser, self._held = self._new_parser(), ""

    def feed(self, text: str, is_last: bool) -> Found:
        shown, calls = "", list[FunctionCall]()
        # Characters are fed one at a time, to know exactly which text each event consumed.
        for character in text + _FLUSH * is_last:
            self._held += character
            try:
                events = self._parser.feed(character)
            except (ValueError, TypeError, LookupError, RecursionError):
                shown, self._held, self._parser = shown + self._held, "", self._new_parser()
                continue
            for event in events:
                if (event["type"], event["field"]) == ("region_chunk", "content"):
                    shown += event["text"]
                    self._held = self._held[len(event["text"]) :]
                elif (event["type"], event["field"]) == ("region_close", "tool_calls"):
                    made = _calls_in(event["value"])
                    # A closing pattern is recognised one character late.
                    is_late = "close_pattern" in self._template["fields"]["tool_calls"]
                    used = len(self._held) - is_late
                    shown += "" if made else self._held[:used]
                    calls, self._held = calls + made, self._held[used:]
        return (shown + self._held).removesuffix(_FLUSH) if is_last else shown, calls

    def _new_parser(self) -> Any:
        from transformers.utils.chat_parsing import ResponseParser

        return ResponseParser(self._template, prefix="", tools=self._tools)


def _calls_in(value: Any) -> list[FunctionCall]:
    items = value if isinstance(value, list) else [value]
    calls = (_call(item.get("function", item)) for item in items if isinstance(item, dict))
    return [call for call in calls if call]
