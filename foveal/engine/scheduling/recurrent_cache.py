"""Allocates the recurrent layers' states, and keeps old ones as snapshots for the prefix cache.

A prefix can resume only where a snapshot was kept. A step writes a new state and leaves the old one
unchanged, so the old one can serve as a snapshot without a copy, and a failed step can be retried.
"""

from dataclasses import dataclass

from foveal.config.cache import BLOCK_SIZE
from foveal.engine.scheduling.block_pool import BlockPool
from foveal.engine.scheduling.sequence import Sequence

# A template may render a turn's last few tokens differently once later turns follow it.
_UNSETTLED_TOKENS = 8


@dataclass
class _SequenceStates:
    indices: list[int]  # the current state, if any, and during a step the next one too
    # Lengths at which a chunk ends, as another prompt is likely to diverge there.
    boundaries: set[int]
    latest_snapshot: bytes | None = None  # the last one between boundaries, which the next replaces


class RecurrentCache:
    def __init__(self, num_states: int) -> None:
        self.pool = BlockPool(num_states)
        self._by_sequence: dict[Sequence, _SequenceStates] = {}

    def count_resumable(self, sequence: Sequence, num_blocks: int) -> int:
        """Returns how many of a sequence's first `num_blocks` blocks end at a snapshot."""
        kept = (
            n for n in range(num_blocks, 0, -1) if self.pool.find_cached([sequence.hashes[n - 1]])
        )
        return next(kept, 0)

    def admit(self, sequence: Sequence, num_matched: int) -> None:
        """Starts a sequence from the snapshot at `num_computed`, and chooses its boundaries.

        `num_matched` is the length that an earlier prompt is known to have in common with it.
        """
        prompt, num_blocks = sequence.prompt, sequence.num_computed // BLOCK_SIZE
        last = len(prompt.token_ids) - 1
        image_ends = [int(indices[-1]) + 1 for indices in prompt.mm_positions[-1:]]
        boundaries = [num_matched, *image_ends, last - _UNSETTLED_TOKENS, last]
        indices = self.pool.allocate(0, self.pool.find_cached(sequence.hashes[:num_blocks][-1:]))
        assert indices is not None
        self._by_sequence[sequence] = _SequenceStates(
            indices, {boundary - boundary % BLOCK_SIZE for boundary in boundaries}
        )

    def next_boundary(self, sequence: Sequence) -> int:
        boundaries = self._by_sequence[sequence].boundaries
        return min(
            (boundary for boundary in boundaries if boundary > sequence.num_computed),
            default=sequence.num_tokens,
        )

    def begin_chunk(self, sequence: Sequence) -> tuple[int, int]:
        """Returns the state to read, which is -1 for a new sequence, and the state to write."""
        indices, has_source = self._by_sequence[sequence].indices, sequence.num_computed > 0
        if len(indices) == has_source:  # otherwise a deferred chunk has already allocated it
            taken = self.pool.allocate(1)
            assert taken, "there are two states for every running sequence"
            indices += taken
        return indices[0] if has_source else -1, indices[-1]

    def end_chunk(self, sequence: Sequence) -> None:
        states = self._by_sequence[sequence]
        self.pool.free(states.indices[:-1])
        del states.indices[:-1]
        num_blocks, rest = divmod(sequence.num_computed, BLOCK_SIZE)
        if rest or self.pool.find_cached([block_hash := sequence.hashes[num_blocks - 1]]):
            return
        self.pool.cache_block(states.indices[0], block_hash)
        self.evict([states.latest_snapshot] if states.latest_snapshot else [])
        states.latest_snapshot = None if sequence.num_computed in states.boundaries else block_hash

    def free(self, sequence: Sequence) -> None:
        if states := self._by_sequence.pop(sequence, None):
            self.pool.free(states.indices)

    def evict(self, hashes: list[bytes]) -> None:
        for block_hash in hashes:
            for index in self.pool.find_cached([block_hash]):
                self.pool.evict(index)
