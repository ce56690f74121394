"""Helps to write the grammar of a call's arguments, for formats that do not spell them as JSON.

Whatever such a grammar allows must be parsed into arguments that fit the schema. Numbers, and any
other value that a format spells as JSON, are left to llguidance.
"""

import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from foveal.errors import RequestError
from foveal.grammar.lark import ANY, json_rule, literal, repeats
from foveal.grammar.schema import Schema, extract, prepare
from foveal.protocol.schema import ANNOTATIONS, json_types
from foveal.protocol.tools import Function

_MAX_CHARS = 8_000_000  # of one function's rules, where each value repeats the schemas it refers to
TYPE_KEYWORDS = {
    "string": {"minLength", "maxLength", "pattern", "format"},
    "number": {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"},
    "array": {"items", "minItems", "maxItems"},
    "object": {"properties", "required", "additionalProperties"},
}
_ALL_TYPE_KEYWORDS = set[str]().union(*TYPE_KEYWORDS.values())
_PLAIN_KEYWORDS = ANNOTATIONS | _ALL_TYPE_KEYWORDS | {"type"}
SCALARS = {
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


@dataclass(frozen=True)
class Property:
    name: str
    schema: Any
    is_required: bool


class ArgumentWriter:
    """Collects the `rules` of one function's arguments. Each name begins with `prefix`."""

    def __init__(self, function: Function, prefix: str) -> None:
        self.rules: dict[str, str] = {}
        self.root = prepare(function.parameters)
        self.prefix = prefix
        self._param = function.param
        self._names: dict[tuple[str, bool], str] = {}
        self._num_chars = 0

    def add_rule(self, body: str, is_lexeme: bool = False) -> str:
        """Returns the name of a rule with this body, which is added if there is none."""
        name = self._names.get((body, is_lexeme))
        if not name:
            name = f"{self.prefix}_{len(self._names)}"
            if is_lexeme:
                name = name.upper()
            self._names[body, is_lexeme] = name
            self.rules[name] = body
        self._num_chars += len(body)
        if self._num_chars > _MAX_CHARS:
            raise RequestError(
                "is too large to compile. Simplify it.", param=self._param, code="invalid_grammar"
            )
        return name

    def add_json_rule(self, node: Any) -> str:
        """Returns the name of a rule that spells a part of the schema as JSON."""
        return self.add_rule(json_rule(extract(node, self.root)))


def read_properties(node: Schema, bad_name: str) -> list[Property]:
    """Returns an object's listed and required properties. No name may match `bad_name`."""
    listed = node.get("properties", {})
    required = node.get("required", [])
    if not (isinstance(listed, dict) and isinstance(required, list)):
        raise UnwritableError
    if any(not isinstance(name, str) or re.search(bad_name, name) for name in [*listed, *required]):
        raise UnwritableError
    others = node.get("additionalProperties", True)
    schemas = listed | {name: others for name in required if name not in listed}
    if any(schema is False for schema in schemas.values()):
        raise UnwritableError
    required_names = set(required)
    return [Property(name, schema, name in required_names) for name, schema in schemas.items()]


def check_plain(node: Any) -> Schema:
    """Returns a schema that has only a type's own keywords, and raises for any other."""
    node = {} if node is True else node
    if not isinstance(node, dict) or not json_types(node):
        raise UnwritableError
    if any(key not in _PLAIN_KEYWORDS and not key.startswith("x-") for key in node):
        raise UnwritableError
    return node


def read_constants(node: Any) -> list[Any] | None:
    """Returns the values that a schema lists, if it has an enum or a const."""
    if not isinstance(node, dict) or not node.keys() & {"enum", "const"}:
        return None
    values = node["enum"] if "enum" in node else [node["const"]]
    rest = {key: item for key, item in node.items() if key not in ("enum", "const")}
    if not isinstance(values, list) or check_plain(rest).keys() & _ALL_TYPE_KEYWORDS:
        raise UnwritableError
    values = [value for value in values if json_types({"const": value}) <= json_types(rest)]
    if not values or {"enum", "const"} <= node.keys():
        raise UnwritableError
    return values


def read_bounds(node: Schema, low: str, high: str) -> tuple[int, int | None]:
    """Returns the counts under two keywords, such as minItems and maxItems."""
    least = node.get(low, 0)
    most = node.get(high)
    if type(least) is not int or least < 0:
        raise UnwritableError
    if most is not None and (type(most) is not int or most < least):
        raise UnwritableError
    return least, most


def string_lexeme(node: Schema, forbidden: Collection[str]) -> str:
    """Returns a lexeme's body for a string's own characters, which nothing escapes."""
    from llguidance import regex_to_lark

    least, most = read_bounds(node, "minLength", "maxLength")
    terms = [_without(forbidden)]
    if least or most is not None:
        terms.append(f"/(?s:.{repeats(least, most)})/")
    if "format" in node:
        if str(node["format"]) not in _FORMATS:
            raise UnwritableError
        terms.append(f"/{regex_to_lark(_FORMATS[node['format']], '')}/")
    if "pattern" in node:
        pattern = node["pattern"]
        if not isinstance(pattern, str):
            raise UnwritableError
        # A pattern may match anywhere, unless it has an anchor for that side.
        before = "" if "^" in pattern.replace("[^", "") else ANY
        after = "" if "$" in pattern else ANY
        regex = regex_to_lark(f"(?:{pattern})", "dw")
        terms.append(f"({before} /{regex}/ {after})")
    return f"({' & '.join(terms)})"


def unlisted_name(any_name: str, properties: Collection[Property]) -> str:
    """Returns a lexeme's body for a name that fits `any_name`, and is none of the properties'."""
    if not properties:
        return any_name
    listed = " | ".join(literal(prop.name) for prop in properties)
    return f"({any_name} & ~({listed}))"


def _without(tags: Collection[str]) -> str:
    """Returns a regex for text that holds none of the tags, each of which has one `<`, first.

    A negation would be simpler, but together with a length limit it exhausts llguidance's lexer.
    """

    def not_beginning(words: list[str]) -> str:
        firsts = {word[0]: f"\\x{ord(word[0]):02x}" for word in words}
        options = [f"[^<{''.join(firsts.values())}][^<]*"]
        for first, spelled in firsts.items():
            rests = [word[1:] for word in words if word[0] == first]
            if all(rests):
                options.append(spelled + not_beginning(rests))
        return f"({'|'.join(options)})?"

    return f"/[^<]*(<{not_beginning([tag[1:] for tag in tags])})*/"
