"""Allocates the blocks of sliding-window layers, and frees those that the window has passed."""

from foveal.config.cache import BLOCK_SIZE
from foveal.engine.scheduling.block_pool import BlockPool
from foveal.engine.scheduling.sequence import Sequence

_FREED = 0  # in a table. It is a real block, but no query reads that far back.


class WindowCache:
    """A freed block stays in the prefix cache until its memory is needed.

    So a prefix can be resumed wherever the window before it is still there.
    """

    def __init__(self, window: int, num_blocks: int, num_usual: int | None) -> None:
        self.window, self.pool = window, BlockPool(num_blocks, num_usual)
        self._num_freed: dict[Sequence, int] = {}

    def count_resumable(self, sequence: Sequence, num_blocks: int) -> int:
        """Returns how many of a sequence's first `num_blocks` blocks end after a whole window."""
        end = num_blocks
        for index in reversed(range(num_blocks)):
            if index < self._first_needed(end * BLOCK_SIZE):
                break
            if not self.pool.find_cached(sequence.hashes[index : index + 1]):
                end = index
        return end

    def count_missing(self, sequence: Sequence, num_cached: int, num_ahead: int) -> int:
        """Returns how many more blocks `admit` would need to be free."""
        return self.pool.count_missing(*self._plan(sequence, num_cached, num_ahead))

    def admit(self, sequence: Sequence, num_cached: int, num_ahead: int) -> None:
        """Gives a sequence the window before its cached blocks' end, and room for more tokens."""
        blocks = self.pool.allocate(*self._plan(sequence, num_cached, num_ahead))
        assert blocks is not None
        self._num_freed[sequence] = first = self._first_needed(num_cached * BLOCK_SIZE)
        sequence.window_blocks.extend([_FREED] * first + blocks)

    def extend(self, sequence: Sequence, stop: int) -> int:
        """Finds room for the tokens before `stop`. Returns `stop`, or less if the pool runs out."""
        table = sequence.window_blocks
        if (num_wanted := -(-stop // BLOCK_SIZE) - len(table)) > 0:
            table.extend(self.pool.allocate(min(num_wanted, self.pool.num_free)) or ())
        return min(stop, len(table) * BLOCK_SIZE)

    def slide(self, sequence: Sequence) -> None:
        """Frees the verified blocks that no later token reads."""
        first = self._first_needed(sequence.num_verified_blocks * BLOCK_SIZE)
        for index in range(self._num_freed[sequence], first):
            self.pool.free([sequence.window_blocks[index]])
            sequence.window_blocks[index] = _FREED
        self._num_freed[sequence] = first

    def held(self, sequence: Sequence) -> list[int]:
        return sequence.window_blocks[self._num_freed[sequence] :].tolist()

    def free(self, sequence: Sequence) -> None:
        self.pool.free(self.held(sequence)[::-1])  # so that its oldest block is evicted first
        del sequence.window_blocks[:], self._num_freed[sequence]

    def _first_needed(self, num_computed: int) -> int:
        return max(0, num_computed + 1 - self.window) // BLOCK_SIZE

    def _plan(self, sequence: Sequence, num_cached: int, num_ahead: int) -> tuple[int, list[int]]:
        """Returns the number of new blocks, and the cached ones."""
        start = num_cached * BLOCK_SIZE
        stop = min(sequence.num_tokens, max(start, self.window) + num_ahead)
        hashes = sequence.hashes[self._first_needed(start) : num_cached]
        return -(-stop // BLOCK_SIZE) - num_cached, self.pool.find_cached(hashes)
