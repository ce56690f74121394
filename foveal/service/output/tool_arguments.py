"""Turns arguments that a model did not write as JSON into the values that it meant."""

import json
import re
from collections.abc import Mapping
from typing import Any

from foveal.protocol.markers import GEMMA_QUOTE
from foveal.protocol.schema import alternatives, json_types, type_of

_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # as Jinja prints these values
_QUOTE = re.escape(GEMMA_QUOTE)
_GEMMA_TOKEN = re.compile(
    rf"""{_QUOTE}(?P<text>.*?){_QUOTE}|"(?:[^"\\]|\\.)*"|"""
    r"""(?<=[{,])\s*+(?P<key>[^][{}<>:,"\n]++)(?=:)|\b(?:True|False|None)\b""",
    re.DOTALL,
)


def read_gemma_arguments(text: str) -> Any:
    """Parses Gemma 4's dialect of JSON, or JSON itself. It raises ValueError for anything else."""

    def as_json(token: re.Match[str]) -> str:
        if token.lastgroup is None:
            return _PYTHON_WORDS.get(token[0], token[0])
        return json.dumps(token["key"].strip() if token["key"] else token["text"])

    return json.loads(_GEMMA_TOKEN.sub(as_json, text))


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
        stated = [properties[key] for properties in listed if key in properties]
        node = {"anyOf": stated} if stated else schema.get("additionalProperties") or True
        return _cast(value, alternatives(node, schema), are_quoted)

    return {key: cast(key, value) for key, value in arguments.items()}


def _cast(text: str, leaves: list[Any], is_quoted: bool) -> Any:
    kinds = frozenset[str]().union(*map(json_types, leaves))
    if "string" in kinds and (is_quoted or text != text.strip() or _is_listed(text, leaves)):
        return text
    try:
        value = json.loads(_PYTHON_WORDS.get(text.strip(), text))
        json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
    except (ValueError, RecursionError):
        return text
    if isinstance(value, float) and value.is_integer() and "number" not in kinds:
        value = value if "string" in kinds else int(value)
    return value if type_of(value) in kinds - {"string"} else text


def _is_listed(text: str, leaves: list[Any]) -> bool:
    schemas = (leaf for leaf in leaves if isinstance(leaf, dict))
    values = (leaf.get("enum", [leaf.get("const")]) for leaf in schemas)
    return any(isinstance(listed, list) and text in listed for listed in values)
