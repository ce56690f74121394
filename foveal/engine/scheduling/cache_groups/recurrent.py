"""The cache group of recurrent layers, whose block is one state of fixed size."""

from array import array
from dataclasses import dataclass

from foveal.config.cache import BLOCK_SIZE, CacheKind, PoolSize
from foveal.engine.scheduling.cache_groups.base import CacheGroup, Prefix
from foveal.engine.scheduling.sequence import Sequence

# A template may render a turn's last few tokens differently once later turns follow it.
_UNSETTLED_TOKENS = 8
# A table has the state that the next step reads, the one that it writes, and one for each draft.
_SOURCE = 0
_TARGET = 1
_NO_STATE = -1


@dataclass
class _Snapshots:
    # Lengths at which a chunk ends, as another prompt is likely to diverge there.
    boundaries: set[int]
    latest: bytes | None = None  # the last one between boundaries, which the next replaces


class RecurrentGroup(CacheGroup):
    """Gives each sequence two states, and keeps old ones as snapshots for the prefix cache.

    A step writes a new state and leaves the old one unchanged. So the old one can serve as a
    snapshot without a copy, and a failed step can be retried. Each draft token writes a state of
    its own too, so the sequence can go on from whichever is accepted last.
    """

    kind = CacheKind.RECURRENT

    def __init__(self, size: PoolSize) -> None:
        super().__init__(size)
        self._snapshots: dict[Sequence, _Snapshots] = {}

    @property
    def usage(self) -> float:
        return 0  # there are two states for every sequence that may run

    def count_resumable(self, sequence: Sequence, num_blocks: int) -> int:
        while num_blocks and not self.pool.find_cached([sequence.hashes[num_blocks - 1]]):
            num_blocks -= 1
        return num_blocks

    def plan(self, sequence: Sequence, prefix: Prefix) -> tuple[int, list[int]]:
        last_hash = sequence.hashes[: prefix.num_cached][-1:]
        return 1, self.pool.find_cached(last_hash)

    def begin(self, sequence: Sequence, prefix: Prefix, blocks: list[int]) -> "array[int]":
        prompt = sequence.prompt
        last = len(prompt.token_ids) - 1
        ends = [prefix.num_matching * BLOCK_SIZE, last - _UNSETTLED_TOKENS, last]
        ends.append(sequence.request.num_shared_tokens)
        if prompt.mm_positions:
            ends.append(int(prompt.mm_positions[-1][-1]) + 1)
        self._snapshots[sequence] = _Snapshots({end - end % BLOCK_SIZE for end in ends})
        return array("q", blocks if prefix.num_cached else [_NO_STATE, *blocks])

    def grow(self, sequence: Sequence) -> bool:
        table = sequence.block_tables[self.kind]
        if table[_TARGET] == _NO_STATE:
            states = self.pool.allocate(1)
            assert states, "there are two states for every running sequence"
            table[_TARGET] = states[0]
        return True

    def reserve(self, sequence: Sequence, stop: int) -> int:
        boundaries = self._snapshots[sequence].boundaries
        return min([stop, *(end for end in boundaries if end > sequence.num_computed)])

    def reserve_drafts(self, sequence: Sequence, count: int) -> int:
        states = self.pool.allocate(min(count, self.pool.num_free)) or []
        sequence.block_tables[self.kind].extend(states)
        return len(states)

    def advance(self, sequence: Sequence) -> None:
        table = sequence.block_tables[self.kind]
        source = table.pop(_SOURCE)
        if source != _NO_STATE:
            self.pool.free([source])
        if len(table) == _TARGET:
            table.append(_NO_STATE)
        if sequence.num_computed % BLOCK_SIZE == 0:
            self._take_snapshot(sequence, table[_SOURCE])

    def discard_drafts(self, sequence: Sequence) -> None:
        table = sequence.block_tables[self.kind]
        self.pool.free([state for state in table[_TARGET:] if state != _NO_STATE])
        table[_TARGET:] = array("q", [_NO_STATE])

    def commit_blocks(self, sequence: Sequence, indices: range) -> None:
        """Does nothing. By now, the next step may have replaced the state."""

    def held_blocks(self, sequence: Sequence) -> list[int]:
        return [state for state in sequence.block_tables[self.kind] if state != _NO_STATE]

    def free(self, sequence: Sequence) -> None:
        super().free(sequence)
        del self._snapshots[sequence]

    def _take_snapshot(self, sequence: Sequence, state: int) -> None:
        block_hash = sequence.hashes[sequence.num_computed // BLOCK_SIZE - 1]
        if self.pool.find_cached([block_hash]):
            return
        self.pool.cache_block(state, block_hash)
        snapshots = self._snapshots[sequence]
        if snapshots.latest:
            self.pool.evict_hashes([snapshots.latest])
        snapshots.latest = None if sequence.num_computed in snapshots.boundaries else block_hash
