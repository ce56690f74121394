"""What each layer keeps between steps, and how much of it the engine allocates."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum, auto
from typing import ClassVar

BLOCK_SIZE = 16  # tokens in a KV block, and lanes in the CPU kernels' vector


def count_blocks(num_tokens: int) -> int:
    return (num_tokens + BLOCK_SIZE - 1) // BLOCK_SIZE


class CacheKind(StrEnum):
    """How a layer's cache is allocated. The layers of one kind form a cache group."""

    FULL = auto()
    WINDOW = auto()
    RECURRENT = auto()


@dataclass(frozen=True)
class AttentionSpec:
    """An attention layer keeps a key and a value for each token, in blocks."""

    num_kv_heads: int
    head_dim: int
    window: int | None = None  # the layer reads only this many tokens, so earlier blocks are freed

    @property
    def kind(self) -> CacheKind:
        return CacheKind.WINDOW if self.window else CacheKind.FULL


@dataclass(frozen=True)
class StateSpec:
    shape: tuple[int, ...]
    is_float32: bool = False  # otherwise it has the activations' type


@dataclass(frozen=True)
class RecurrentSpec:
    """A recurrent layer keeps a few tensors of fixed size for each sequence."""

    tensors: tuple[StateSpec, ...]
    kind: ClassVar[CacheKind] = CacheKind.RECURRENT


CacheSpec = AttentionSpec | RecurrentSpec


@dataclass(frozen=True)
class PoolSize:
    """The blocks of one cache group. A recurrent group's block is a state."""

    num_blocks: int
    num_preferred: int | None = None  # further blocks serve running sequences, not old prefixes


@dataclass(frozen=True)
class CacheConfig:
    """The sizes of the cache groups, and the longest sequence that they allow."""

    max_model_len: int
    pools: Mapping[CacheKind, PoolSize]  # always with FULL, whose hashes the others follow
    window: int | None = None  # of the layers that have one

    @property
    def num_tokens(self) -> int:
        """The tokens that all running sequences together have room for."""
        return self.pools[CacheKind.FULL].num_blocks * BLOCK_SIZE
