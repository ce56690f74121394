"""Writes the grammar of a whole answer: its reasoning, and then its text or its tool calls."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from foveal.errors import RequestError, brief
from foveal.grammar.arguments import (
    ANY,
    GemmaWriter,
    UnwritableError,
    XmlWriter,
    json_rule,
    literal,
)
from foveal.grammar.schema import prepare
from foveal.protocol.constraint import Constraint
from foveal.protocol.markers import HERMES, THINK, CallFormat, ReasoningFormat
from foveal.protocol.tools import SHORT_CALL_ID, Function, ToolChoice, needs_grammar

ReasoningState = Literal["never", "maybe", "begun"]


@dataclass(frozen=True)
class Grammar:
    lark: str
    # A separate grammar for each constraint, by its field's name, to find which one is at fault.
    parts: dict[str, str]
    call_format: CallFormat


def write_grammar(
    constraint: Constraint | None,
    tool_choice: ToolChoice | None = None,
    reasoning: ReasoningState = "never",
    answer_prefix: str = "",
    call_format: CallFormat = HERMES,
    reasoning_format: ReasoningFormat = THINK,
) -> Grammar | None:
    """Returns None if nothing is constrained. `answer_prefix` is text that precedes any answer.

    Calls are in the Hermes format if `call_format` cannot be held to their schemas.
    """
    if not needs_grammar(constraint, tool_choice):
        return None
    rules, parts, answers = {}, {}, []
    if constraint:
        rules["text"] = parts[constraint.param] = _constrained(constraint)
        answers = ["text"]
    if tool_choice:
        for function in tool_choice.functions:
            parts[function.param] = json_rule(prepare(_parameters(function, tool_choice)))
        try:
            rules |= _calls(tool_choice, call_format)
        except UnwritableError:  # only from the XML format, which has Hermes's tags
            rules |= _calls(tool_choice, call_format := HERMES)
        calls = "calls" if call_format.is_start_implied else f"{literal(call_format.start)} calls"
        if tool_choice.is_required or constraint:
            answers = [calls] if tool_choice.is_required else ["text", calls]
        else:
            rules |= _prose(tool_choice, call_format)
            answers = ["(before call)* PROSE"] if call_format.end else ["before calls", "PROSE"]
            answers += ["calls"] * call_format.is_start_implied

    rules["answer"] = f"{literal(reasoning_format.answer_start)} ({' | '.join(answers)})"
    plain = f"{literal(answer_prefix)} answer" if answer_prefix else "answer"
    if reasoning == "never":
        rules["start"] = plain
    else:
        rules["thought[lazy]"] = f"{ANY} {literal(reasoning_format.end)}"
        after = f"thought {literal(reasoning_format.gap)} answer"
        either = f"{literal(reasoning_format.start)} {after} | {plain}"
        rules["start"] = after if reasoning == "begun" else either
    lark = "".join(f"{name}: {body}\n" for name, body in rules.items())
    return Grammar(lark, {param: f"start: {body}\n" for param, body in parts.items()}, call_format)


def _calls(tool_choice: ToolChoice, form: CallFormat) -> dict[str, str]:
    """Returns the rules for what follows the format's `start`: one `call`, or all the `calls`."""
    rules, functions = {}, []
    for i, function in enumerate(tool_choice.functions):
        name, schema = f"arguments_{i}", _parameters(function, tool_choice)
        if form.syntax == "json":
            rules[name] = json_rule(prepare(schema))
        else:
            writer_type = XmlWriter if form.syntax == "xml" else GemmaWriter
            writer = writer_type(name, schema, function.param)
            rules |= {name: writer.write()} | writer.rules
        functions.append(f"{literal(form.head(function.name))} {name}")
    call_id = f"""({literal(', "id": "')} /{SHORT_CALL_ID}"/)?""" if form.has_id else ""
    rules["function"] = f"({' | '.join(functions)}) {call_id} {literal(form.tail)}"
    rules["call"] = f"{literal(form.opening)} function"
    more = f"({literal(form.separator)} function)*" if form.separator else ""
    rules["calls"] = f"call {more * tool_choice.is_parallel} {literal(form.closing)}"
    return rules


def _prose(tool_choice: ToolChoice, form: CallFormat) -> dict[str, str]:
    """Returns the rules for free text, and for free text `before` a call, up to its `start`."""
    starts = form.bare_starts([function.name for function in tool_choice.functions])
    prose = f"{ANY} & ~(({' | '.join(map(literal, starts))}) {ANY})" if starts else ANY
    return {"PROSE": prose, "before[lazy]": f"PROSE {literal(form.start)}"}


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
    """Takes Lark, or the GBNF that vLLM's xgrammar and llama.cpp read."""
    from llguidance.gbnf_to_lark import any_to_lark

    try:
        return any_to_lark(constraint.value)
    except Exception as error:
        raise RequestError(
            f"is neither Lark with a start rule nor GBNF with a root ({brief(error)}).",
            param=constraint.param,
            code="invalid_grammar",
        ) from None


def _parameters(function: Function, tool_choice: ToolChoice) -> Mapping[str, Any]:
    is_held = function.is_strict or tool_choice.is_required
    return function.parameters if is_held else {"type": "object"}
