"""Finds the types that a JSON schema allows, through its references and combinations."""

from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

JSON_TYPES = frozenset({"null", "boolean", "integer", "number", "string", "array", "object"})
# The keywords that rule no value out.
ANNOTATIONS = frozenset(
    {"$schema", "$comment", "$defs", "definitions", "x-guidance", "discriminator"}
    | {"title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly"}
)
_NAMES = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}


def type_of(value: object) -> str:
    return _NAMES[type(value)]


def resolve(pointer: object, root: Mapping[str, Any]) -> Any:
    """Returns what a `$ref` points to within `root`, or None if there is nothing."""
    if not isinstance(pointer, str) or pointer.partition("/")[0] != "#":
        return None
    node: Any = root
    for step in pointer.split("/")[1:]:
        if isinstance(node, list):
            node = {str(i): item for i, item in enumerate(node)}
        key = unquote(step).replace("~1", "/").replace("~0", "~")
        node = node.get(key) if isinstance(node, Mapping) else None
    return node


def json_types(node: Any) -> frozenset[str]:
    """Returns the types that a schema's own `type`, `enum` and `const` allow."""
    if not isinstance(node, dict):
        return JSON_TYPES if node is True else frozenset()
    names = node.get("type", list(JSON_TYPES))
    if not isinstance(names, list):
        names = [names]
    kinds = JSON_TYPES.intersection(map(str, names))
    if node.get("nullable") is True:
        kinds |= {"null"}
    values = [node["const"]] if "const" in node else node.get("enum")
    if isinstance(values, list):
        return _with_integers(kinds) & _with_integers(frozenset(map(type_of, values)))
    return _with_integers(kinds)


def _with_integers(kinds: frozenset[str]) -> frozenset[str]:
    return kinds | {"integer"} if "number" in kinds else kinds


def alternatives(node: Any, root: Mapping[str, Any], exact: bool = False) -> list[Any]:
    """Returns schemas without references or combinations, one of which fits any valid value.

    They may allow more than `node` does. With `exact`, the list is empty if they would.
    """
    leaves: list[Any] = []
    unvisited = [node]
    visited: set[int] = set()
    while unvisited:
        node = unvisited.pop()
        if id(node) in visited:  # references may form a cycle
            continue
        visited.add(id(node))
        node = {} if node is True else node
        keywords = node.keys() - ANNOTATIONS if isinstance(node, dict) else set()
        key = next((key for key in ("$ref", "anyOf", "oneOf", "allOf") if key in keywords), None)
        if key is None:
            leaves.append(node)
            continue
        branches = [resolve(node[key], root)] if key == "$ref" else node[key]
        branches = branches if isinstance(branches, list) else []
        is_exact = keywords == {key} and (key == "anyOf" or len(branches) == 1)
        if exact and not is_exact:
            return []
        if keywords & {"type", "enum", "const"}:
            leaves.append(node)
        elif key == "allOf":  # any one part allows all that the whole does
            unvisited.append(min(branches, key=lambda part: len(json_types(part)), default=True))
        else:
            unvisited.extend(reversed(branches))
    return leaves
