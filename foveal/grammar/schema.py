"""Rewrites a JSON schema for llguidance. Whatever the result allows, the original allows too."""

from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any

from foveal.protocol.schema import resolve

# Spacing is fixed, because a small model that may write whitespace can do so for ever.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# Other formats are annotations in JSON Schema, so they are dropped. The prompt still shows them.
_FORMATS = {
    "date-time",
    "date",
    "time",
    "duration",
    "email",
    "hostname",
    "ipv4",
    "ipv6",
    "uuid",
    "uri",
}
_DEFINITIONS = ("$defs", "definitions")
_HOLD_NAMED = ("properties", "patternProperties", *_DEFINITIONS)
_HOLD_PLAIN = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf")
_OPENINGS = {"additionalProperties", "patternProperties", "minProperties"}
# These allow every value, but llguidance would refuse them.
_IDLE = [("uniqueItems", False), ("propertyNames", {"type": "string"})]
_COUNTS = {
    "minLength",
    "maxLength",
    "minItems",
    "maxItems",
    "minProperties",
    "maxProperties",
    "minContains",
    "maxContains",
}

Schema = dict[str, Any]


def prepare(schema: Mapping[str, Any]) -> Schema:
    """Returns the schema as llguidance is to read it: tidied, closed, and with a fixed layout."""
    tidied = walk(dict(schema), _tidy)
    # Objects stay open where schemas combine, since one may require a property that another does
    # not list. A reference from there could lead anywhere, so then all of them stay open.
    combined = filter(_is_combined, _nodes(tidied))
    if not any("$ref" in inner for node in combined for inner in _nodes(node)):
        tidied = walk(tidied, _closed, is_kept=_is_combined)
    return dict(tidied) | {"x-guidance": _LAYOUT}


def extract(node: Any, root: Schema) -> Schema:
    """Returns a part of a prepared schema as a whole one, with the parts that it refers to."""
    names: dict[str, str] = {}
    pointers: list[str] = []

    def relink(inner: Schema) -> Schema:
        dropped = (*_DEFINITIONS, "x-guidance")
        inner = {key: value for key, value in inner.items() if key not in dropped}
        pointer = inner.get("$ref", "")
        if resolve(pointer, root) is None:
            return inner
        if pointer not in names:
            names[pointer] = f"d{len(names)}"
            pointers.append(pointer)
        return inner | {"$ref": f"#/$defs/{names[pointer]}"}

    whole = walk(node, relink, skipped=_DEFINITIONS)
    parts = {  # `pointers` grows meanwhile
        names[pointer]: walk(resolve(pointer, root), relink, skipped=_DEFINITIONS)
        for pointer in pointers
    }
    return {"anyOf": [whole], "$defs": parts, "x-guidance": _LAYOUT}


def whole_counts(node: Schema) -> dict[str, int]:
    """Returns a schema's own bounds that are written like 40.0, which JSON Schema takes for 40."""
    return {
        key: int(value)
        for key, value in node.items()
        if key in _COUNTS and isinstance(value, float) and value.is_integer()
    }


def _tidy(node: Schema) -> Schema:
    node |= whole_counts(node)
    if isinstance(node.get("format"), str) and node["format"] not in _FORMATS:
        del node["format"]
    # OpenAPI's spelling.
    if node.pop("nullable", None) is True and isinstance(node.get("type"), str):
        node["type"] = [node["type"], "null"]
    return {key: value for key, value in node.items() if (key, value) not in _IDLE}


def _is_combined(node: Schema) -> bool:
    """Says whether several schemas apply to the same value here."""
    branches = node.keys() & {"anyOf", "oneOf", "allOf", "$ref"}
    has_properties = node.keys() & {"properties", "required", *_OPENINGS}
    if len(branches) > 1 or (branches and has_properties):
        return True
    parts = node.get("allOf")
    return isinstance(parts, list) and len(parts) > 1


def property_names(schema: Mapping[str, Any]) -> set[str]:
    listed = (node.get("properties") for node in _nodes(schema))
    return {name for names in listed if isinstance(names, dict) for name in names}


def _nodes(schema: Mapping[str, Any]) -> list[Schema]:
    nodes: list[Schema] = []

    def note(node: Schema) -> Schema:
        nodes.append(node)
        return node

    walk(dict(schema), note)
    return nodes


def _closed(node: Schema) -> Schema:
    """Forbids unlisted properties, which a model would otherwise keep inventing."""
    listed = node.get("properties")
    required = node.get("required", [])
    if not isinstance(listed, dict) or not isinstance(required, list) or node.keys() & _OPENINGS:
        return node
    is_covered = all(isinstance(name, str) and name in listed for name in required)
    return {"type": "object"} | node | {"additionalProperties": False} if is_covered else node


def walk(
    node: Any,
    change: Callable[[Schema], Schema],
    is_kept: Callable[[Schema], bool] = lambda _: False,
    skipped: Collection[str] = (),
) -> Any:
    """Returns a copy with `change` applied to each subschema. Malformed parts are left to fail."""
    inner = partial(walk, change=change, is_kept=is_kept, skipped=skipped)
    if isinstance(node, list):
        return [inner(item) for item in node]
    if not isinstance(node, dict) or is_kept(node):
        return node
    node = dict(node)
    for key in node.keys() & _HOLD_PLAIN:
        node[key] = inner(node[key])
    for key in node.keys() & _HOLD_NAMED:
        if isinstance(node[key], dict) and key not in skipped:
            node[key] = {name: inner(item) for name, item in node[key].items()}
    return change(node)
