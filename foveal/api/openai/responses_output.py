"""The items of a response's output, while they are being written."""

import json
import re
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field

from foveal.api.openai.replies import logprob_json
from foveal.api.openai.responses_reply import (
    OutputCustomToolCall,
    OutputFunctionCall,
    OutputMessage,
    OutputReasoning,
    OutputText,
    ReasoningText,
    Status,
)
from foveal.api.openai.responses_tools import INPUT, ClientTool, find_tool
from foveal.api.wire_format import Json
from foveal.errors import EngineError, quoted
from foveal.protocol.chat import Message, ToolCall
from foveal.protocol.openai.tools import decode_arguments
from foveal.protocol.outputs import CallDelta, Logprob

_STORED_PARAM = "previous_response_id"  # what a later request's errors call a stored message
_BEFORE_INPUT = f'{{"{INPUT}": "'  # as the tool parser writes it
# The beginning of a JSON string's text, up to its last whole character.
_WHOLE_CHARACTERS = re.compile(
    r'(?:[^"\\]+|\\[^u]|\\u(?![dD][89abAB])[0-9a-fA-F]{4}|(?:\\u[0-9a-fA-F]{4}){2})*+'
)


def new_id(prefix: str) -> str:
    return f"{prefix}_{uuid.uuid4().hex}"


@dataclass
class AnswerItem:
    id: str = field(default_factory=lambda: new_id("msg"))
    status: Status = "in_progress"
    text: str = ""
    logprobs: list[Logprob] = field(default_factory=list)

    def part(self) -> OutputText:
        logprobs = map(logprob_json, self.logprobs)
        return OutputText(type="output_text", text=self.text, annotations=[], logprobs=logprobs)

    def to_json(self) -> OutputMessage:
        return OutputMessage(
            id=self.id, type="message", role="assistant", content=[self.part()], status=self.status
        )

    def to_message(self) -> Message:
        return Message("assistant", (self.text,) if self.text else (), _STORED_PARAM)


@dataclass
class ReasoningItem:
    id: str = field(default_factory=lambda: new_id("rs"))
    status: Status = "in_progress"
    text: str = ""

    def part(self) -> ReasoningText:
        return ReasoningText(type="reasoning_text", text=self.text)

    def to_json(self) -> OutputReasoning:
        return OutputReasoning(
            id=self.id, type="reasoning", summary=[], content=[self.part()], status=self.status
        )

    def to_message(self) -> Message:
        return Message("assistant", (), _STORED_PARAM, extras={"reasoning_content": self.text})


class CallItem:
    """A call to a function."""

    event = "function_call_arguments"  # what its own events' names begin with
    id_prefix = "fc"

    def __init__(self, first: CallDelta, tool: ClientTool | None) -> None:
        self.id = new_id(self.id_prefix)
        self.status: Status = "in_progress"
        self._first = first
        self._name = tool.name if tool else first.name
        self._namespace = tool.namespace if tool else None
        self._arguments: list[str] = []

    def write(self, delta: CallDelta) -> str:
        """Takes more of the arguments, and returns what the client is to be sent for them."""
        self._arguments.append(delta.arguments)
        return delta.arguments

    def done_fields(self) -> Json:
        return {"name": self._name, "arguments": "".join(self._arguments)}

    def to_json(self) -> OutputFunctionCall | OutputCustomToolCall:
        item = self._to_plain_json()
        if self._namespace:
            item["namespace"] = self._namespace
        return item

    def to_message(self) -> Message:
        arguments = decode_arguments("".join(self._arguments), f"{_STORED_PARAM}.arguments")
        call = ToolCall(self._first.id, self._first.name, arguments)
        return Message("assistant", (), _STORED_PARAM, tool_calls=(call,))

    def _to_plain_json(self) -> OutputFunctionCall | OutputCustomToolCall:
        return OutputFunctionCall(
            id=self.id,
            type="function_call",
            call_id=self._first.id,
            name=self._name,
            arguments="".join(self._arguments),
            status=self.status,
        )


class CustomCallItem(CallItem):
    """A call to a custom tool, whose text the model writes as a function's one argument."""

    event = "custom_tool_call_input"
    id_prefix = "ctc"

    def __init__(self, first: CallDelta, tool: ClientTool) -> None:
        super().__init__(first, tool)
        self._input = ""
        self._undecoded = ""
        self._has_begun = False

    def write(self, delta: CallDelta) -> str:
        super().write(delta)
        if delta.is_last:
            text = self._read_whole()[len(self._input) :]
        else:
            text = self._decode(delta.arguments)
        self._input += text
        return text

    def done_fields(self) -> Json:
        return {"input": self._input}

    def _decode(self, arguments: str) -> str:
        self._undecoded += arguments
        if not self._has_begun:
            if not self._undecoded.startswith(_BEFORE_INPUT):
                return ""
            self._undecoded = self._undecoded.removeprefix(_BEFORE_INPUT)
            self._has_begun = True
        match = _WHOLE_CHARACTERS.match(self._undecoded)
        assert match
        self._undecoded = self._undecoded[match.end() :]
        return str(json.loads(f'"{match[0]}"'))

    def _read_whole(self) -> str:
        """Returns the call's one text, under whatever name the model has given it."""
        values = list(json.loads("".join(self._arguments)).values()) or [""]
        text = values[0]
        if len(values) > 1 or not (isinstance(text, str) and text.startswith(self._input)):
            raise EngineError(
                f"The model's call to {quoted(self._name)} is malformed: it is not one text. Ask "
                "again.",
                code="invalid_tool_call",
            )
        return text

    def _to_plain_json(self) -> OutputCustomToolCall:
        return OutputCustomToolCall(
            id=self.id,
            type="custom_tool_call",
            call_id=self._first.id,
            name=self._name,
            input=self._input,
            status=self.status,
        )


def open_call(first: CallDelta, tools: Mapping[str, ClientTool]) -> CallItem:
    tool = tools.get(first.name) or find_tool(first.name, tools.values())
    return CustomCallItem(first, tool) if tool and tool.is_custom else CallItem(first, tool)
