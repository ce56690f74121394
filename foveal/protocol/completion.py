"""Prompts that are given to the model without a chat template."""

from dataclasses import dataclass

from foveal.protocol.constraint import Constraint


@dataclass(frozen=True)
class RawPrompts:
    """Prompts that the caller has formatted, so any special token spelled in them is that token."""

    prompts: tuple[str | tuple[int, ...], ...]  # text, or token ids
    add_special_tokens: bool = True
    cache_salt: str = ""
    constraint: Constraint | None = None
    param: str = "prompt"  # their field's name, for errors
