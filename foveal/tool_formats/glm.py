"""GLM-4's calls: the name, a line break and JSON, each in an assistant's turn of its own."""

import json
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial

from foveal.protocol.chat import Message
from foveal.protocol.tools import Function
from foveal.tool_formats.base import TemplateSample, ToolFormat
from foveal.tool_formats.delimited import DelimitedFormat
from foveal.tool_formats.parsing.calls import JSON_DECODER, ToolParser, make_call
from foveal.tool_formats.parsing.trailing import CallsAndRest, TrailingToolParser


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

    def parser(self, functions: Sequence[Function]) -> ToolParser:
        read_call = partial(_read_call, names={function.name for function in functions})
        return TrailingToolParser(self.start, read_call, self.bare_starts(functions))


def _read_call(text: str, names: Collection[str]) -> CallsAndRest | None:
    name, _, text = text.partition("\n")
    name = name.strip()
    text = text.lstrip()
    try:
        arguments, length = JSON_DECODER.raw_decode(text)
    except (ValueError, RecursionError):
        return None
    # Only the name tells a call from an answer.
    if name not in names or not isinstance(arguments, dict):
        return None
    call = make_call({"name": name, "arguments": text[:length]})
    return ([call], text[length:]) if call else None
