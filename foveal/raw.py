"""Prompts that no chat template touches, as `/v1/completions` takes them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from foveal import fields
from foveal.constraint import Constraint, read_constraint
from foveal.errors import RequestError


@dataclass(frozen=True)
class RawPrompts:
    """The caller lays these out, so a special token that they spell is that token."""

    prompts: tuple[str | tuple[int, ...], ...]  # text, or token ids
    add_special_tokens: bool = True
    cache_salt: str = ""
    constraint: Constraint | None = None


def read_raw(request: Mapping[str, Any]) -> RawPrompts:
    """`request` has no nulls. Its prompt is text, token ids, or a list of either."""
    prompt = request.get("prompt")
    if not isinstance(prompt, str | list):
        raise fields.wrong(prompt, "a string, token ids, or a list of either", "prompt")
    if not prompt:
        raise RequestError("is empty. Send some text.", param="prompt", code="invalid_value")
    is_single = isinstance(prompt, str) or not isinstance(prompt[0], str | list)
    listed = [(prompt, "prompt")] if is_single else fields.items(prompt, "prompt")
    return RawPrompts(
        tuple(_read_one(*item) for item in listed),
        fields.boolean(request.get("add_special_tokens", True), "add_special_tokens"),
        fields.string(request.get("cache_salt", ""), "cache_salt"),
        read_constraint(request),
    )


def _read_one(value: object, param: str) -> str | tuple[int, ...]:
    if isinstance(value, str):
        return value
    if not isinstance(value, list):
        raise fields.wrong(value, "a string or a list of token ids", param)
    return tuple(fields.integer(token_id, param, 0) for token_id in value)
