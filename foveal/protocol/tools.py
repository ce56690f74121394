"""The functions that a model may call, and whether it has to call one."""

import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from foveal.protocol.constraint import Constraint

SHORT_CALL_ID = "[A-Za-z0-9]{9}"  # what Mistral's templates demand


@dataclass(frozen=True)
class Function:
    name: str
    parameters: Mapping[str, Any]  # a JSON schema
    is_strict: bool
    param: str


@dataclass(frozen=True)
class ToolChoice:
    functions: tuple[Function, ...]
    is_required: bool = False
    is_parallel: bool = True
    is_restricted: bool = False  # the model is shown other functions too, and may not call those


def needs_grammar(constraint: Constraint | None, choice: ToolChoice | None) -> bool:
    """Says whether a grammar has to guide the answer, or its calls."""
    if constraint is not None:
        return True
    if choice is None:
        return False
    has_strict = any(function.is_strict for function in choice.functions)
    return choice.is_required or choice.is_restricted or has_strict


def short_call_id(call_id: str) -> str:
    """Returns the id if it is a short one, or else a short one that depends on all of it."""
    if re.fullmatch(SHORT_CALL_ID, call_id):
        return call_id
    return hashlib.sha256(ascii(call_id).encode()).hexdigest()[:9]
