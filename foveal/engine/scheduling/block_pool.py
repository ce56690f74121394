"""Allocates KV blocks. A freed block stays in the prefix cache until its memory is needed."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence


class BlockPool:
    """Counts references to blocks, and finds cached ones by their hash.

    Once `num_preferred` blocks have been used, the pool evicts a cached block before it uses
    a new one. This limits resident memory on a CPU.
    """

    def __init__(self, num_blocks: int, num_preferred: int | None = None) -> None:
        self.num_blocks = num_blocks
        self._num_preferred = min(num_preferred or num_blocks, num_blocks)
        self._ref_counts = [0] * num_blocks
        self._num_touched = 0
        self._empty: list[int] = []
        self._evictable: OrderedDict[int, None] = OrderedDict()  # cached and free, oldest first
        self._by_hash: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}

    @property
    def num_free(self) -> int:
        return self.num_blocks - self._num_touched + len(self._empty) + len(self._evictable)

    def find_cached(self, hashes: Iterable[bytes]) -> list[int]:
        """Returns the blocks of the longest cached prefix."""
        blocks = []
        for block_hash in hashes:
            if block_hash not in self._by_hash:
                break
            blocks.append(self._by_hash[block_hash])
        return blocks

    def count_missing(self, num_new: int, shared: Iterable[int]) -> int:
        """Returns how many more blocks `allocate` would need to be free."""
        return num_new + sum(block in self._evictable for block in shared) - self.num_free

    def count_unshared(self, blocks: Iterable[int]) -> int:
        return sum(self._ref_counts[block] == 1 for block in blocks)

    def allocate(self, num_new: int, shared: Iterable[int] = ()) -> list[int] | None:
        """Returns the `shared` blocks followed by `num_new` others, or None if too few are free."""
        blocks = list(shared)
        if self.count_missing(num_new, blocks) > 0:
            return None
        for block in blocks:
            self._evictable.pop(block, None)
        # They are sorted, so that attention reads neighbouring blocks sequentially.
        blocks += sorted(self._allocate_one() for _ in range(num_new))
        for block in blocks:
            self._ref_counts[block] += 1
        return blocks

    def free(self, blocks: Sequence[int]) -> None:
        # A sequence's tail is freed first, and so evicted first, since more prompts share its head.
        for block in reversed(blocks):
            self._ref_counts[block] -= 1
            if self._ref_counts[block] == 0 and block in self._hash_of:
                self._evictable[block] = None
            elif self._ref_counts[block] == 0:
                self._empty.append(block)

    def cache_block(self, block: int, block_hash: bytes) -> None:
        if block_hash not in self._by_hash:
            self._by_hash[block_hash] = block
            self._hash_of[block] = block_hash

    def evict_hashes(self, hashes: Iterable[bytes]) -> None:
        for block_hash in hashes:
            if block_hash in self._by_hash:
                self._evict(self._by_hash[block_hash])

    def _evict(self, block: int) -> None:
        del self._by_hash[self._hash_of.pop(block)]
        if block in self._evictable:
            del self._evictable[block]
            self._empty.append(block)

    def _allocate_one(self) -> int:
        if not self._empty and self._evictable and self._num_touched >= self._num_preferred:
            self._evict(next(iter(self._evictable)))
        if self._empty:
            return self._empty.pop()
        self._num_touched += 1
        return self._num_touched - 1
