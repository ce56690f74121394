"""The interface of a cache group: the layers whose caches are allocated in the same way."""

from abc import ABC, abstractmethod
from array import array
from typing import NamedTuple

from foveal.config.cache import BLOCK_SIZE, CacheKind, PoolSize, count_blocks
from foveal.engine.scheduling.block_pool import BlockPool
from foveal.engine.scheduling.sequence import Sequence


class Prefix(NamedTuple):
    """What the prefix cache has of a waiting sequence, in blocks."""

    num_cached: int  # that it starts after
    num_matching: int  # that an earlier sequence had too, though not every group has kept them


class CacheGroup(ABC):
    """Owns a pool of blocks, and its own table in each running sequence's `block_tables`.

    The defaults are those of a table with one block for each BLOCK_SIZE tokens.
    """

    kind: CacheKind

    def __init__(self, size: PoolSize) -> None:
        self.pool = BlockPool(size.num_blocks, size.num_preferred)

    @property
    def usage(self) -> float:
        return 1 - self.pool.num_free / self.pool.num_blocks

    @abstractmethod
    def count_resumable(self, sequence: Sequence, num_blocks: int) -> int:
        """Returns the most blocks, up to `num_blocks`, after which this group could go on."""

    @abstractmethod
    def plan(self, sequence: Sequence, prefix: Prefix) -> tuple[int, list[int]]:
        """Returns how many new blocks a waiting sequence needs, and the cached ones it takes."""

    @abstractmethod
    def grow(self, sequence: Sequence) -> bool:
        """Finds the least room that a running sequence needs to go on, and says if there is any."""

    def begin(self, sequence: Sequence, prefix: Prefix, blocks: list[int]) -> "array[int]":
        """Returns the block table of a sequence that has been given the blocks of its `plan`."""
        return array("q", blocks)

    def reserve(self, sequence: Sequence, stop: int) -> int:
        """Finds room for the tokens before `stop`. Returns `stop`, or less if the pool runs out."""
        table = sequence.block_tables[self.kind]
        num_wanted = count_blocks(stop) - len(table)
        if num_wanted > 0:
            table.extend(self.pool.allocate(min(num_wanted, self.pool.num_free)) or ())
        return min(stop, len(table) * BLOCK_SIZE)

    def reserve_drafts(self, sequence: Sequence, count: int) -> int:
        """Finds room for draft tokens after the last token, and returns for how many."""
        return self.reserve(sequence, sequence.num_tokens + count) - sequence.num_tokens

    def advance(self, sequence: Sequence) -> None:  # noqa: B027, as most groups need nothing
        """Takes note of a launched step or an accepted draft, which ends at `num_computed`."""

    def discard_drafts(self, sequence: Sequence) -> None:  # noqa: B027, as keys are overwritten
        """Drops what was computed for the draft tokens that have not been accepted."""

    def commit_blocks(self, sequence: Sequence, indices: range) -> None:
        """Puts these of a sequence's blocks in the prefix cache."""
        table = sequence.block_tables[self.kind]
        for index in indices:
            self.pool.cache_block(table[index], sequence.hashes[index])

    def held_blocks(self, sequence: Sequence) -> list[int]:
        """Returns a running sequence's blocks, with those that are best kept in the cache first."""
        return sequence.block_tables[self.kind].tolist()

    def free(self, sequence: Sequence) -> None:
        self.pool.free(self.held_blocks(sequence))
