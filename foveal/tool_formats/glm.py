"""GLM-4's calls: the name, a line break and JSON, each in an assistant's turn of its own."""

import json
from collections.abc import Sequence
from dataclasses import replace

from foveal.protocol.chat import Message
from foveal.protocol.tools import Function
from foveal.tool_formats.base import TemplateSample, ToolFormat
from foveal.tool_formats.delimited import DelimitedFormat
from foveal.tool_formats.parsing.answer import Answer
from foveal.tool_formats.parsing.stream import (
    Reading,
    TextStream,
)


class GlmFormat(DelimitedFormat):
    result_role = "observation"
    start = "<|assistant|>"
    after_name = "\n"
    separator = "<|assistant|>"

    @classmethod
    def detect(cls, sample: TemplateSample) -> ToolFormat | None:
        if sample.shows_calls or cls.result_role not in sample.roles:
            return None
        rendered = sample.render(cls.render_past(sample.caller))
        return cls() if cls.start + sample.name in rendered else None

    @classmethod
    def render_past(cls, message: Message) -> list[Message]:
        """Returns a message for the text, and one for each call, whose `metadata` is its name."""
        messages = [replace(message, tool_calls=())] if message.parts else []
        for call in message.tool_calls:
            text = call.arguments
            if not isinstance(text, str):
                text = json.dumps(text, ensure_ascii=False)
            extras = {"metadata": call.name}
            messages.append(Message("assistant", (text,), message.param, extras=extras))
        return messages

    def bare_starts(self, functions: Sequence[Function]) -> list[str]:
        return [function.name + end for function in functions for end in ("\n", " \n")]

    def read_after_start(self, stream: TextStream, answer: Answer) -> Reading[None]:
        """Reads a turn with no name as it would the answer's start."""
        if not (yield from stream.skip("\n")):
            yield from super().read_after_start(stream, answer)
        elif not (yield from self.read_bare_calls(stream, answer)):
            answer.write_text("\n")

    def read_after_name(self, stream: TextStream) -> Reading[None]:
        """Looks as far as the arguments' brace, since a line of text may be a function's name."""
        blanks = yield from stream.take_blanks()
        if not ((yield from stream.starts_with("{")) and "\n" in blanks):
            raise stream.unexpected("a line of JSON")
