"""Gemma 4's calls: `<|tool_call>call:go{x:1,note:<|"|>a<|"|>}<tool_call|>`.

Keys are bare and sorted, and a special token quotes strings.
"""

import json
from functools import cached_property
from typing import Any

from foveal.grammar.arguments import (
    SCALARS,
    TYPE_KEYWORDS,
    ArgumentWriter,
    UnwritableError,
    check_plain,
    read_bounds,
    read_constants,
    read_properties,
    string_lexeme,
    unlisted_name,
)
from foveal.grammar.lark import Fragment, group, literal, repeats
from foveal.grammar.schema import Schema
from foveal.protocol.schema import ANNOTATIONS, json_types, resolve
from foveal.protocol.tools import Function
from foveal.tool_formats.delimited import NAME, DelimitedFormat
from foveal.tool_formats.parsing.answer import Answer
from foveal.tool_formats.parsing.stream import (
    Reading,
    TextStream,
)
from foveal.tool_formats.parsing.values import ValueReader

_QUOTE = '<|"|>'
_FORBIDDEN = (_QUOTE, "<tool_call|>")  # in a string
_BAD_NAME = r"""[][{}<>:,"\n]|^\s|\s\Z|^\Z"""
_ANY_NAME = r"/[^\[\]{}<>:,\x22\s]+/"


class GemmaFormat(DelimitedFormat):
    parser_name = "gemma"
    start = "<|tool_call>"
    before_name = "call:"
    tail = "<tool_call|>"
    separator = "<|tool_call>"
    end = "<tool_call|>"
    sample_arguments = "{x:1}"

    def markers(self) -> list[str]:
        return [*super().markers(), _QUOTE]

    def arguments_grammar(self, function: Function, prefix: str) -> Fragment:
        return _GemmaWriter(function, prefix).write()

    def read_calls(self, stream: TextStream, answer: Answer, is_bare: bool) -> Reading[None]:
        values = ValueReader(stream, raw_quote=_QUOTE)

        def pass_value_of(key: str) -> Reading[None]:
            parameter = answer.find_parameter(key)
            if "string" not in parameter.kinds and (yield from values.is_at_string()):
                text = yield from values.take_string()
                answer.write_arguments(parameter.cast_to_json(text, is_quoted=True))
            else:
                yield from values.pass_value(answer.write_arguments)

        yield from stream.expect(self.before_name)
        name = yield from stream.take_run(NAME)
        yield from stream.take_blanks()
        if not (name and (yield from stream.starts_with("{"))):
            raise stream.unexpected("a function's name and a brace")
        answer.begin_call(name)
        yield from values.pass_members(answer.write_arguments, pass_value_of)
        yield from stream.expect_unless_over(self.end)
        answer.end_call()


class _GemmaWriter(ArgumentWriter):
    """Writes the grammar of Gemma 4's values.

    The parser takes JSON too, so that is written for any value that the dialect cannot express.
    """

    def __init__(self, function: Function, prefix: str) -> None:
        super().__init__(function, prefix)
        self._references: dict[str, str] = {}  # the rule of each `$ref`
        self._unwritten: list[tuple[str, Any]] = []  # rules' names, with their schemas

    def write(self) -> Fragment:
        body = self._value(self.root)
        while self._unwritten:  # not by recursion, since a chain of references can be long
            name, node = self._unwritten.pop()
            self.rules[name] = self._value(node)
        return Fragment(body, self.rules)

    @cached_property
    def _anything(self) -> str:
        name = f"{self.prefix}_any"
        self._unwritten.append((name, {}))
        return name

    def _child(self, node: Any) -> str:
        if node is True or node == {}:
            return self._anything
        return self.add_rule(self._value(node))

    def _value(self, node: Any) -> str:
        try:
            return self._spell(node)
        except UnwritableError:
            return self.add_json_rule(node)

    def _spell(self, node: Any) -> str:
        keywords = node.keys() - ANNOTATIONS if isinstance(node, dict) else set()
        if keywords == {"$ref"}:
            return self._reference(node["$ref"])
        if keywords == {"allOf"} and isinstance(node["allOf"], list) and len(node["allOf"]) == 1:
            return self._child(node["allOf"][0])
        if keywords == {"anyOf"} and isinstance(node["anyOf"], list) and node["anyOf"]:
            return " | ".join(map(self._child, node["anyOf"]))
        values = read_constants(node)
        if values:
            return " | ".join(map(_constant, values))
        return self._plain(check_plain(node))

    def _plain(self, node: Schema) -> str:
        """Returns an option for each type that the schema allows."""
        kinds = json_types(node)
        options = []
        if "null" in kinds:
            options.append(SCALARS["null"])
        if "boolean" in kinds:
            options.append('"true" | "false"')
        if kinds & {"integer", "number"}:
            kind = "number" if "number" in kinds else "integer"
            limits = {key: node[key] for key in node if key in TYPE_KEYWORDS["number"]}
            options.append(self.add_json_rule({"type": kind, **limits}))
        if "string" in kinds:
            body = f"{literal(_QUOTE)} {string_lexeme(node, _FORBIDDEN)} {literal(_QUOTE)}"
            options.append(self.add_rule(body, is_lexeme=True))
        if "array" in kinds:
            options.append(self._array(node))
        if "object" in kinds:
            options.append(self._object(node))
        return " | ".join(options)

    def _reference(self, pointer: Any) -> str:
        target = resolve(pointer, self.root)
        if target is None:
            raise UnwritableError
        if pointer not in self._references:
            name = f"{self.prefix}_ref_{len(self._references)}"
            self._references[pointer] = name
            self._unwritten.append((name, target))
        return self._references[pointer]

    def _array(self, node: Schema) -> str:
        least, most = read_bounds(node, "minItems", "maxItems")
        if most == 0:
            return '"[" "]"'
        item = self._child(node.get("items", True))
        items = item
        if most != 1:
            more = repeats(max(least - 1, 0), None if most is None else most - 1)
            items += f' ("," {item}){more}'
        return f'"[" {group(items, is_required=least > 0)} "]"'

    def _object(self, node: Schema) -> str:
        properties = read_properties(node, _BAD_NAME)
        # From the last property back: what may remain before any is written, and after one is.
        first = '""'
        later = '""'
        others = node.get("additionalProperties", True)
        if others is not False:
            key = self.add_rule(f'{unlisted_name(_ANY_NAME, properties)} ":"', is_lexeme=True)
            pair = f"{key} {self._child(others)}"
            later = self.add_rule(f'("," {pair})*')
            first = self.add_rule(f"({pair} {later})?")
        for prop in sorted(properties, key=lambda prop: prop.name.lower(), reverse=True):
            pair = f"{literal(prop.name + ':')} {self._child(prop.schema)}"
            if prop.is_required:
                first = self.add_rule(f"{pair} {later}")
                later = self.add_rule(f'("," {pair}) {later}')
            else:
                first = self.add_rule(f"{pair} {later} | {first}")
                later = self.add_rule(f'("," {pair})? {later}')
        return f'"{{" {first} "}}"'


def _constant(value: object) -> str:
    if isinstance(value, dict | list):
        raise UnwritableError
    if value is None:
        return SCALARS["null"]
    if not isinstance(value, str):
        return literal(json.dumps(value))
    if any(tag in value for tag in _FORBIDDEN):
        raise UnwritableError
    return literal(_QUOTE + value + _QUOTE)
