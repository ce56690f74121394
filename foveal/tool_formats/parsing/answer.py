"""Collects what a format's reader finds in an answer: text, and calls as they grow."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from foveal.protocol.outputs import CallDelta, FunctionCall
from foveal.protocol.tools import ToolChoice, needs_grammar
from foveal.tool_formats.parsing.arguments import Parameter
from foveal.tool_formats.parsing.stream import MalformedCallError


class Parsed(NamedTuple):
    """What can be sent of an answer since the last time."""

    text: str
    call_deltas: tuple[CallDelta, ...] = ()
    calls: tuple[FunctionCall, ...] = ()  # those that have just been finished


@dataclass
class _Call:
    id: str
    name: str
    parts: list[str] = field(default_factory=lambda: ["{"])  # of its arguments
    num_sent: int = 0  # of those
    is_finished: bool = False

    def to_function_call(self) -> FunctionCall:
        return FunctionCall(self.id, self.name, "".join(self.parts))


class Answer:
    """One answer's text and calls, and the functions that it may call.

    The brace that closes a call's arguments is written only once the whole call is known to be
    good. So the arguments of an unfinished call are never valid JSON, and no client can run it.
    """

    def __init__(self, choice: ToolChoice, new_id: Callable[[], str]) -> None:
        self.functions = {function.name: function for function in choice.functions}
        self.has_grammar = needs_grammar(None, choice)  # which holds its calls to their form
        self._new_id = new_id
        self._calls: list[_Call] = []
        self._num_calls_sent = 0  # in full
        self._text: list[str] = []
        self._blanks: list[str] = []  # that end the text. Those before a call are dropped.
        self._has_text = False  # since the last call

    @property
    def num_calls(self) -> int:
        return len(self._calls)

    @property
    def open_call_name(self) -> str | None:
        is_open = self._calls and not self._calls[-1].is_finished
        return self._calls[-1].name if is_open else None

    @property
    def is_inside_line(self) -> bool:
        return self._has_text and "\n" not in "".join(self._blanks)

    def find_parameter(self, key: str) -> Parameter:
        """Returns what the open call's function allows for an argument."""
        function = self.functions.get(self._calls[-1].name)
        return Parameter(key, function.parameters if function else {})

    def list_parameters(self) -> list[str]:
        """Returns the names that the open call's function lists for its arguments."""
        function = self.functions.get(self._calls[-1].name)
        properties = function.parameters.get("properties") if function else None
        return list(properties) if isinstance(properties, dict) else []

    def write_text(self, text: str) -> None:
        trimmed = text.rstrip()
        if trimmed:
            self._text += [*self._blanks, trimmed]
            self._blanks = []
            self._has_text = True
        self._blanks.append(text[len(trimmed) :])

    def end_text(self) -> None:
        """Releases the last blanks, unless they only follow or precede calls."""
        if not self._calls:
            self._text += self._blanks
        self._blanks = []

    def begin_call(self, name: str) -> None:
        """Opens a call, and the object of its arguments."""
        self._calls.append(_Call(self._new_id(), name))
        self._blanks = []
        self._has_text = False

    def write_arguments(self, text: str) -> None:
        """Adds JSON between the open call's braces."""
        if text:
            self._calls[-1].parts.append(text)

    def end_call(self) -> None:
        call = self._calls[-1]
        try:
            arguments = json.loads("".join(call.parts) + "}")
            json.dumps(arguments, ensure_ascii=False).encode()  # it raises on half a character
        except ValueError:
            raise MalformedCallError("its arguments are not valid JSON") from None
        call.parts.append("}")
        call.is_finished = True

    def take_parsed(self) -> Parsed:
        text = "".join(self._text)
        self._text = []
        deltas = []
        finished = []
        for index in range(self._num_calls_sent, len(self._calls)):
            call = self._calls[index]
            if call.num_sent < len(call.parts):
                delta = CallDelta(
                    index=index,
                    id=call.id,
                    name=call.name,
                    arguments="".join(call.parts[call.num_sent :]),
                    is_first=not call.num_sent,
                    is_last=call.is_finished,
                )
                deltas.append(delta)
                call.num_sent = len(call.parts)
            if call.is_finished:
                finished.append(call.to_function_call())
        self._num_calls_sent += len(finished)
        return Parsed(text, tuple(deltas), tuple(finished))
