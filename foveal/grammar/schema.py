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

Schema = dict[str, Any]


def prepare(schema: Mapping[str, Any]) -> Schema:
    is_combined = False

    def tidy(node: Schema) -> Schema:
        nonlocal is_combined
        branches = node.keys() & {"anyOf", "oneOf", "allOf", "$ref"}
        has_own = node.keys() & {"properties", "required", *_OPENINGS}
        several = len(branches) + bool(has_own) > 1
        is_combined |= several or (isinstance(parts := node.get("allOf"), list) and len(parts) > 1)
        if isinstance(node.get("format"), str) and node["format"] not in _FORMATS:
            del node["format"]
        if node.pop("nullable", None) is True and isinstance(node.get("type"), str):  # OpenAPI's
            node["type"] = [node["type"], "null"]
        return node

    tidied = _walk(dict(schema), tidy)
    # Where schemas combine, one may require a property that another does not list.
    return dict(tidied if is_combined else _walk(tidied, _closed)) | {"x-guidance": _LAYOUT}


def property_names(schema: Mapping[str, Any]) -> set[str]:
    names: set[str] = set()

    def note(node: Schema) -> Schema:
        if isinstance(node.get("properties"), dict):
            names.update(node["properties"])
        return node

    _walk(dict(schema), note)
    return names


def _closed(node: Schema) -> Schema:
    """Listed properties only, or a model that has said all there is goes on inventing more."""
    listed, required = node.get("properties"), node.get("required", [])
    if not isinstance(listed, dict) or not isinstance(required, list) or node.keys() & _OPENINGS:
        return node
    is_covered = all(isinstance(name, str) and name in listed for name in required)
    return {"type": "object"} | node | {"additionalProperties": False} if is_covered else node


def _walk(node: Any, change: Callable[[Schema], Schema]) -> Any:
    """A copy, with `change` applied to each schema in it. What is malformed is left to fail."""
    if isinstance(node, list):
        return [_walk(item, change) for item in node]
    if not isinstance(node, dict):
        return node
    node = dict(node)
    for key in node.keys() & _HOLD_PLAIN:
        node[key] = _walk(node[key], change)
    for key in node.keys() & _HOLD_NAMED:
        if isinstance(node[key], dict):
            node[key] = {name: _walk(item, change) for name, item in node[key].items()}
    return change(node)
