"""The base of the formats that fixed delimiters describe. Their grammar follows from those."""

import json
import re
from collections.abc import Sequence
from typing import ClassVar

from foveal.grammar.lark import ANY, Fragment, json_rule, literal
from foveal.grammar.schema import prepare
from foveal.protocol.constraint import Constraint
from foveal.protocol.tools import Function, ToolChoice
from foveal.tool_formats.base import TemplateSample, ToolFormat
from foveal.tool_formats.parsing.answer import Answer
from foveal.tool_formats.parsing.json_calls import pass_arguments
from foveal.tool_formats.parsing.stream import (
    MalformedCallError,
    Reading,
    TextStream,
)

NAME = re.compile(r"[^][<>{}\s]*")  # of a function, where it is not quoted
_IDENTIFIER = re.compile(r"[\w-]*", re.ASCII)
_ANYTHING = re.compile(".*", re.DOTALL)


class DelimitedFormat(ToolFormat):
    """An answer's calls are `start`, `opening`, the calls with `separator` between, and `closing`.

    Each call is its `head`, its arguments and `tail`.
    """

    start: ClassVar[str]  # the marker that ends the answer's text
    opening: ClassVar[str] = ""
    before_name: ClassVar[str] = ""
    after_name: ClassVar[str] = ""
    tail: ClassVar[str] = ""
    separator: ClassVar[str] = ""  # empty if an answer has one call at most
    closing: ClassVar[str] = ""
    end: ClassVar[str] = ""  # the marker after each call, if text may follow it
    quotes_name: ClassVar[bool] = False  # as a JSON string
    sample_arguments: ClassVar[str] = '{"x": 1}'  # how the arguments of a TemplateSample begin

    @classmethod
    def detect(cls, sample: TemplateSample) -> ToolFormat | None:
        tool_format = cls()
        call = cls.start + tool_format.sample_call(sample.name)
        return tool_format if _without_blanks(call) in _without_blanks(sample.with_call) else None

    def sample_call(self, name: str) -> str:
        """Returns how a TemplateSample's call begins, after `start`."""
        return self.opening + self.head(name) + self.sample_arguments

    def head(self, name: str) -> str:
        if self.quotes_name:
            name = json.dumps(name, ensure_ascii=False)
        return self.before_name + name + self.after_name

    def bare_starts(self, functions: Sequence[Function]) -> list[str]:
        """Returns the beginnings that make an answer a call although it has no `start`."""
        return []

    def call_starts(self, functions: Sequence[Function]) -> list[str]:
        return self.bare_starts(functions) or [self.start]

    def markers(self) -> list[str]:
        return [self.start, self.end]

    def can_serve(self, choice: ToolChoice, constraint: Constraint | None) -> bool:
        names = "".join(function.name for function in choice.functions)
        return self.quotes_name or bool(NAME.fullmatch(names))

    def grammar(self, choice: ToolChoice, allows_text: bool) -> Fragment:
        rules = self._call_rules(choice)
        bare_starts = self.bare_starts(choice.functions)
        if not allows_text:
            return Fragment("calls" if bare_starts else f"{literal(self.start)} calls", rules)

        rules["PROSE"] = ANY
        rules["before[lazy]"] = f"PROSE {literal(self.start)}"
        body = "(before call)* PROSE" if self.end else "before calls | PROSE"
        if bare_starts:
            rules["PROSE"] += f" & ~(({' | '.join(map(literal, bare_starts))}) {ANY})"
            body += " | calls"
        return Fragment(body, rules)

    def read(self, stream: TextStream, answer: Answer) -> Reading[None]:
        yield from self.read_bare_calls(stream, answer)
        while (yield from stream.pass_until((self.start,), answer.write_text)):
            stream.take(len(self.start))
            yield from self.read_after_start(stream, answer)
        beginning = yield from stream.take_run(_ANYTHING)  # of a marker that never came whole
        if stream.end != "cut" or len(beginning) == 1:  # A lone bracket is likelier to be text.
            answer.write_text(beginning)

    def read_bare_calls(self, stream: TextStream, answer: Answer) -> Reading[bool]:
        """Reads any calls that begin here without a marker, and says whether there were some."""
        bare_starts = self.bare_starts(list(answer.functions.values()))
        is_call = yield from stream.starts_with(*bare_starts)
        if is_call:
            is_call = yield from self.try_calls(stream, answer, is_bare=True, may_be_text=True)
        if is_call:
            yield from self.read_after_calls(stream, answer)
        return is_call

    def read_after_start(self, stream: TextStream, answer: Answer) -> Reading[None]:
        """Reads the calls after a marker, unless the answer only mentions it."""
        blanks = yield from stream.take_blanks()
        may_be_text = not (yield from self._is_at_call(stream, answer, blanks))
        if (yield from self.try_calls(stream, answer, is_bare=False, may_be_text=may_be_text)):
            yield from self.read_after_calls(stream, answer)
        else:
            answer.write_text(self.start + blanks)

    def read_after_calls(self, stream: TextStream, answer: Answer) -> Reading[None]:
        """Drops any closing marker that the model has repeated."""
        blanks = yield from stream.take_blanks()
        while self.end and (yield from stream.skip(self.end)):
            blanks = yield from stream.take_blanks()
        answer.write_text(blanks)

    def read_calls(self, stream: TextStream, answer: Answer, is_bare: bool) -> Reading[None]:
        """Reads what follows one `start`, or one of `bare_starts` if it `is_bare`.

        By default that is a name, `after_name`, and arguments in JSON.
        """
        name = yield from stream.take_run(NAME)
        if not name:
            raise stream.unexpected("a function's name")
        yield from self.read_after_name(stream)
        answer.begin_call(name)
        yield from pass_arguments(stream, answer.write_arguments)
        answer.end_call()

    def read_after_name(self, stream: TextStream) -> Reading[None]:
        yield from stream.expect(self.after_name.strip())

    def arguments_grammar(self, function: Function, prefix: str) -> Fragment:
        """Returns the grammar of a function's arguments. Its rules' names begin with `prefix`."""
        return Fragment(json_rule(prepare(function.parameters)))

    def tail_grammar(self) -> str:
        return literal(self.tail)

    def try_calls(
        self, stream: TextStream, answer: Answer, is_bare: bool, may_be_text: bool
    ) -> Reading[bool]:
        """Reads calls, and says whether it did. What `may_be_text` and names none is put back."""
        num_calls = answer.num_calls
        stream.mark()
        try:
            yield from self.read_calls(stream, answer, is_bare)
        except MalformedCallError:
            is_cut = stream.has_run_out and stream.end == "cut" and not is_bare
            if is_cut or answer.num_calls > num_calls or not may_be_text:
                raise
            stream.rewind()
            return False
        stream.unmark()
        return True

    def _is_at_call(self, stream: TextStream, answer: Answer, blanks: str) -> Reading[bool]:
        """Says whether what follows a marker and its `blanks` is meant as a call, good or bad."""
        character = yield from stream.peek()
        if not character:
            return not answer.is_inside_line
        if self.end and (yield from stream.starts_with(self.end)):
            return False
        if (yield from stream.starts_with("{", "[", "<", "```json", "```py", "```\n{")):
            return True
        word = yield from stream.take_run(_IDENTIFIER)
        following = yield from stream.peek()
        stream.put_back(word)
        if not word:
            return character in "\"':" and not answer.is_inside_line
        if following in ("(", "{", "[") or word + following == "call:":
            return True
        is_sentence = answer.is_inside_line or blanks == " "
        return not is_sentence

    def _call_rules(self, choice: ToolChoice) -> dict[str, str]:
        """Returns the rules for what follows `start`: one `call`, or all the `calls`."""
        rules = {}
        options = []
        for i, function in enumerate(choice.functions):
            name = f"arguments_{i}"
            arguments = self.arguments_grammar(function, prefix=name)
            rules[name] = arguments.body
            rules.update(arguments.rules)
            options.append(f"{literal(self.head(function.name))} {name}")
        more = ""
        if self.separator and choice.is_parallel:
            more = f"({literal(self.separator)} function)*"
        rules["function"] = f"({' | '.join(options)}) {self.tail_grammar()}"
        rules["call"] = f"{literal(self.opening)} function"
        rules["calls"] = f"call {more} {literal(self.closing)}"
        return rules


def _without_blanks(text: str) -> str:
    return "".join(text.split())
