"""Writes the grammar of a call's arguments for the formats that do not spell them as JSON.

Whatever a grammar here allows is parsed into arguments that fit the schema. Numbers, and any other
value that a format spells as JSON, are left to llguidance.
"""

import json
import re
from collections.abc import Collection, Mapping
from functools import cached_property
from typing import Any

from foveal.errors import RequestError
from foveal.grammar.schema import Schema, extract, prepare
from foveal.protocol.markers import GEMMA_QUOTE
from foveal.protocol.schema import ANNOTATIONS, JSON_TYPES, alternatives, json_types, resolve

_MAX_CHARS = 8_000_000  # of one function's rules, where each value repeats the schemas it refers to
ANY = "/(?s:.*)/"
_KEYWORDS = {
    "string": {"minLength", "maxLength", "pattern", "format"},
    "number": {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"},
    "array": {"items", "minItems", "maxItems"},
    "object": {"properties", "required", "additionalProperties"},
}
_PLAIN_KEYWORDS = ANNOTATIONS.union({"type"}, *_KEYWORDS.values())
_PYTHON_WORDS = {"boolean": ["True", "False"], "null": ["None"]}  # as Jinja prints these values
_SCALARS = {
    "null": "/null|None/",
    "boolean": "/true|false|True|False/",
    "integer": "/-?(0|[1-9][0-9]{0,17})/",
    "number": r"/-?(0|[1-9][0-9]{0,17})(\.[0-9]{1,17})?/",
}
_DATE = (
    "([0-9]{4}-((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
    "|([0-9]{2}(0[48]|[2468][048]|[13579][26])|([02468][048]|[13579][26])00)-02-29)"
)
_CLOCK = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](\.[0-9]+)?(Z|[+-]{_CLOCK})"
_BYTE = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_LABEL = "[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_URI_CHAR = "([a-zA-Z0-9._~!$&'()*+,;=:@/?-]|%[0-9a-fA-F]{2})"
_AUTHORITY = "//([a-zA-Z0-9._~:-]+@)?[a-zA-Z0-9._~-]*(:[0-9]+)?"
_PATH = f"([a-zA-Z0-9._~+-]{_URI_CHAR}*)"
# llguidance has these for JSON strings only.
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "uuid": "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
    "ipv4": rf"{_BYTE}(\.{_BYTE}){{3}}",
    "email": rf"[a-zA-Z0-9_%+-]+(\.[a-zA-Z0-9_%+-]+)*@{_LABEL}(\.{_LABEL})+",
    "uri": rf"[a-zA-Z][a-zA-Z0-9+.-]*:({_AUTHORITY}([/?]{_URI_CHAR}*)?|/?{_PATH}?)(#{_URI_CHAR}*)?",
}


class UnwritableError(Exception):
    """The format cannot be held to this schema, so the value has to be written as JSON."""


def literal(text: str) -> str:
    return json.dumps(text)


def json_rule(schema: Mapping[str, Any]) -> str:
    """Returns a rule's body for a schema that is already prepared."""
    return f"%json {json.dumps(schema, ensure_ascii=False)}"


def _without(tags: Collection[str]) -> str:
    """Returns a regex for text that holds none of the tags, each of which has one `<`, first.

    A negation would be simpler, but together with a length limit it exhausts llguidance's lexer.
    """

    def not_beginning(words: list[str]) -> str:
        firsts = {word[0]: f"\\x{ord(word[0]):02x}" for word in words}
        options = [f"[^<{''.join(firsts.values())}][^<]*"]
        for first, spelled in firsts.items():
            if all(rests := [word[1:] for word in words if word[0] == first]):
                options.append(spelled + not_beginning(rests))
        return f"({'|'.join(options)})?"

    return f"/[^<]*(<{not_beginning([tag[1:] for tag in tags])})*/"


class _Writer:
    """Collects the `rules` of one function's arguments. Each name begins with `prefix`."""

    def __init__(self, prefix: str, schema: Mapping[str, Any], param: str) -> None:
        self.rules: dict[str, str] = {}
        self._prefix, self._root, self._param = prefix, prepare(schema), param
        self._names: dict[tuple[str, bool], str] = {}
        self._num_chars = 0

    def _rule(self, body: str, is_lexeme: bool = False) -> str:
        if not (name := self._names.get((body, is_lexeme))):
            name = f"{self._prefix}_{len(self._names)}"
            name = self._names[body, is_lexeme] = name.upper() if is_lexeme else name
            self.rules[name] = body
        self._num_chars += len(body)
        if self._num_chars > _MAX_CHARS:
            raise RequestError(
                "is too large to compile. Simplify it.", param=self._param, code="invalid_grammar"
            )
        return name

    def _json(self, node: Any) -> str:
        return self._rule(json_rule(extract(node, self._root)))

    def _properties(self, node: Schema, bad_key: str) -> tuple[list[tuple[str, Any, bool]], Any]:
        """Returns each property's name, schema and whether it is required, and others' schema."""
        listed, required = node.get("properties", {}), node.get("required", [])
        others = node.get("additionalProperties", True)
        if not (isinstance(listed, dict) and isinstance(required, list)):
            raise UnwritableError
        if not all(isinstance(k, str) and not re.search(bad_key, k) for k in [*listed, *required]):
            raise UnwritableError
        schemas, needed = listed | {k: others for k in required if k not in listed}, set(required)
        if any(schema is False for schema in schemas.values()):
            raise UnwritableError
        return [(key, schema, key in needed) for key, schema in schemas.items()], others


def _check_plain(node: Any) -> Schema:
    """Returns a schema that has only a type's own keywords, and raises for any other."""
    node = {} if node is True else node
    if not isinstance(node, dict) or not json_types(node):
        raise UnwritableError
    if any(key not in _PLAIN_KEYWORDS and not key.startswith("x-") for key in node):
        raise UnwritableError
    return node


def _constants(node: Any) -> list[Any] | None:
    """Returns the values that a schema lists, if it has an enum or a const."""
    if not isinstance(node, dict) or not node.keys() & {"enum", "const"}:
        return None
    values = node["enum"] if "enum" in node else [node["const"]]
    rest = {key: item for key, item in node.items() if key not in ("enum", "const")}
    if not isinstance(values, list) or _check_plain(rest).keys() & set().union(*_KEYWORDS.values()):
        raise UnwritableError
    values = [value for value in values if json_types({"const": value}) <= json_types(rest)]
    if not values or {"enum", "const"} <= node.keys():
        raise UnwritableError
    return values


def _bounds(node: Schema, low: str, high: str) -> tuple[int, int | None]:
    least, most = node.get(low, 0), node.get(high)
    if not (type(least) is int and least >= 0 and (most is None or type(most) is int)):
        raise UnwritableError
    if most is not None and most < least:
        raise UnwritableError
    return least, most


def _string(node: Schema, forbidden: Collection[str]) -> str:
    """Returns a lexeme's body for a string's own characters, which nothing escapes."""
    from llguidance import regex_to_lark

    least, most = _bounds(node, "minLength", "maxLength")
    terms = [_without(forbidden)]
    if least or most is not None:
        terms.append(f"/(?s:.{{{least},{'' if most is None else most}}})/")
    if "format" in node:
        if str(node["format"]) not in _FORMATS:
            raise UnwritableError
        terms.append(f"/{regex_to_lark(_FORMATS[node['format']], '')}/")
    if "pattern" in node:
        if not isinstance(pattern := node["pattern"], str):
            raise UnwritableError
        # A pattern may match anywhere, unless it has an anchor for that side.
        before, after = (ANY * (end not in pattern.replace("[^", "")) for end in "^$")
        terms.append(f"({before} /{regex_to_lark(f'(?:{pattern})', 'dw')}/ {after})")
    return f"({' & '.join(terms)})"


def _unlisted(key: str, listed: Collection[str]) -> str:
    return f"({key} & ~({' | '.join(map(literal, listed))}))" if listed else key


class XmlWriter(_Writer):
    """Writes Qwen3.5's `<parameter=name>` elements, which hold a bare string or else JSON."""

    _END = literal("\n</parameter>\n")
    _FORBIDDEN = ("</parameter>", "</tool_call>")

    def write(self) -> str:
        """Returns a rule's body, or raises UnwritableError."""
        listed, others = self._properties(_check_plain(self._root), r"[>\n]|^\Z")
        elements = []
        for key, schema, needed in listed:
            opening = literal(f"<parameter={key}>\n")
            elements.append(f"({opening} {self._value(schema)})" + "?" * (not needed))
        if others is not False:
            name = _unlisted(r"/[^<>\n]+/", [key for key, _, _ in listed])
            opening = self._rule(rf'"<parameter=" {name} ">\n"', is_lexeme=True)
            elements.append(f"({opening} {self._value(others)})*")
        return " ".join(elements) or '""'

    def _value(self, node: Any) -> str:
        leaves = alternatives(node, self._root)
        if any("string" in json_types(leaf) for leaf in leaves):
            # The end tag is in the lexeme, since the lexer would take its start for more text.
            texts = " | ".join(map(self._text, self._check_exact(node)))
            return self._rule(f"({texts}) {self._END}", is_lexeme=True)
        words = [literal(word) for leaf in leaves for word in _python_words(leaf)]
        if not alternatives(node, self._root, exact=True):
            words = []
        return f"({' | '.join([self._json(node), *words])}) {self._END}"

    def _check_exact(self, node: Any) -> list[Any]:
        if not (leaves := alternatives(node, self._root, exact=True)):
            raise UnwritableError
        has_free_text = any("string" in json_types(one) and not _constants(one) for one in leaves)
        # A string that looks like a value of another allowed type is read as one, so that type
        # must not have limits of its own.
        for leaf in leaves:
            for kind in json_types(leaf) - {"string"}:
                limits = _KEYWORDS.get(kind.replace("integer", "number"), set()) & leaf.keys()
                if limits or (kind != "null" and _constants(leaf) and has_free_text):
                    raise UnwritableError
        return leaves

    def _text(self, leaf: Any) -> str:
        if values := _constants(leaf):
            texts = [v if isinstance(v, str) else json.dumps(v, ensure_ascii=False) for v in values]
            if any(tag in text for text in texts for tag in self._FORBIDDEN):
                raise UnwritableError
            return " | ".join(map(literal, texts + ["None"] * (None in values)))
        kinds = json_types(leaf := _check_plain(leaf))
        if not kinds <= {"string", *_SCALARS} and kinds != JSON_TYPES:
            raise UnwritableError
        options = [_SCALARS[kind] for kind in sorted(kinds & _SCALARS.keys())]
        return " | ".join(options + [_string(leaf, self._FORBIDDEN)] * ("string" in kinds))


def _python_words(leaf: Any) -> list[str]:
    if not isinstance(leaf, dict) or leaf.keys() - ANNOTATIONS - {"type"}:
        return []
    return [word for kind in sorted(json_types(leaf)) for word in _PYTHON_WORDS.get(kind, ())]


class GemmaWriter(_Writer):
    """Writes Gemma 4's objects: keys are bare and sorted, and a special token quotes strings.

    Its parser takes JSON too, so that is written for any value that this cannot express.
    """

    _QUOTE = literal(GEMMA_QUOTE)
    _FORBIDDEN = (GEMMA_QUOTE, "<tool_call|>")
    _BAD_KEY = r"""[][{}<>:,"\n]|^\s|\s\Z|^\Z"""
    _KEY = r"/[^\[\]{}<>:,\x22\s]+/"

    def __init__(self, prefix: str, schema: Mapping[str, Any], param: str) -> None:
        super().__init__(prefix, schema, param)
        self._references: dict[str, str] = {}  # the rule of each `$ref`
        self._unwritten: list[tuple[str, Any]] = []

    def write(self) -> str:
        """Returns a rule's body."""
        body = self._value(self._root)
        while self._unwritten:  # not by recursion, since a chain of references can be long
            name, node = self._unwritten.pop()
            self.rules[name] = self._value(node)
        return body

    @cached_property
    def _anything(self) -> str:
        self._unwritten.append((name := f"{self._prefix}_any", {}))
        return name

    def _child(self, node: Any) -> str:
        return self._anything if node is True or node == {} else self._rule(self._value(node))

    def _value(self, node: Any) -> str:
        try:
            return self._spell(node)
        except UnwritableError:
            return self._json(node)

    def _spell(self, node: Any) -> str:
        keywords = node.keys() - ANNOTATIONS if isinstance(node, dict) else set()
        if keywords == {"$ref"}:
            return self._reference(node["$ref"])
        if keywords == {"allOf"} and isinstance(node["allOf"], list) and len(node["allOf"]) == 1:
            return self._child(node["allOf"][0])
        if keywords == {"anyOf"} and isinstance(node["anyOf"], list) and node["anyOf"]:
            return " | ".join(map(self._child, node["anyOf"]))
        if values := _constants(node):
            return " | ".join(map(self._constant, values))
        kinds = json_types(node := _check_plain(node))
        options = [_SCALARS["null"]] * ("null" in kinds) + ['"true" | "false"'] * (
            "boolean" in kinds
        )
        if numbers := sorted(kinds & {"integer", "number"}):
            limits = {key: node[key] for key in node if key in _KEYWORDS["number"]}
            options.append(self._json({"type": numbers[-1], **limits}))
        if "string" in kinds:
            body = f"{self._QUOTE} {_string(node, self._FORBIDDEN)} {self._QUOTE}"
            options.append(self._rule(body, is_lexeme=True))
        if "array" in kinds:
            options.append(self._array(node))
        if "object" in kinds:
            options.append(self._object(node))
        return " | ".join(options)

    def _reference(self, pointer: Any) -> str:
        if (target := resolve(pointer, self._root)) is None:
            raise UnwritableError
        if pointer not in self._references:
            self._references[pointer] = f"{self._prefix}_ref_{len(self._references)}"
            self._unwritten.append((self._references[pointer], target))
        return self._references[pointer]

    def _constant(self, value: Any) -> str:
        if isinstance(value, dict | list):
            raise UnwritableError
        if not isinstance(value, str):
            return _SCALARS["null"] if value is None else literal(json.dumps(value))
        if any(tag in value for tag in self._FORBIDDEN):
            raise UnwritableError
        return literal(GEMMA_QUOTE + value + GEMMA_QUOTE)

    def _array(self, node: Schema) -> str:
        least, most = _bounds(node, "minItems", "maxItems")
        if most == 0:
            return '"[" "]"'
        item = self._child(node.get("items", True))
        count = f"{{{max(least - 1, 0)},{'' if most is None else most - 1}}}"
        rest = "" if most == 1 else f' ("," {item}){count}'
        return f'"[" ({item}{rest}){"?" * (least == 0)} "]"'

    def _object(self, node: Schema) -> str:
        listed, others = self._properties(node, self._BAD_KEY)
        # From the last property back: what may remain before any is written, and after one is.
        first = later = '""'
        if others is not False:
            key = _unlisted(self._KEY, [name for name, _, _ in listed])
            pair = f"{self._rule(key + ' ' + literal(':'), is_lexeme=True)} {self._child(others)}"
            later = self._rule(f'("," {pair})*')
            first = self._rule(f"({pair} {later})?")
        for name, schema, needed in sorted(listed, key=lambda p: p[0].lower(), reverse=True):
            pair = f"{literal(name + ':')} {self._child(schema)}"
            first = self._rule(f"{pair} {later}" + f" | {first}" * (not needed))
            later = self._rule(f'("," {pair}){"?" * (not needed)} {later}')
        return f'"{{" {first} "}}"'
