"""Turns arguments that a model did not write as JSON into the values that it meant."""

import json
from collections.abc import Mapping
from typing import Any

from foveal.protocol.schema import alternatives, json_types, type_of

PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # as Jinja prints these values


def cast_arguments(
    arguments: Mapping[str, Any], schema: Mapping[str, Any], are_quoted: bool
) -> dict[str, Any]:
    """Gives each string the type that its parameter has in `schema`, where it can have that type.

    If the format's strings `are_quoted`, one stays a string wherever the schema allows that.
    """
    objects = [node for node in [schema, *alternatives(schema, schema)] if isinstance(node, dict)]
    listed = [node["properties"] for node in objects if isinstance(node.get("properties"), dict)]

    def cast(key: str, value: Any) -> Any:
        if not isinstance(value, str):
            return value
        schemas = [properties[key] for properties in listed if key in properties]
        others = schema.get("additionalProperties") or True
        node = {"anyOf": schemas} if schemas else others
        return _cast(value, alternatives(node, schema), are_quoted)

    return {key: cast(key, value) for key, value in arguments.items()}


def _cast(text: str, leaves: list[Any], is_quoted: bool) -> Any:
    kinds = frozenset[str]().union(*map(json_types, leaves))
    if "string" in kinds and (is_quoted or text != text.strip() or _is_listed(text, leaves)):
        return text
    try:
        value = json.loads(PYTHON_WORDS.get(text.strip(), text))
        json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
    except (ValueError, RecursionError):
        return text
    if isinstance(value, float) and value.is_integer() and not kinds & {"number", "string"}:
        value = int(value)
    return value if type_of(value) in kinds - {"string"} else text


def _is_listed(text: str, leaves: list[Any]) -> bool:
    schemas = (leaf for leaf in leaves if isinstance(leaf, dict))
    values = (leaf.get("enum", [leaf.get("const")]) for leaf in schemas)
    return any(isinstance(listed, list) and text in listed for listed in values)
