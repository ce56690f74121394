"""Llama 3's call: `{"name": "go", "parameters": {"x": 1}}`, marked only if text comes before it."""

import re
from collections.abc import Sequence

from foveal.protocol.constraint import Constraint
from foveal.protocol.tools import Function, ToolChoice
from foveal.tool_formats.base import TemplateSample, ToolFormat
from foveal.tool_formats.delimited import DelimitedFormat
from foveal.tool_formats.parsing.answer import Answer
from foveal.tool_formats.parsing.json_calls import read_call_object
from foveal.tool_formats.parsing.stream import Reading, TextStream

_GAP = re.compile(r"[\s;]*")


class LlamaFormat(DelimitedFormat):
    parser_name = "llama"
    start = "<|python_tag|>"
    before_name = '{"name": '
    after_name = ', "parameters": '
    tail = "}"
    quotes_name = True

    @classmethod
    def detect(cls, sample: TemplateSample) -> ToolFormat | None:
        tool_format = cls()
        beginning = sample.prompt + tool_format.sample_call(sample.name)
        return tool_format if sample.with_call.startswith(beginning) else None

    def bare_starts(self, functions: Sequence[Function]) -> list[str]:
        return ["{"]

    def can_serve(self, choice: ToolChoice, constraint: Constraint | None) -> bool:
        """Declines optional calls beside a constraint, as they would look like a JSON answer."""
        return choice.is_required or not constraint

    def read_calls(self, stream: TextStream, answer: Answer, is_bare: bool) -> Reading[None]:
        yield from read_call_object(stream, answer, is_bare)
        answer.end_call()

    def read_after_calls(self, stream: TextStream, answer: Answer) -> Reading[None]:
        """Reads any more calls, each of which follows blanks or a semicolon."""
        is_call = True
        while is_call:
            gap = yield from stream.take_run(_GAP)
            is_call = yield from stream.starts_with("{")
            if is_call:  # After a semicolon, it is one even if it names no listed function.
                is_bare = ";" not in gap
                is_call = yield from self.try_calls(stream, answer, is_bare, may_be_text=True)
        is_over = not (yield from stream.peek())
        answer.write_text("" if is_over else gap)
