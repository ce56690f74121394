"""Hands out KV blocks. A freed block keeps its contents, and its hash, until it is needed."""

from collections import OrderedDict
from collections.abc import Iterable


class BlockPool:
    def __init__(self, num_blocks: int) -> None:
        self.num_blocks = num_blocks
        self._users = [0] * num_blocks
        # Taken from the front: first blocks with nothing worth keeping, then the least recent.
        self._free = OrderedDict.fromkeys(range(num_blocks))
        self._by_hash: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}

    @property
    def num_free(self) -> int:
        return len(self._free)

    def find(self, hashes: Iterable[bytes]) -> list[int]:
        """The blocks that hold the longest known prefix."""
        blocks = []
        for block_hash in hashes:
            if block_hash not in self._by_hash:
                break
            blocks.append(self._by_hash[block_hash])
        return blocks

    def take(self, num_new: int, shared: Iterable[int] = ()) -> list[int] | None:
        """The `shared` blocks and then `num_new` others, or None if there are too few."""
        blocks = list(shared)
        if num_new + sum(block in self._free for block in blocks) > len(self._free):
            return None
        for block in blocks:
            self._free.pop(block, None)
        for _ in range(num_new):
            block, _ = self._free.popitem(last=False)
            self.forget(block)
            blocks.append(block)
        for block in blocks:
            self._users[block] += 1
        return blocks

    def release(self, blocks: list[int]) -> None:
        # A sequence's tail goes first, as its head is of use to more prompts.
        for block in reversed(blocks):
            self._users[block] -= 1
            if self._users[block] == 0:
                self._free[block] = None
                self._free.move_to_end(block, last=block in self._hash_of)

    def remember(self, block: int, block_hash: bytes) -> None:
        if block_hash not in self._by_hash:
            self._by_hash[block_hash], self._hash_of[block] = block, block_hash

    def forget(self, block: int) -> None:
        if block in self._hash_of:
            del self._by_hash[self._hash_of.pop(block)]
            if block in self._free:
                self._free.move_to_end(block, last=False)
