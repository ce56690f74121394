"""Mistral's calls: `[TOOL_CALLS][{"name": "go", "arguments": {"x": 1}, "id": "abcDEF123"}]`."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from foveal.grammar.lark import literal
from foveal.protocol.outputs import FunctionCall
from foveal.protocol.tools import SHORT_CALL_ID, Function
from foveal.tool_formats.base import TemplateSample, ToolFormat
from foveal.tool_formats.delimited import DelimitedFormat
from foveal.tool_formats.parsing.calls import ToolParser, make_call
from foveal.tool_formats.parsing.trailing import CallsAndRest, TrailingToolParser, read_json_calls


class MistralFormat(DelimitedFormat):
    parser_name = "mistral"
    start = "[TOOL_CALLS]"
    opening = "["
    before_name = '{"name": '
    after_name = ', "arguments": '
    tail = "}"
    separator = ", "
    closing = "]"
    quotes_name = True

    @classmethod
    def detect(cls, sample: TemplateSample) -> ToolFormat | None:
        spaced = SpacedMistralFormat()
        if spaced.start + spaced.sample_call(sample.name) in sample.with_call:
            return spaced
        return super().detect(sample)

    def tail_grammar(self) -> str:
        """Lets the model write an id after the arguments."""
        before_id = literal(', "id": "')
        return f'({before_id} /{SHORT_CALL_ID}"/)? {literal(self.tail)}'

    def parser(self, functions: Sequence[Function]) -> ToolParser:
        return TrailingToolParser(self.start, _read_calls)


class SpacedMistralFormat(MistralFormat):
    """The format of the models with a SentencePiece tokenizer, such as v0.3."""

    opening = " ["


def _read_calls(text: str) -> CallsAndRest | None:
    return read_json_calls(text, _make_call_with_id)


def _make_call_with_id(function: Any) -> FunctionCall | None:
    call = make_call(function)
    if not call:
        return None
    call_id = function.get("id")
    is_usable = isinstance(call_id, str) and re.fullmatch(SHORT_CALL_ID, call_id)
    return replace(call, id=call_id) if is_usable else call
