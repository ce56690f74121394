"""Extracts tool calls from an answer as it arrives.

Anything that is not a valid call stays text.
"""

import json
import re
import uuid
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, Protocol

from foveal.protocol.markers import HERMES, CallFormat
from foveal.protocol.outputs import FunctionCall
from foveal.protocol.tools import SHORT_CALL_ID, Function, short_call_id
from foveal.service.output.partial_match import split_partial_match
from foveal.service.output.tool_arguments import cast_arguments, read_gemma_arguments

Found = tuple[str, list[FunctionCall]]

_CALL_START, _CALL_END = HERMES.start, HERMES.end
_PLAIN_CALL = re.compile(r'\s*{"name": "(?:[^"\\]|\\.)*", "arguments": ({.*})}\s*', re.DOTALL)
_DECODER = json.JSONDecoder(parse_constant=int)  # `int` rejects NaN, as JSON does
_FLUSH = "\0"  # matches no delimiter, so it makes a parser release what it has buffered


class ToolParser(Protocol):
    def feed(self, text: str, is_last: bool) -> Found: ...


class HermesToolParser:
    """Parses `<tool_call>{...}</tool_call>`, which the renderer asks for and a grammar forces."""

    def __init__(self) -> None:
        self._held, self._has_called = "", False

    def feed(self, text: str, is_last: bool) -> Found:
        shown, calls, rest, self._held = "", [], self._held + text, ""
        while _CALL_START in rest:
            before, _, inside = rest.partition(_CALL_START)
            if (length := _body_length(inside)) is None:
                break
            body, rest = inside[:length], inside[length + len(_CALL_END) :]
            if call := _parse(body):
                calls.append(call)
                self._has_called = True
            shown += before.rstrip() if call else before + _CALL_START + body + _CALL_END
        plain = rest.partition(_CALL_START)[0]
        if is_last:
            return shown + (rest.rstrip() if self._has_called else rest), calls
        # Trailing whitespace is buffered, to be dropped if a call follows it.
        plain = (
            plain if _CALL_START in rest else split_partial_match(plain, [_CALL_START])[0]
        ).rstrip()
        self._held = rest[len(plain) :]
        return shown + plain, calls


def _body_length(inside: str) -> int | None:
    """Returns the length up to the first closing tag outside a JSON string, if there is one."""
    if _CALL_END not in inside:
        return None
    marks = re.finditer(rf'"(?:[^"\\]|\\.)*(?:"|\\?\Z)|{_CALL_END}', inside, re.DOTALL)
    return next((mark.start() for mark in marks if mark[0] == _CALL_END), None)


def _parse(body: str) -> FunctionCall | None:
    try:
        stated = _DECODER.decode(body)
    except (ValueError, RecursionError):
        return None
    if isinstance(stated, dict) and len(stated) == 2 and (plain := _PLAIN_CALL.fullmatch(body)):
        stated["arguments"] = plain[1]  # as written, so that no number is rounded
    return _call(stated)


def _call(function: Any) -> FunctionCall | None:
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


class TrailingToolParser:
    """Parses calls that have no closing marker and end the answer: Mistral's, Llama's and GLM's.

    transformers has no response template for these.
    """

    def __init__(self, call_format: CallFormat, names: Sequence[str]) -> None:
        self._format, self._names = call_format, names
        self._bare_starts = call_format.bare_starts(list(names))
        self._held, self._is_in_calls = "", False

    def feed(self, text: str, is_last: bool) -> Found:
        shown, self._held = "", self._held + text
        if not self._is_in_calls:
            shown = self._take_text()
        if not is_last:
            return shown, []
        calls, rest = list[FunctionCall](), self._held
        while self._is_in_calls and (found := self._read(rest)):
            calls, rest = calls + found[0], found[1]
        return shown + (rest.rstrip() if calls else rest), calls

    def _take_text(self) -> str:
        """Returns the buffered text that cannot belong to a call, and notes whether calls began."""
        held, start = self._held, self._format.start
        if held.startswith(tuple(self._bare_starts)):
            self._is_in_calls = True
        if self._is_in_calls or any(bare.startswith(held) for bare in self._bare_starts):
            return ""
        self._bare_starts, self._is_in_calls = [], start in held
        text = held.partition(start)[0] if start in held else split_partial_match(held, [start])[0]
        self._held = held[len(text := text.rstrip()) :]
        return text

    def _read(self, text: str) -> tuple[list[FunctionCall], str] | None:
        """Returns the call or list of calls that `text` begins with, and the text after it."""
        text = text.lstrip().removeprefix(self._format.start).removeprefix(";").lstrip()
        name = None
        if not self._format.quotes_name:
            name, _, text = (part.lstrip() for part in text.partition("\n"))
        try:
            value, length = _DECODER.raw_decode(text)
        except (ValueError, RecursionError):
            return None
        if name is not None:
            is_object = isinstance(value, dict)
            value = {"name": name.strip(), "arguments": text[:length]} if is_object else None
        stated = value if isinstance(value, list) else [value]
        calls = list(filter(None, map(self._checked_call, stated)))
        return (calls, text[length:]) if calls and len(calls) == len(stated) else None

    def _checked_call(self, stated: Any) -> FunctionCall | None:
        if not (call := _call(stated)):
            return None
        if self._format.is_start_implied:  # then only the name tells a call from an answer
            return call if call.name in self._names else None
        own = stated.get("id")
        is_usable = isinstance(own, str) and re.fullmatch(SHORT_CALL_ID, own)
        return replace(call, id=own) if is_usable else call


class ShortIds:
    """Gives another parser's calls the short ids that the template demands, all different."""

    def __init__(self, parser: ToolParser, taken: Collection[str]) -> None:
        self._parser, self._taken = parser, set(taken)

    def feed(self, text: str, is_last: bool) -> Found:
        shown, calls = self._parser.feed(text, is_last)
        for i, call in enumerate(calls):
            call_id = short_call_id(uuid.uuid4().hex if call.id in self._taken else call.id)
            calls[i] = replace(call, id=call_id)
            self._taken.add(call_id)
        return shown, calls


class AllOrNothing:
    """Gives an answer to another parser only if it begins with one of `starts`."""

    def __init__(self, parser: ToolParser, starts: Sequence[str]) -> None:
        self._parser, self._starts = parser, tuple(starts)
        self._held = ""
        self._is_call: bool | None = None

    def feed(self, text: str, is_last: bool) -> Found:
        if self._is_call is None:
            text = self._held = self._held + text
            is_call = text.startswith(self._starts)
            if not (is_call or is_last) and any(s.startswith(text) for s in self._starts):
                return "", []
            self._is_call = is_call
        return self._parser.feed(text, is_last) if self._is_call else (text, [])


class ResponseTemplateToolParser:
    """Parses a model's own call format, using transformers' response template for it."""

    def __init__(
        self, template: Mapping[str, Any], functions: Sequence[Function], is_gemma: bool = False
    ) -> None:
        """`template` describes only the calls. With `is_gemma`, their arguments come as text."""
        self._template, self._is_gemma = template, is_gemma
        self._schemas = {function.name: function.parameters for function in functions}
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
                    made = self._calls_in(event["value"])
                    # A closing pattern is recognised one character late.
                    is_late = "close_pattern" in self._template["fields"]["tool_calls"]
                    used = len(self._held) - is_late
                    shown += "" if made else self._held[:used]
                    calls, self._held = calls + made, self._held[used:]
        return (shown + self._held).removesuffix(_FLUSH) if is_last else shown, calls

    def _new_parser(self) -> Any:
        from transformers.utils.chat_parsing import ResponseParser

        return ResponseParser(self._template, prefix="")

    def _calls_in(self, value: Any) -> list[FunctionCall]:
        items = value if isinstance(value, list) else [value]
        calls = (
            self._typed(item.get("function", item)) for item in items if isinstance(item, dict)
        )
        return [call for call in calls if call]

    def _typed(self, function: Any) -> FunctionCall | None:
        """Casts the arguments here, since transformers follows neither `$ref` nor `enum`."""
        if not isinstance(function, dict):
            return None
        arguments = function.get("arguments")
        if self._is_gemma:
            try:
                arguments = read_gemma_arguments(str(arguments))
            except (ValueError, RecursionError):
                return None
        if isinstance(arguments, dict):
            content = self._template["fields"]["tool_calls"].get("content")
            schema = self._schemas.get(str(function.get("name")), {})
            are_quoted = content not in ("xml-inline", "kv-lines")
            function = function | {"arguments": cast_arguments(arguments, schema, are_quoted)}
        return _call(function)
