"""Gives sequences their blocks in every cache group, and finds their cached prefixes."""

from collections.abc import Collection

from foveal.config.cache import BLOCK_SIZE, CacheConfig, CacheKind
from foveal.engine.scheduling.cache_groups.base import CacheGroup, Prefix
from foveal.engine.scheduling.cache_groups.full import FullAttentionGroup
from foveal.engine.scheduling.cache_groups.recurrent import RecurrentGroup
from foveal.engine.scheduling.cache_groups.window import SlidingWindowGroup
from foveal.engine.scheduling.sequence import Sequence


class KVCacheManager:
    """Does each operation on all of a model's cache groups. A sequence needs room in every one."""

    def __init__(
        self, config: CacheConfig, min_chunk: int, enable_prefix_caching: bool = True
    ) -> None:
        """`min_chunk` is the most tokens that a sequence may have to compute in one step."""
        self._enable_prefix_caching = enable_prefix_caching
        self._full = FullAttentionGroup(config.pools[CacheKind.FULL])
        self.groups: list[CacheGroup] = [self._full]
        if CacheKind.RECURRENT in config.pools:
            self.groups.append(RecurrentGroup(config.pools[CacheKind.RECURRENT]))
        if CacheKind.WINDOW in config.pools:
            assert config.window
            size = config.pools[CacheKind.WINDOW]
            self.groups.append(SlidingWindowGroup(size, config.window, min_chunk))

    @property
    def usage(self) -> float:
        """The fraction of its blocks that the fullest group has in use."""
        return max(group.usage for group in self.groups)

    def count_reusable_blocks(self, sequence: Sequence) -> int:
        if not self._enable_prefix_caching:
            return 0
        # The last token is always recomputed: its logits are not cached.
        return (sequence.num_tokens - 1) // BLOCK_SIZE

    def count_matching_blocks(self, sequence: Sequence) -> int:
        """Counts the first blocks that an earlier sequence had too."""
        return self._full.count_resumable(sequence, self.count_reusable_blocks(sequence))

    def find_prefix(self, sequence: Sequence) -> Prefix:
        """Returns the longest prefix that every group can resume from."""
        num_matching = self.count_matching_blocks(sequence)
        num_cached = num_matching
        while True:
            agreed = min(group.count_resumable(sequence, num_cached) for group in self.groups)
            if agreed == num_cached:
                return Prefix(num_cached, num_matching)
            num_cached = agreed

    def fits(
        self, sequence: Sequence, prefix: Prefix, in_place_of: Collection[Sequence] = ()
    ) -> bool:
        """Says whether a waiting sequence could start, if these running ones were preempted."""
        for group in self.groups:
            num_new, cached = group.plan(sequence, prefix)
            held = {block for other in in_place_of for block in group.held_blocks(other)}
            num_freed = group.pool.count_unshared(held.difference(cached))
            if group.pool.count_missing(num_new, cached) > num_freed:
                return False
        return True

    def allocate(self, sequence: Sequence, prefix: Prefix) -> None:
        """Starts a sequence that `fits` at the end of its prefix."""
        sequence.num_computed = prefix.num_cached * BLOCK_SIZE
        sequence.num_committed_blocks = prefix.num_cached
        for group in self.groups:
            blocks = group.pool.allocate(*group.plan(sequence, prefix))
            assert blocks is not None
            sequence.block_tables[group.kind] = group.begin(sequence, prefix, blocks)

    def grow(self, sequence: Sequence) -> bool:
        """Finds the least room that a running sequence needs to go on, and says if there is any."""
        for group in self.groups:  # noqa: SIM110, as this runs for each sequence in each step
            if not group.grow(sequence):
                return False
        return True

    def reserve(self, sequence: Sequence, stop: int) -> int:
        """Finds room for the tokens before `stop`, without preempting. Returns how far it goes."""
        for group in self.groups:
            stop = group.reserve(sequence, stop)
        return stop

    def reserve_drafts(self, sequence: Sequence, count: int) -> int:
        """Finds room for draft tokens, without preempting. Returns for how many."""
        for group in self.groups:
            count = group.reserve_drafts(sequence, count)
        return count

    def advance(self, sequence: Sequence) -> None:
        for group in self.groups:
            group.advance(sequence)

    def accept_drafts(self, sequence: Sequence, count: int) -> None:
        """Counts a step's first draft tokens as computed, and discards the others."""
        for _ in range(count):
            sequence.num_computed += 1
            self.advance(sequence)
        for group in self.groups:
            group.discard_drafts(sequence)

    def commit_blocks(self, sequence: Sequence) -> None:
        """Caches a sequence's computed blocks, now that finite logits have come from them.

        No sooner, because one NaN spoils even the earlier tokens of its chunk.
        """
        num_full = sequence.num_computed // BLOCK_SIZE
        if self._enable_prefix_caching and num_full > sequence.num_committed_blocks:
            for group in self.groups:
                group.commit_blocks(sequence, range(sequence.num_committed_blocks, num_full))
            sequence.num_committed_blocks = num_full

    def evict_uncommitted(self, sequence: Sequence) -> None:
        """Evicts whatever the last step of a failed sequence has cached, as it may hold NaNs."""
        hashes = [h for h in sequence.hashes if not self._full.pool.find_cached([h])]
        for group in self.groups:
            group.pool.evict_hashes(hashes)

    def free(self, sequence: Sequence) -> None:
        for group in self.groups:
            group.free(sequence)
        sequence.block_tables.clear()
        sequence.num_computed = 0
        sequence.num_committed_blocks = 0
