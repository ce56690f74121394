"""A request's state in the engine. Only the scheduler changes it."""

import hashlib
from array import array

from foveal.config.cache import BLOCK_SIZE
from foveal.engine.messages import EngineCoreRequest
from foveal.engine.structured_output import StructuredOutputGrammar
from foveal.protocol.prompt import PlacedTile


class Sequence:
    def __init__(
        self, request: EngineCoreRequest, grammar: StructuredOutputGrammar | None = None
    ) -> None:
        self.request, self.grammar = request, grammar
        self.prompt = request.prompt
        self.token_ids = list(request.prompt.token_ids)
        self.num_computed = 0  # tokens whose keys and values are in `blocks`
        self.num_cached: int | None = None  # prompt tokens found in the prefix cache
        self.blocks: list[int] = []
        self.hashes: list[bytes] = []  # one for each full block of `token_ids`
        self.tiles_queried: set[bytes] = set()  # so that each counts once in the metrics
        self._hash_full_blocks()

    def __len__(self) -> int:
        return len(self.token_ids)

    @property
    def output_ids(self) -> list[int]:
        return self.token_ids[len(self.prompt.token_ids) :]

    @property
    def num_outputs(self) -> int:
        return len(self) - len(self.prompt.token_ids)

    @property
    def num_blocks_needed(self) -> int:
        return -(-len(self) // BLOCK_SIZE)

    @property
    def next_tiles(self) -> list[PlacedTile]:
        """The tile that its next token belongs to, as a list of one or none."""
        return list(self.prompt.tiles_between(self.num_computed, self.num_computed + 1))

    def append(self, token_id: int) -> None:
        self.token_ids.append(token_id)
        self._hash_full_blocks()

    def _hash_full_blocks(self) -> None:
        for start in range(len(self.hashes) * BLOCK_SIZE, len(self) - BLOCK_SIZE + 1, BLOCK_SIZE):
            digest = hashlib.sha256(self.hashes[-1] if self.hashes else self.prompt.salt)
            digest.update(array("q", self.token_ids[start : start + BLOCK_SIZE]))
            # All images have the same token ids, so the hash covers the tiles as well.
            for tile in self.prompt.tiles_between(start, start + BLOCK_SIZE):
                digest.update(tile.key)
            self.hashes.append(digest.digest())
