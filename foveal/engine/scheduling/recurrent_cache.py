"""Hands out the slots that hold recurrent layers' states, and keeps old ones as snapshots.

A KV block can be shared at any boundary, but a state only where one was kept. A chunk reads one
slot and writes another, so keeping one costs no copy, and a failed step can be run again.
"""

from dataclasses import dataclass

from foveal.engine.scheduling.block_pool import BlockPool
from foveal.engine.scheduling.sequence import Sequence
from foveal.protocol.prompt import BLOCK_SIZE

# A template writes a turn's last few tokens differently once that turn is history.
_UNSETTLED_TOKENS = 8


@dataclass
class _Holding:
    slots: list[int]  # the state so far, if any; during a step, the next one too
    marks: set[int]  # lengths at which another prompt may well branch off
    passing: bytes | None = None  # the latest snapshot that is not at a mark


class RecurrentCache:
    def __init__(self, num_slots: int) -> None:
        self.pool = BlockPool(num_slots)
        self._holdings: dict[Sequence, _Holding] = {}

    def count_resumable(self, sequence: Sequence, num_blocks: int) -> int:
        """How many of its first `num_blocks` blocks lead up to a snapshot."""
        kept = (
            n for n in range(num_blocks, 0, -1) if self.pool.find_cached([sequence.hashes[n - 1]])
        )
        return next(kept, 0)

    def admit(self, sequence: Sequence, num_matched: int) -> None:
        """Resume at `num_computed`. Another prompt has been seen to share `num_matched` tokens."""
        prompt, num_blocks = sequence.prompt, sequence.num_computed // BLOCK_SIZE
        last = len(prompt.token_ids) - 1
        image_ends = [int(slots[-1]) + 1 for slots in prompt.mm_positions[-1:]]
        marks = [num_matched, *image_ends, last - _UNSETTLED_TOKENS, last]
        slots = self.pool.allocate(0, self.pool.find_cached(sequence.hashes[:num_blocks][-1:]))
        assert slots is not None
        self._holdings[sequence] = _Holding(slots, {mark - mark % BLOCK_SIZE for mark in marks})

    def next_mark(self, sequence: Sequence) -> int:
        marks = self._holdings[sequence].marks
        return min((mark for mark in marks if mark > sequence.num_computed), default=len(sequence))

    def begin_chunk(self, sequence: Sequence) -> tuple[int, int]:
        """The slot to read, which is -1 at the start, and the slot to write."""
        slots, has_source = self._holdings[sequence].slots, sequence.num_computed > 0
        if len(slots) == has_source:  # or else this chunk was planned before, and put off
            taken = self.pool.allocate(1)
            assert taken, "there are two slots for every running sequence"
            slots += taken
        return slots[0] if has_source else -1, slots[-1]

    def end_chunk(self, sequence: Sequence) -> None:
        holding = self._holdings[sequence]
        self.pool.free(holding.slots[:-1])
        del holding.slots[:-1]
        num_blocks, rest = divmod(sequence.num_computed, BLOCK_SIZE)
        if rest or self.pool.find_cached([block_hash := sequence.hashes[num_blocks - 1]]):
            return
        self.pool.cache_block(holding.slots[0], block_hash)
        self.forget([holding.passing] if holding.passing else [])
        holding.passing = None if sequence.num_computed in holding.marks else block_hash

    def release(self, sequence: Sequence) -> None:
        if holding := self._holdings.pop(sequence, None):
            self.pool.free(holding.slots)

    def forget(self, hashes: list[bytes]) -> None:
        for block_hash in hashes:
            for slot in self.pool.find_cached([block_hash]):
                self.pool.evict(slot)
