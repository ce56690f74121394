"""The functions that a model may call, and whether it has to call one."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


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
