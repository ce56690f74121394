"""Writes the grammar of a whole answer: its reasoning, and then its text or its tool calls."""

import json
from dataclasses import dataclass
from typing import Literal

from foveal.grammar.schema import prepare
from foveal.protocol.constraint import Constraint
from foveal.protocol.markers import CALL_END, CALL_START, THINK_END, THINK_START
from foveal.protocol.tools import Function, ToolChoice

ReasoningState = Literal["never", "maybe", "begun"]


@dataclass(frozen=True)
class Grammar:
    lark: str
    # A separate grammar for each constraint, by its field's name, to find which one is at fault.
    parts: dict[str, str]


def write_grammar(
    constraint: Constraint | None,
    tool_choice: ToolChoice | None = None,
    reasoning: ReasoningState = "never",
    answer_prefix: str = "",
) -> Grammar | None:
    """Returns None if nothing is constrained. `answer_prefix` is text that precedes any answer."""
    is_strict = tool_choice and (
        tool_choice.is_required or any(f.is_strict for f in tool_choice.functions)
    )
    if not (constraint or is_strict):
        return None
    rules, parts, answers = {}, {}, []
    if constraint:
        rules["text"] = parts[constraint.param] = _constrained(constraint)
        answers = ["text"]
    if tool_choice:
        for i, function in enumerate(tool_choice.functions):
            rules[f"arguments_{i}"] = parts[function.param] = _arguments(function, tool_choice)
        rules["function"] = " | ".join(
            f"{_literal(_json(function.name) + ', ' + _json('arguments') + ': ')} arguments_{i}"
            for i, function in enumerate(tool_choice.functions)
        )
        opening, ending = _literal('\n{"name": '), _literal("}\n" + CALL_END)
        rules["call"] = f"{opening} function {ending}"
        start, again = _literal(CALL_START), _literal("\n" + CALL_START)
        calls = f"{start} call" + f" ({again} call)*" * tool_choice.is_parallel
        if tool_choice.is_required or constraint:
            answers = [calls] if tool_choice.is_required else ["text", calls]
        else:
            rules |= {"PROSE": "/(?s:.*)/", "before[lazy]": f"PROSE {start}"}
            answers = ["(before call)* PROSE"]

    rules["answer"] = " | ".join(answers)
    plain = f"{_literal(answer_prefix)} answer" if answer_prefix else "answer"
    if reasoning == "never":
        rules["start"] = plain
    else:
        rules["thought[lazy]"] = f"/(?s:.*)/ {_literal(THINK_END)}"
        after = 'thought "\\n\\n" answer'
        either = f"{_literal(THINK_START)} {after} | {plain}"
        rules["start"] = after if reasoning == "begun" else either
    lark = "".join(f"{name}: {body}\n" for name, body in rules.items())
    return Grammar(lark, {param: f"start: {body}\n" for param, body in parts.items()})


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _literal(text: str) -> str:
    return json.dumps(text)


def _constrained(constraint: Constraint) -> str:
    from llguidance import regex_to_lark

    if constraint.kind == "json":
        return f"%json {_json(prepare(constraint.value))}"
    if constraint.kind == "regex":
        return f"/{regex_to_lark(constraint.value, 'd')}/"
    # The choices form one lexeme, so that one may be a prefix of another.
    spelled = ("".join(f"\\x{{{ord(c):x}}}" for c in choice) for choice in constraint.value)
    return f"/({'|'.join(spelled)})/"


def _arguments(function: Function, tool_choice: ToolChoice) -> str:
    is_held = function.is_strict or tool_choice.is_required
    return f"%json {_json(prepare(function.parameters if is_held else {'type': 'object'}))}"
