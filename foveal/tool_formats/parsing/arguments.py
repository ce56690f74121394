"""Turns arguments that a model did not write as JSON into the values that it meant."""

import json
import re
from collections.abc import Mapping
from typing import Any

from foveal.protocol.schema import alternatives, json_types, type_of

PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # as Jinja prints these values
_SCALAR_CHARACTERS = re.compile(r"[\w.+-]*")
_LONGEST_WORD = len("false")


class Parameter:
    """What a function's schema allows for one of its arguments."""

    def __init__(self, key: str, schema: Mapping[str, Any]) -> None:
        nodes = [node for node in [schema, *alternatives(schema, schema)] if isinstance(node, dict)]
        listed = [node["properties"] for node in nodes if isinstance(node.get("properties"), dict)]
        schemas = [properties[key] for properties in listed if key in properties]
        others = schema.get("additionalProperties") or True
        self._leaves = alternatives({"anyOf": schemas} if schemas else others, schema)
        self.kinds = frozenset[str]().union(*map(json_types, self._leaves))

    def is_surely_text(self, beginning: str) -> bool:
        """Says whether a bare value that begins so will be a string, however it goes on."""
        others = self.kinds - {"string"}
        if "string" not in self.kinds or not beginning:
            return False
        if beginning[0] in "{[":
            return not others & {"object", "array"}
        if not (others and _SCALAR_CHARACTERS.fullmatch(beginning)):
            return True
        return len(beginning) > _LONGEST_WORD and not others & {"integer", "number"}

    def is_surely_json(self, beginning: str) -> bool:
        """Says whether a bare value that begins so has to be an object or a list."""
        kind = {"{": "object", "[": "array"}.get(beginning[:1])
        return kind in self.kinds and "string" not in self.kinds

    def cast(self, text: str, is_quoted: bool) -> Any:
        """Gives a string the parameter's type, where it can have that type.

        One that `is_quoted` stays a string wherever the schema allows that.
        """
        kinds = self.kinds
        is_text = is_quoted or text != text.strip() or _is_listed(text, self._leaves)
        if is_text and "string" in kinds:
            return text
        try:
            value = json.loads(PYTHON_WORDS.get(text.strip(), text))
            json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
        except (ValueError, RecursionError):
            return text
        if isinstance(value, float) and value.is_integer() and not kinds & {"number", "string"}:
            value = int(value)
        return value if type_of(value) in kinds - {"string"} else text

    def cast_to_json(self, text: str, is_quoted: bool) -> str:
        return json.dumps(self.cast(text, is_quoted), ensure_ascii=False)


def _is_listed(text: str, leaves: list[Any]) -> bool:
    schemas = (leaf for leaf in leaves if isinstance(leaf, dict))
    values = (leaf.get("enum", [leaf.get("const")]) for leaf in schemas)
    return any(isinstance(listed, list) and text in listed for listed in values)
