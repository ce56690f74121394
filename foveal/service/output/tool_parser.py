"""Extracts tool calls from an answer as it arrives.

Anything that is not a valid call stays text.
"""

import json
import re
import uuid
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Protocol

from foveal.protocol.markers import HERMES, CallFormat
from foveal.protocol.outputs import FunctionCall
from foveal.protocol.tools import SHORT_CALL_ID, Function, short_call_id
from foveal.service.output.partial_match import TagFinder
from foveal.service.output.tool_arguments import cast_arguments, read_gemma_arguments

Found = tuple[str, list[FunctionCall]]

_PLAIN_CALL = re.compile(r'\s*{"name": "(?:[^"\\]|\\.)*", "arguments": ({.*})}\s*', re.DOTALL)
_DECODER = json.JSONDecoder(parse_constant=int)  # `int` rejects NaN, as JSON does
_FLUSH = "\0"  # matches no delimiter, so it makes a parser release what it has buffered
_SHORT_RUN = 64  # of whitespace characters


class ToolParser(Protocol):
    def feed(self, text: str, is_last: bool) -> Found: ...


class HermesToolParser:
    """Parses `<tool_call>{...}</tool_call>`, which the renderer asks for and a grammar forces."""

    def __init__(self) -> None:
        self._start = TagFinder(HERMES.start)
        self._body: _CallBody | None = None  # of the call that is open
        self._has_called = False

    def feed(self, text: str, is_last: bool) -> Found:
        shown = ""
        calls: list[FunctionCall] = []
        rest: str | None = text
        while rest is not None:
            if self._body is None:
                before, rest = self._start.feed(rest)
                shown += before
                if rest is not None:
                    self._body = _CallBody()
                continue
            rest = self._body.feed(rest)
            if rest is not None:
                call = _parse(self._body.text.removesuffix(HERMES.end))
                written = self._release()
                if call:
                    calls.append(call)
                    self._has_called = True
                else:
                    shown += written
        if is_last:
            held = self._release()
            shown += held.rstrip() if self._has_called else held
        return shown, calls

    def _release(self) -> str:
        """Returns the held text as the model wrote it, and leaves any open call."""
        held = self._start.release()
        if self._body:
            held += HERMES.start + self._body.text
        self._body = None
        return held


class _CallBody:
    """Collects a call's text up to the first closing tag outside a JSON string."""

    def __init__(self) -> None:
        self._pieces: list[str] = []
        self._is_in_string = False
        self._is_escaped = False
        self._unquoted = ""  # the last few characters since a string

    @property
    def text(self) -> str:
        return "".join(self._pieces)

    def feed(self, text: str) -> str | None:
        """Returns what follows the closing tag, or None before that tag."""
        for length, character in enumerate(text, 1):
            if self._is_escaped:
                self._is_escaped = False
            elif character == '"':
                self._is_in_string = not self._is_in_string
                self._unquoted = ""
            elif self._is_in_string:
                self._is_escaped = character == "\\"
            else:
                self._unquoted = (self._unquoted + character)[-len(HERMES.end) :]
                if self._unquoted == HERMES.end:
                    self._pieces.append(text[:length])
                    return text[length:]
        self._pieces.append(text)
        return None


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
        self._format = call_format
        self._names = names
        self._bare_starts = tuple(call_format.bare_starts(list(names)))
        self._beginning = ""  # of the answer, while it may become one of those
        self._start = TagFinder(call_format.start)
        self._calls_text: list[str] = []  # all that has come since the calls began

    def feed(self, text: str, is_last: bool) -> Found:
        shown = ""
        if self._calls_text:
            self._calls_text.append(text)
        else:
            shown = self._take_text(text, is_last)
        if not is_last:
            return shown, []
        rest = self._start.release() + "".join(self._calls_text)
        calls: list[FunctionCall] = []
        while self._calls_text and (found := self._read(rest)):
            more_calls, rest = found
            calls += more_calls
        return shown + (rest.rstrip() if calls else rest), calls

    def _take_text(self, text: str, is_last: bool) -> str:
        """Returns the text that cannot belong to a call, and notes where the calls begin."""
        if self._bare_starts:
            text = self._beginning = self._beginning + text
            if text.startswith(self._bare_starts):
                self._calls_text.append(text)
                return ""
            if not is_last and any(start.startswith(text) for start in self._bare_starts):
                return ""
            self._bare_starts = ()
        shown, after = self._start.feed(text)
        if after is not None:
            self._calls_text.append(self._format.start + after)
        return shown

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
        self._parser = self._new_parser()
        self._held = ""
        self._blanks: list[str] = []  # the run of whitespace that the text ends with

    def feed(self, text: str, is_last: bool) -> Found:
        shown = ""
        calls: list[FunctionCall] = []
        for piece in self._pieces(text + _FLUSH if is_last else text):
            self._held += piece
            try:
                events = self._parser.feed(piece)
            except (ValueError, TypeError, LookupError, RecursionError):
                shown += self._take(len(self._held))
                self._parser = self._new_parser()
                continue
            for event in events:
                if (event["type"], event["field"]) == ("region_chunk", "content"):
                    shown += event["text"]
                    self._take(len(event["text"]))
                elif (event["type"], event["field"]) == ("region_close", "tool_calls"):
                    # A closing pattern is recognised one piece late.
                    is_late = "close_pattern" in self._template["fields"]["tool_calls"]
                    written = self._take(-len(piece) if is_late else len(self._held))
                    new_calls = self._calls_in(event["value"])
                    calls += new_calls
                    if not new_calls:
                        shown += written
        if is_last:
            shown = (shown + self._held).removesuffix(_FLUSH)
        return shown, calls

    def _pieces(self, text: str) -> Iterator[str]:
        """Yields single characters, to know exactly which text each event consumed.

        The rest of a long run of whitespace comes in one piece, once it has ended. transformers
        searches the whole run again for each piece.
        """
        for character in text:
            if character.isspace():
                self._blanks.append(character)
                if len(self._blanks) <= _SHORT_RUN:
                    yield character
                continue
            if len(self._blanks) > _SHORT_RUN:
                yield "".join(self._blanks[_SHORT_RUN:])
            self._blanks.clear()
            yield character

    def _take(self, stop: int) -> str:
        """Removes the held text before index `stop`, and returns it."""
        taken = self._held[:stop]
        self._held = self._held[stop:]
        return taken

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
