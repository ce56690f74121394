"""Spells the pieces of a grammar in llguidance's dialect of Lark."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

ANY = "/(?s:.*)/"


@dataclass(frozen=True)
class Fragment:
    """A part of a grammar: a rule's body, and the rules that it names."""

    body: str
    rules: dict[str, str] = field(default_factory=dict)


def literal(text: str) -> str:
    return json.dumps(text)


def group(body: str, is_required: bool) -> str:
    return f"({body})" if is_required else f"({body})?"


def repeats(least: int, most: int | None) -> str:
    """Returns a quantifier, which is the same in Lark and in a regex."""
    return f"{{{least},}}" if most is None else f"{{{least},{most}}}"


def json_rule(schema: Mapping[str, Any]) -> str:
    """Returns a rule's body for a schema that is already prepared."""
    return f"%json {json.dumps(schema, ensure_ascii=False)}"
