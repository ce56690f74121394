"""Makes a request's grammar: writes it, test-compiles it, and loosens what cannot be enforced."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from foveal.errors import RequestError, brief, is_out_of_memory
from foveal.grammar.check import check, loosen, refuse_circles
from foveal.grammar.schema import Schema
from foveal.grammar.validation import UnenforcedSchema, refusal
from foveal.grammar.writer import CallWriter, Grammar, is_enforced, write_grammar
from foveal.protocol.constraint import Constraint
from foveal.protocol.reasoning import THINK, ReasoningFormat, ReasoningState
from foveal.protocol.tools import ToolChoice


@dataclass(frozen=True)
class CheckedGrammar:
    lark: str
    format_index: int  # which of the request's tool formats its calls are in
    # The answer's schema is under None, and tools' are under their names.
    unenforced: dict[str | None, UnenforcedSchema] = field(default_factory=dict)


@dataclass(frozen=True)
class GrammarRequest:
    """What a grammar is written from. It has a constraint, or a tool whose schema is held to."""

    constraint: Constraint | None
    tool_choice: ToolChoice | None = None
    reasoning: ReasoningState = "never"
    answer_prefix: str = ""
    tool_formats: tuple[CallWriter, ...] = ()  # the preferred one first
    reasoning_format: ReasoningFormat = THINK

    @property
    def param(self) -> str:
        """The field that an error names if it cannot name a better one."""
        return self.constraint.param if self.constraint else "tools"

    def compile(self) -> CheckedGrammar:
        """Writes and checks the grammar, and raises RequestError if it is faulty.

        A bad one may also crash the process, or never return.
        """
        if self.constraint and self.constraint.kind == "json":
            refuse_circles(dict(self.constraint.value), self.constraint.param)
        if self.tool_choice:
            for function in self.tool_choice.functions:
                if is_enforced(function, self.tool_choice):
                    refuse_circles(dict(function.parameters), function.param)
        try:
            grammar = self._write_and_check()
            return CheckedGrammar(grammar.lark, grammar.format_index)
        except RequestError:
            loosened, unenforced = self._loosen()
        grammar = loosened._write_and_check()
        return CheckedGrammar(grammar.lark, grammar.format_index, unenforced)

    def _write_and_check(self) -> Grammar:
        try:
            grammar = write_grammar(
                constraint=self.constraint,
                tool_choice=self.tool_choice,
                reasoning=self.reasoning,
                answer_prefix=self.answer_prefix,
                tool_formats=self.tool_formats,
                reasoning_format=self.reasoning_format,
            )
        except Exception as error:
            if isinstance(error, RequestError) or is_out_of_memory(error):
                raise
            raise refusal(self.param, brief(error)) from None
        assert grammar
        check(grammar)
        return grammar

    def _loosen(self) -> tuple["GrammarRequest", dict[str | None, UnenforcedSchema]]:
        unenforced: dict[str | None, UnenforcedSchema] = {}

        def loosen_one(name: str | None, schema: Mapping[str, object], param: str) -> Schema:
            whole, enforceable = loosen(dict(schema), param)
            if enforceable != whole:
                unenforced[name] = UnenforcedSchema(whole, param)
            return enforceable

        constraint = self.constraint
        if constraint and constraint.kind == "json":
            schema = loosen_one(None, constraint.value, constraint.param)
            constraint = replace(constraint, value=schema)
        choice = self.tool_choice
        if choice:
            functions = []
            for function in choice.functions:
                if is_enforced(function, choice):
                    schema = loosen_one(function.name, function.parameters, function.param)
                    function = replace(function, parameters=schema)
                functions.append(function)
            choice = replace(choice, functions=tuple(functions))
        return replace(self, constraint=constraint, tool_choice=choice), unenforced
