"""Prompts that no chat template touches, as `/v1/completions` takes them."""

from dataclasses import dataclass

from foveal.protocol.constraint import Constraint


@dataclass(frozen=True)
class RawPrompts:
    """The caller lays these out, so a special token that they spell is that token."""

    prompts: tuple[str | tuple[int, ...], ...]  # text, or token ids
    add_special_tokens: bool = True
    cache_salt: str = ""
    constraint: Constraint | None = None
