"""The cache group of sliding-window layers."""

from array import array

from foveal.config.cache import BLOCK_SIZE, CacheKind, PoolSize, count_blocks
from foveal.engine.scheduling.cache_groups.base import CacheGroup, Prefix
from foveal.engine.scheduling.sequence import Sequence

_FREED = 0  # in a table. It is a real block, but no query reads that far back.


class SlidingWindowGroup(CacheGroup):
    """Takes blocks chunk by chunk, and frees those that the window has passed.

    A freed block stays in the prefix cache until its memory is needed. So a prefix can be resumed
    wherever the window before it is still there.
    """

    kind = CacheKind.WINDOW

    def __init__(self, size: PoolSize, window: int, min_chunk: int) -> None:
        super().__init__(size)
        self._window = window
        self._min_chunk = min_chunk

    def count_resumable(self, sequence: Sequence, num_blocks: int) -> int:
        end = num_blocks
        for index in reversed(range(num_blocks)):
            if index < self._first_needed(end):
                break
            if not self.pool.find_cached([sequence.hashes[index]]):
                end = index
        return end

    def plan(self, sequence: Sequence, prefix: Prefix) -> tuple[int, list[int]]:
        num_cached = prefix.num_cached
        stop = max(num_cached * BLOCK_SIZE, self._window) + self._min_chunk
        num_blocks = count_blocks(min(stop, sequence.num_tokens))
        hashes = sequence.hashes[self._first_needed(num_cached) : num_cached]
        return num_blocks - num_cached, self.pool.find_cached(hashes)

    def begin(self, sequence: Sequence, prefix: Prefix, blocks: list[int]) -> "array[int]":
        return array("q", [_FREED] * self._first_needed(prefix.num_cached) + blocks)

    def grow(self, sequence: Sequence) -> bool:
        stop = min(sequence.num_tokens, sequence.num_computed + self._min_chunk)
        return self.reserve(sequence, stop) == stop

    def commit_blocks(self, sequence: Sequence, indices: range) -> None:
        super().commit_blocks(sequence, indices)
        table = sequence.block_tables[self.kind]
        for index in range(self._first_needed(indices.start), self._first_needed(indices.stop)):
            self.pool.free([table[index]])
            table[index] = _FREED

    def held_blocks(self, sequence: Sequence) -> list[int]:
        first = self._first_needed(sequence.num_committed_blocks)
        return sequence.block_tables[self.kind][first:].tolist()[::-1]

    def _first_needed(self, num_blocks: int) -> int:
        """Returns the first block that the token after these blocks reads."""
        return max(0, num_blocks * BLOCK_SIZE + 1 - self._window) // BLOCK_SIZE
