"""Llama 3's call: `{"name": "go", "parameters": {"x": 1}}`, marked only if text comes before it."""

from collections.abc import Sequence

from foveal.protocol.constraint import Constraint
from foveal.protocol.tools import Function, ToolChoice
from foveal.tool_formats.base import TemplateSample, ToolFormat
from foveal.tool_formats.delimited import DelimitedFormat
from foveal.tool_formats.parsing.answer import Answer
from foveal.tool_formats.parsing.json_calls import read_call_object
from foveal.tool_formats.parsing.stream import Reading, TextStream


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
            blanks = yield from stream.take_blanks()
            if (yield from stream.skip(";")):
                blanks = yield from stream.take_blanks()
            is_call = yield from stream.starts_with("{")
            if is_call:
                is_call = yield from self.try_calls(stream, answer, is_bare=True, may_be_text=True)
        answer.write_text(blanks)
