"""Prompts that no chat template touches, as `/v1/completions` takes them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from foveal.errors import RequestError
from foveal.protocol.constraint import Constraint, read_constraint
from foveal.utils import validation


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
        raise validation.wrong(prompt, "a string, token ids, or a list of either", "prompt")
    if not prompt:
        raise RequestError("is empty. Send some text.", param="prompt", code="invalid_value")
    is_single = isinstance(prompt, str) or not isinstance(prompt[0], str | list)
    listed = [(prompt, "prompt")] if is_single else validation.items(prompt, "prompt")
    return RawPrompts(
        tuple(_read_one(*item) for item in listed),
        validation.boolean(request.get("add_special_tokens", True), "add_special_tokens"),
        validation.string(request.get("cache_salt", ""), "cache_salt"),
        read_constraint(request),
    )


def _read_one(value: object, param: str) -> str | tuple[int, ...]:
    if isinstance(value, str):
        return value
    if not isinstance(value, list):
        raise validation.wrong(value, "a string or a list of token ids", param)
    return tuple(validation.integer(token_id, param, 0) for token_id in value)
