"""Mistral's calls.

Up to Nemo they are `[TOOL_CALLS][{"name": "go", "arguments": {"x": 1}, "id": "abcDEF123"}]`, and
in later models `[TOOL_CALLS]go[ARGS]{"x": 1}`. The id that a model writes is not used, because a
stream has to give a call's id with its name.
"""

from foveal.grammar.lark import Fragment, literal
from foveal.protocol.tools import SHORT_CALL_ID, Function
from foveal.tool_formats.base import TemplateSample, ToolFormat
from foveal.tool_formats.delimited import NAME, DelimitedFormat
from foveal.tool_formats.parsing.answer import Answer
from foveal.tool_formats.parsing.json_calls import read_call_object
from foveal.tool_formats.parsing.stream import Reading, TextStream

_ARGS = "[ARGS]"
_CALL_ID = "[CALL_ID]"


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

    def read_calls(self, stream: TextStream, answer: Answer, is_bare: bool) -> Reading[None]:
        is_list = yield from stream.skip("[")
        has_more = True
        while has_more:
            yield from read_call_object(stream, answer)
            answer.end_call()
            if not is_list:
                return
            yield from stream.take_blanks()
            has_more = yield from stream.skip(",")
        yield from stream.expect_unless_over("]")


class SpacedMistralFormat(MistralFormat):
    """The format of the models with a SentencePiece tokenizer, such as v0.3."""

    opening = " ["


class MistralArgsFormat(DelimitedFormat):
    """The format of Ministral 3, Devstral 2 and their like."""

    parser_name = "mistral"
    start = "[TOOL_CALLS]"
    after_name = _ARGS
    separator = "[TOOL_CALLS]"

    def markers(self) -> list[str]:
        return [self.start, _ARGS, _CALL_ID]

    def read_after_name(self, stream: TextStream) -> Reading[None]:
        if (yield from stream.skip(_CALL_ID)):
            yield from stream.take_run(NAME)
        yield from stream.expect(_ARGS)


class MistralCallIdFormat(MistralArgsFormat):
    """The format of Mistral Small 3.2, which has `[CALL_ID]` and an id before `[ARGS]`."""

    after_name = _CALL_ID
    sample_arguments = ""

    def arguments_grammar(self, function: Function, prefix: str) -> Fragment:
        arguments = super().arguments_grammar(function, prefix)
        name = f"{prefix}_json"
        return Fragment(f"/{SHORT_CALL_ID}/ {literal(_ARGS)} {name}", {name: arguments.body})
