"""Calls in any other format that the model's response template describes. They have no grammar."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from foveal.grammar.arguments import UnwritableError
from foveal.grammar.lark import Fragment
from foveal.protocol.constraint import Constraint
from foveal.protocol.tools import Function, ToolChoice, needs_grammar
from foveal.tool_formats.base import TemplateSample, ToolFormat
from foveal.tool_formats.parsing.answer import Answer
from foveal.tool_formats.parsing.stream import (
    Reading,
    TextStream,
)
from foveal.tool_formats.parsing.template import (
    ResponseTemplate,
    ResponseTemplateReader,
    only_calls,
)


@dataclass(frozen=True)
class ResponseTemplateFormat(ToolFormat):
    parser_name = "hermes"  # the format of its forced and strict calls

    template: ResponseTemplate  # of the calls alone

    @classmethod
    def detect(cls, sample: TemplateSample) -> ToolFormat | None:
        from foveal.config.transformers_internals import parse_response

        if not (sample.response_template and sample.shows_calls):
            return None
        try:
            template = only_calls(sample.response_template)
            calls = parse_response(sample.with_call, template)["tool_calls"]
        except (ValueError, TypeError, LookupError):
            return None
        return cls(template) if sample.name in str(calls) else None

    def can_serve(self, choice: ToolChoice, constraint: Constraint | None) -> bool:
        return not needs_grammar(constraint, choice)

    def grammar(self, choice: ToolChoice, allows_text: bool) -> Fragment:
        raise UnwritableError

    def call_starts(self, functions: Sequence[Function]) -> list[str]:
        return []  # it serves no constrained answer

    def read(self, stream: TextStream, answer: Answer) -> Reading[None]:
        yield from ResponseTemplateReader(self.template, stream, answer).read()

    def markers(self) -> list[str]:
        """Returns the calls' description, without a regex's escapes. It holds each delimiter."""
        return [re.sub(r"\\+", "", str(self.template["fields"]["tool_calls"]))]
