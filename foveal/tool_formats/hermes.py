"""Hermes's calls: `<tool_call>{"name": "go", "arguments": {"x": 1}}</tool_call>`.

Qwen's models write these. foveal also asks for them where a template has no format of its own.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace

from foveal.protocol.chat import Message
from foveal.tool_formats.delimited import DelimitedFormat
from foveal.tool_formats.parsing.answer import Answer
from foveal.tool_formats.parsing.json_calls import read_call_object
from foveal.tool_formats.parsing.stream import (
    Reading,
    TextStream,
)

_START = "<tool_call>"
_END = "</tool_call>"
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

    def read_calls(self, stream: TextStream, answer: Answer, is_bare: bool) -> Reading[None]:
        yield from read_call_object(stream, answer)
        yield from stream.expect_unless_over(_END)
        answer.end_call()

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
