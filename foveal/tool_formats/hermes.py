"""Hermes's calls: `<tool_call>{"name": "go", "arguments": {"x": 1}}</tool_call>`.

Qwen's models write these. foveal also asks for them where a template has no format of its own.
"""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from foveal.protocol.chat import Message
from foveal.protocol.outputs import FunctionCall
from foveal.protocol.tools import Function
from foveal.tool_formats.delimited import DelimitedFormat
from foveal.tool_formats.parsing.calls import JSON_DECODER, TextAndCalls, ToolParser, make_call
from foveal.utils.partial_match import TagFinder

_START = "<tool_call>"
_END = "</tool_call>"
_PLAIN_CALL = re.compile(r'\s*{"name": "(?:[^"\\]|\\.)*", "arguments": ({.*})}\s*', re.DOTALL)
_TOOLS_NOTE = """You can call these functions:
{tools}

To call one, answer with:
<tool_call>
{{"name": "its name", "arguments": {{...}}}}
</tool_call>"""


class HermesFormat(DelimitedFormat):
    parser_name = "hermes"
    start = _START
    opening = "\n"
    before_name = '{"name": '
    after_name = ', "arguments": '
    tail = "}\n</tool_call>"
    separator = "\n<tool_call>\n"
    end = _END
    quotes_name = True

    def parser(self, functions: Sequence[Function]) -> ToolParser:
        return HermesToolParser()

    def describe_tools(self, tools: Sequence[Mapping[str, object]]) -> Message:
        """Returns a system message that lists the tools, for a template that does not."""
        listed = "\n".join(_json(tool["function"]) for tool in tools)
        return Message("system", (_TOOLS_NOTE.format(tools=listed),), "tools")

    def spell_out_calls(self, message: Message) -> Message:
        """Returns the message with its calls as text, for a template that does not write them."""
        if not message.tool_calls:
            return message
        text = "\n".join(
            self.start + self.opening + self.head(call.name) + _json(call.arguments) + self.tail
            for call in message.tool_calls
        )
        return replace(message, parts=(*message.parts, text), tool_calls=())


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


class HermesToolParser:
    """Sends each call as soon as its closing tag has come."""

    def __init__(self) -> None:
        self._start = TagFinder(_START)
        self._body: _CallBody | None = None  # of the call that is open
        self._has_called = False

    def feed(self, text: str, is_last: bool) -> TextAndCalls:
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
                call = _parse(self._body.text.removesuffix(_END))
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
            held += _START + self._body.text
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
                self._unquoted = (self._unquoted + character)[-len(_END) :]
                if self._unquoted == _END:
                    self._pieces.append(text[:length])
                    return text[length:]
        self._pieces.append(text)
        return None


def _parse(body: str) -> FunctionCall | None:
    try:
        function = JSON_DECODER.decode(body)
    except (ValueError, RecursionError):
        return None
    if isinstance(function, dict) and len(function) == 2 and (match := _PLAIN_CALL.fullmatch(body)):
        function["arguments"] = match[1]  # as written, so that no number is rounded
    return make_call(function)
