"""A LoRA adapter that requests choose, and that runs beside its base model's weights."""

import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple


class LoraPair(NamedTuple):
    """The names of one module's A and B in the adapter's file, and the factor of their product."""

    a_name: str
    b_name: str
    scaling: float


class FileStamp(NamedTuple):
    """What changes when a file is written again."""

    size: int
    modified_ns: int

    @classmethod
    def of(cls, path: Path) -> "FileStamp":
        stat = path.stat()
        return cls(stat.st_size, stat.st_mtime_ns)


@dataclass(frozen=True)
class Lora:
    """An adapter that has been checked against its base model.

    It travels with each request, so an engine needs no list of adapters, even after a restart.
    """

    name: str = field(compare=False)
    path: Path = field(compare=False)  # of its weights
    stamp: FileStamp = field(compare=False)  # of that file, when it was checked
    pairs: Mapping[str, LoraPair] = field(compare=False, repr=False)  # by the module's name
    adapts_encoder: bool = field(compare=False)  # the vision tower or the connector
    # What tells adapters apart, in the caches too. One that is loaded again gets another.
    key: bytes = field(default_factory=secrets.token_bytes)


class PlacedLora(NamedTuple):
    """An adapter at its place in the engine's memory."""

    lora: Lora
    slot: int  # from 1, since 0 stands for the base model
