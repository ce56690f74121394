"""Readies a JSON schema for the compiler. Whatever the result allows, the original does."""

from collections.abc import Callable, Mapping
from typing import Any

# Fixed spacing, as a small model that may write blanks can do so for ever.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# JSON Schema takes any other format for a remark. The model still sees it.
_FORMATS = {
    *("date-time", "date", "time", "duration"),
    *("email", "hostname", "ipv4", "ipv6", "uuid", "uri"),
}
_HOLD_NAMED = ("properties", "patternProperties", "$defs", "definitions")
_HOLD_PLAIN = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf")
_OPENINGS = {"additionalProperties", "patternProperties", "minProperties"}
# These rule nothing out, but the compiler does not know them.
_IDLE = [("uniqueItems", False), ("propertyNames", {"type": "string"})]

Schema = dict[str, Any]


def prepare(schema: Mapping[str, Any]) -> Schema:
    tidied = _walk(dict(schema), _tidy)
    # Where schemas combine, one may require a property that another does not list. A reference
    # from there could lead anywhere.
    combined = filter(_is_combined, _nodes(tidied))
    if not any("$ref" in inner for node in combined for inner in _nodes(node)):
        tidied = _walk(tidied, _closed, is_kept=_is_combined)
    return dict(tidied) | {"x-guidance": _LAYOUT}


def _tidy(node: Schema) -> Schema:
    if isinstance(node.get("format"), str) and node["format"] not in _FORMATS:
        del node["format"]
    if node.pop("nullable", None) is True and isinstance(node.get("type"), str):  # OpenAPI's
        node["type"] = [node["type"], "null"]
    return {key: value for key, value in node.items() if (key, value) not in _IDLE}


def _is_combined(node: Schema) -> bool:
    branches = node.keys() & {"anyOf", "oneOf", "allOf", "$ref"}
    has_own = node.keys() & {"properties", "required", *_OPENINGS}
    several = len(branches) + bool(has_own) > 1
    return several or (isinstance(parts := node.get("allOf"), list) and len(parts) > 1)


def property_names(schema: Mapping[str, Any]) -> set[str]:
    listed = (node.get("properties") for node in _nodes(schema))
    return {name for names in listed if isinstance(names, dict) for name in names}


def _nodes(schema: Mapping[str, Any]) -> list[Schema]:
    nodes: list[Schema] = []

    def note(node: Schema) -> Schema:
        nodes.append(node)
        return node

    _walk(dict(schema), note)
    return nodes


def _closed(node: Schema) -> Schema:
    """Listed properties only, or a model that has said all there is goes on inventing more."""
    listed, required = node.get("properties"), node.get("required", [])
    if not isinstance(listed, dict) or not isinstance(required, list) or node.keys() & _OPENINGS:
        return node
    is_covered = all(isinstance(name, str) and name in listed for name in required)
    return {"type": "object"} | node | {"additionalProperties": False} if is_covered else node


def _walk(
    node: Any,
    change: Callable[[Schema], Schema],
    is_kept: Callable[[Schema], bool] = lambda _: False,
) -> Any:
    """A copy, with `change` applied to each schema in it. What is malformed is left to fail."""
    if isinstance(node, list):
        return [_walk(item, change, is_kept) for item in node]
    if not isinstance(node, dict) or is_kept(node):
        return node
    node = dict(node)
    for key in node.keys() & _HOLD_PLAIN:
        node[key] = _walk(node[key], change, is_kept)
    for key in node.keys() & _HOLD_NAMED:
        if isinstance(node[key], dict):
            node[key] = {name: _walk(item, change, is_kept) for name, item in node[key].items()}
    return change(node)
