"""The cache group of the layers that attend to all of a sequence's tokens."""

from foveal.config.cache import BLOCK_SIZE, CacheKind
from foveal.engine.scheduling.cache_groups.base import CacheGroup, Prefix
from foveal.engine.scheduling.sequence import Sequence


class FullAttentionGroup(CacheGroup):
    """Keeps every block of a sequence, for as long as that runs."""

    kind = CacheKind.FULL

    def count_resumable(self, sequence: Sequence, num_blocks: int) -> int:
        return len(self.pool.find_cached(sequence.hashes[:num_blocks]))

    def plan(self, sequence: Sequence, prefix: Prefix) -> tuple[int, list[int]]:
        # The whole prompt gets its blocks at once, so a newer one cannot stop it half-way.
        cached = self.pool.find_cached(sequence.hashes[: prefix.num_cached])
        return sequence.num_blocks_needed - len(cached), cached

    def grow(self, sequence: Sequence) -> bool:
        stop = sequence.num_tokens
        has_room = stop <= len(sequence.block_tables[self.kind]) * BLOCK_SIZE
        return has_room or self.reserve(sequence, stop) == stop
