"""Qwen3.5's calls: `<function=go>` and `<parameter=x>` elements, in Hermes's tags."""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from foveal.grammar.arguments import (
    SCALARS,
    TYPE_KEYWORDS,
    ArgumentWriter,
    UnwritableError,
    check_plain,
    read_constants,
    read_properties,
    string_lexeme,
    unlisted_name,
)
from foveal.grammar.lark import Fragment, group, literal
from foveal.protocol.chat import Message
from foveal.protocol.schema import ANNOTATIONS, JSON_TYPES, alternatives, json_types
from foveal.protocol.tools import Function
from foveal.tool_formats.delimited import DelimitedFormat
from foveal.tool_formats.parsing.answer import Answer
from foveal.tool_formats.parsing.json_calls import read_call_object
from foveal.tool_formats.parsing.stream import (
    Reading,
    TextStream,
)
from foveal.tool_formats.parsing.xml_calls import read_xml_call

_VALUE_END = literal("\n</parameter>\n")
_FORBIDDEN = ("</parameter>", "</tool_call>")  # in a string
_BAD_NAME = r"[>\n]|^\Z"
_PYTHON_WORDS = {"boolean": ["True", "False"], "null": ["None"]}  # as Jinja prints these values


class QwenXmlFormat(DelimitedFormat):
    parser_name = "xml"
    start = "<tool_call>"
    opening = "\n"
    before_name = "<function="
    after_name = ">\n"
    tail = "</function>\n</tool_call>"
    separator = "\n<tool_call>\n"
    end = "</tool_call>"
    sample_arguments = "<parameter=x>"

    @classmethod
    def render_past(cls, message: Message) -> list[Message]:
        """Shows the text of a call that was cut as one argument, since the template lists each."""
        calls = []
        for call in message.tool_calls:
            is_object = isinstance(call.arguments, Mapping)
            calls.append(
                call if is_object else replace(call, arguments={"unparsed": call.arguments})
            )
        return [replace(message, tool_calls=tuple(calls))]

    def arguments_grammar(self, function: Function, prefix: str) -> Fragment:
        return _XmlWriter(function, prefix).write()

    def read_calls(self, stream: TextStream, answer: Answer, is_bare: bool) -> Reading[None]:
        if (yield from stream.starts_with("{")):  # as Qwen's earlier models write it
            yield from read_call_object(stream, answer)
        else:
            yield from read_xml_call(stream, answer)
        yield from stream.expect_unless_over(self.end)
        answer.end_call()


class _XmlWriter(ArgumentWriter):
    """Writes the grammar of the `<parameter=name>` elements, which hold a bare string or JSON."""

    def write(self) -> Fragment:
        """Raises UnwritableError if any value cannot be held to its schema."""
        properties = read_properties(check_plain(self.root), _BAD_NAME)
        elements = []
        for prop in properties:
            opening = literal(f"<parameter={prop.name}>\n")
            elements.append(group(f"{opening} {self._value(prop.schema)}", prop.is_required))
        others = self.root.get("additionalProperties", True)
        if others is not False:
            name = unlisted_name(r"/[^<>\n]+/", properties)
            opening = self.add_rule(rf'"<parameter=" {name} ">\n"', is_lexeme=True)
            elements.append(f"({opening} {self._value(others)})*")
        return Fragment(" ".join(elements) or '""', self.rules)

    def _value(self, node: Any) -> str:
        leaves = alternatives(node, self.root)
        exact_leaves = alternatives(node, self.root, exact=True)
        if any("string" in json_types(leaf) for leaf in leaves):
            _check_unambiguous(exact_leaves)
            texts = " | ".join(map(_text, exact_leaves))
            # The end tag is in the lexeme, since the lexer would take its start for more text.
            return self.add_rule(f"({texts}) {_VALUE_END}", is_lexeme=True)
        options = [self.add_json_rule(node)]
        options += [literal(word) for leaf in exact_leaves for word in _python_words(leaf)]
        return f"({' | '.join(options)}) {_VALUE_END}"


def _check_unambiguous(leaves: list[Any]) -> None:
    """Raises unless every bare text that the leaves allow is parsed into a value that they allow.

    A string that looks like a value of another allowed type is read as one, so that type must not
    have limits of its own.
    """
    if not leaves:
        raise UnwritableError
    has_free_text = any(
        "string" in json_types(leaf) and not read_constants(leaf) for leaf in leaves
    )
    for leaf in leaves:
        for kind in json_types(leaf) - {"string"}:
            keywords = TYPE_KEYWORDS.get("number" if kind == "integer" else kind, set())
            if keywords & leaf.keys():
                raise UnwritableError
            if kind != "null" and read_constants(leaf) and has_free_text:
                raise UnwritableError


def _text(leaf: Any) -> str:
    """Returns a lexeme's body for a value that is written bare."""
    values = read_constants(leaf)
    if values:
        return _constant_texts(values)
    leaf = check_plain(leaf)
    kinds = json_types(leaf)
    if not kinds <= {"string", *SCALARS} and kinds != JSON_TYPES:
        raise UnwritableError
    options = [SCALARS[kind] for kind in sorted(kinds & SCALARS.keys())]
    if "string" in kinds:
        options.append(string_lexeme(leaf, _FORBIDDEN))
    return " | ".join(options)


def _constant_texts(values: list[Any]) -> str:
    texts = [
        value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        for value in values
    ]
    if any(tag in text for text in texts for tag in _FORBIDDEN):
        raise UnwritableError
    if None in values:
        texts.append("None")
    return " | ".join(map(literal, texts))


def _python_words(leaf: Any) -> list[str]:
    if not isinstance(leaf, dict) or leaf.keys() - ANNOTATIONS - {"type"}:
        return []
    return [word for kind in sorted(json_types(leaf)) for word in _PYTHON_WORDS.get(kind, ())]
