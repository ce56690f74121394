"""Writes the grammar of a whole answer: its reasoning, and then its text or its tool calls."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from foveal.errors import RequestError, brief
from foveal.grammar.arguments import UnwritableError
from foveal.grammar.lark import ANY, Fragment, json_rule, literal
from foveal.grammar.schema import prepare
from foveal.protocol.constraint import Constraint
from foveal.protocol.reasoning import THINK, ReasoningFormat, ReasoningState
from foveal.protocol.tools import Function, ToolChoice, needs_grammar


class CallWriter(Protocol):
    """The part of a `ToolFormat` that a grammar needs."""

    def grammar(self, choice: ToolChoice, allows_text: bool) -> Fragment: ...


@dataclass(frozen=True)
class Grammar:
    lark: str
    # A separate grammar for each constraint, by its field's name, to find which one is at fault.
    parts: dict[str, str]
    format_index: int  # which of the tool formats its calls are in


def write_grammar(
    constraint: Constraint | None,
    tool_choice: ToolChoice | None = None,
    reasoning: ReasoningState = "never",
    answer_prefix: str = "",
    tool_formats: Sequence[CallWriter] = (),
    reasoning_format: ReasoningFormat = THINK,
) -> Grammar | None:
    """Returns an answer's grammar, or None if nothing is constrained.

    `answer_prefix` is text that precedes any answer. Calls are in the first of `tool_formats` that
    can be held to their schemas.
    """
    if not needs_grammar(constraint, tool_choice):
        return None
    rules = {}
    parts = {}
    answers = []
    format_index = 0
    must_call = bool(tool_choice and tool_choice.is_required)
    if constraint:
        rules["text"] = _constrained(constraint)
        parts[constraint.param] = rules["text"]
        if not must_call:
            answers.append("text")
    if tool_choice:
        tool_choice = _with_enforced_schemas(tool_choice)
        for function in tool_choice.functions:
            parts[function.param] = json_rule(prepare(function.parameters))
        allows_text = not (must_call or constraint)
        format_index, calls = _write_calls(tool_choice, tool_formats, allows_text)
        rules.update(calls.rules)
        answers.append(calls.body)

    rules["answer"] = f"{literal(reasoning_format.answer_start)} ({' | '.join(answers)})"
    rules.update(_start_rules(reasoning, reasoning_format, answer_prefix))
    return Grammar(
        lark="".join(f"{name}: {body}\n" for name, body in rules.items()),
        parts={param: f"start: {body}\n" for param, body in parts.items()},
        format_index=format_index,
    )


def is_enforced(function: Function, choice: ToolChoice) -> bool:
    """Says whether a call's arguments have to fit the function's schema."""
    return function.is_strict or choice.is_required


def _with_enforced_schemas(choice: ToolChoice) -> ToolChoice:
    """Returns the choice with any object allowed in place of each schema that is not enforced."""
    functions = []
    for function in choice.functions:
        if not is_enforced(function, choice):
            function = replace(function, parameters={"type": "object"})
        functions.append(function)
    return replace(choice, functions=tuple(functions))


def _write_calls(
    choice: ToolChoice, tool_formats: Sequence[CallWriter], allows_text: bool
) -> tuple[int, Fragment]:
    """Returns the index of the first format that can write the calls, and its grammar."""
    for index, tool_format in enumerate(tool_formats):
        try:
            return index, tool_format.grammar(choice, allows_text)
        except UnwritableError:
            continue
    raise UnwritableError


def _start_rules(
    reasoning: ReasoningState, tags: ReasoningFormat, answer_prefix: str
) -> dict[str, str]:
    """Returns the rules that lead to `answer`, through any reasoning."""
    plain = f"{literal(answer_prefix)} answer" if answer_prefix else "answer"
    if reasoning == "never":
        return {"start": plain}
    start = f"thought {literal(tags.gap)} answer"
    if reasoning == "maybe":
        start = f"{literal(tags.start)} {start} | {plain}"
    return {"thought[lazy]": f"{ANY} {literal(tags.end)}", "start": start}


def _constrained(constraint: Constraint) -> str:
    from llguidance import regex_to_lark

    if constraint.kind == "json":
        return json_rule(prepare(constraint.value))
    if constraint.kind == "regex":
        return f"/{regex_to_lark(constraint.value, 'd')}/"
    if constraint.kind == "grammar":
        return f"%lark {{\n{_as_lark(constraint)}\n}}"
    # The choices form one lexeme, so that one may be a prefix of another.
    spelled = ("".join(f"\\x{{{ord(c):x}}}" for c in choice) for choice in constraint.value)
    return f"/({'|'.join(spelled)})/"


def _as_lark(constraint: Constraint) -> str:
    """Returns a caller's grammar as Lark. It may also be GBNF, as for vLLM and llama.cpp."""
    from llguidance.gbnf_to_lark import any_to_lark

    try:
        return any_to_lark(constraint.value)
    except Exception as error:
        raise RequestError(
            f"is neither Lark with a start rule nor GBNF with a root ({brief(error)}).",
            param=constraint.param,
            code="invalid_grammar",
        ) from None
