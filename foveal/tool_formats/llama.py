"""Llama 3's call: `{"name": "go", "parameters": {"x": 1}}`, marked only if text comes before it."""

from collections.abc import Sequence

from foveal.protocol.constraint import Constraint
from foveal.protocol.outputs import FunctionCall
from foveal.protocol.tools import Function, ToolChoice
from foveal.tool_formats.base import TemplateSample, ToolFormat
from foveal.tool_formats.delimited import DelimitedFormat
from foveal.tool_formats.parsing.calls import ToolParser, make_call
from foveal.tool_formats.parsing.trailing import CallsAndRest, TrailingToolParser, read_json_calls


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

    def parser(self, functions: Sequence[Function]) -> ToolParser:
        names = {function.name for function in functions}

        def make_listed_call(function: object) -> FunctionCall | None:
            # Only the name tells a call from an answer.
            call = make_call(function)
            return call if call and call.name in names else None

        def read_calls(text: str) -> CallsAndRest | None:
            return read_json_calls(text, make_listed_call)

        return TrailingToolParser(self.start, read_calls, self.bare_starts(functions))
