"""Takes out of a JSON schema what cannot be enforced while decoding, to be checked afterwards."""

import re
from collections.abc import Callable, Iterator

from foveal.grammar.references import pointer
from foveal.grammar.schema import Schema, walk

_NEVER_ENFORCED = {
    "not",
    "if",
    "then",
    "else",
    "dependencies",
    "dependentRequired",
    "dependentSchemas",
    "contains",
    "minContains",
    "maxContains",
    "uniqueItems",
    "propertyNames",
    "unevaluatedItems",
    "unevaluatedProperties",
}
_SOMETIMES_ENFORCED = {"minProperties", "maxProperties", "multipleOf", "patternProperties"}
_PATTERN_PART = re.compile(r"\\.|\[\^?\]?(?:\\.|[^\]\\])*\]|\(\?<?[=!]|.", re.DOTALL)


def loosenings(schema: Schema) -> Iterator[Schema]:
    """Yields the schema with ever more left out."""
    for change in (_without_conditions, _without_overlaps):
        schema = walk(schema, change)
        yield schema


def _without_conditions(node: Schema) -> Schema:
    kept = {key: value for key, value in node.items() if key not in _NEVER_ENFORCED}
    for branch in (node.get("then"), node.get("else")):  # which may require properties of its own
        added = branch.get("properties") if isinstance(branch, dict) else None
        listed = kept.get("properties")
        if isinstance(added, dict) and isinstance(listed, dict):
            unlisted = {name: schema for name, schema in added.items() if name not in listed}
            kept["properties"] = listed | unlisted
    if isinstance(kept.get("pattern"), str):
        kept["pattern"] = _without_lookarounds(kept["pattern"])
    return kept


def _without_overlaps(node: Schema) -> Schema:
    kept = {key: value for key, value in node.items() if key not in _SOMETIMES_ENFORCED}
    if "patternProperties" in node:
        kept.pop("additionalProperties", None)
    if "oneOf" in kept and "anyOf" not in kept:
        kept["anyOf"] = kept.pop("oneOf")
    return kept


def _without_lookarounds(pattern: str) -> str:
    """Drops look-arounds and word boundaries, and lets a back-reference match anything."""
    kept = []
    depth = 0  # of the groups that are open within a look-around
    for part in _PATTERN_PART.findall(pattern):
        if depth or part.startswith("(?"):
            if part.startswith("("):
                depth += 1
            elif part == ")":
                depth -= 1
        elif part not in (r"\b", r"\B"):
            kept.append(".*" if re.fullmatch(r"\\[1-9]", part) else part)
    return "".join(kept)


def find_culprit(schema: Schema, compiles: Callable[[Schema], bool]) -> str | None:
    """Returns the path of the deepest keyword without which the schema would compile."""
    for holder, key, path in _keywords(schema, "#"):
        value = holder.pop(key)
        is_cause = compiles(schema)
        holder[key] = value
        if is_cause:
            return path
    return None


def _keywords(node: object, path: str) -> Iterator[tuple[Schema, str, str]]:
    """Yields each keyword's object, name and path, the deepest first."""
    if isinstance(node, list):
        for index, child in enumerate(node):
            yield from _keywords(child, pointer(path, index))
    elif isinstance(node, dict):
        for key, child in list(node.items()):  # the caller takes keys out, and puts them back
            yield from _keywords(child, pointer(path, key))
            yield node, key, pointer(path, key)
