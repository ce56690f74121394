"""Chooses the tiles that each step encodes, within a budget of pixels."""

from typing import Any
from weakref import WeakKeyDictionary

from foveal.config.cache import BLOCK_SIZE
from foveal.config.scheduler import SchedulerConfig
from foveal.engine.scheduling.outputs import EncoderWork, ScheduledRequest, SchedulerOutput
from foveal.engine.scheduling.sequence import Sequence
from foveal.protocol.prompt import PlacedTile, Tile
from foveal.utils.lru import LruCache

_MAX_PAUSED_TILES = 2  # each holds the encoder's activations
_WORTHWHILE_CHUNK = 512  # tokens; a shorter one spends much of its time reading the weights


class EncoderScheduler:
    """Says how far into its prompt a sequence may go, given the tiles that are encoded.

    The runner fills the encoder cache, and this evicts from it. On a CPU a tile takes several
    steps, and between them it is paused.
    """

    def __init__(self, config: SchedulerConfig, cache: LruCache[Any]) -> None:
        self._config = config
        self._cache = cache
        self._paused: dict[Sequence, bytes] = {}  # the half-encoded tile that each waits for
        # The tiles that each sequence has looked up, so that the metrics count them once.
        self._queried: WeakKeyDictionary[Sequence, set[bytes]] = WeakKeyDictionary()

    def begin_step(self) -> EncoderWork:
        self._paused = {seq: key for seq, key in self._paused.items() if seq.is_running}
        return EncoderWork(paused_tiles=set(self._paused.values()))

    def schedule(
        self, step: SchedulerOutput, sequence: Sequence, stop: int
    ) -> tuple[int, tuple[bytes, ...]]:
        """Adds the tiles before token `stop` to the step, as far as the budget goes.

        Returns where the sequence's chunk ends, and the keys of the tiles that it waits for.
        """
        start = sequence.num_computed
        awaited: list[bytes] = []
        if self._config.is_bidirectional:
            for placed in sequence.prompt.tiles_between(start, stop):
                if not self._add_tile(step, sequence, placed, awaited):
                    return start, tuple(awaited)
            return stop, tuple(awaited)
        for number, placed in enumerate(sequence.prompt.tiles_between(start, stop)):
            tile_start = max(start, int(placed.mm_positions[0]))
            if placed.is_bidirectional and placed.mm_positions[-1] >= stop:
                return tile_start, tuple(awaited)
            if not self._add_tile(step, sequence, placed, awaited):
                # Small tiles are encoded one step after another, and then computed together.
                is_gathering = number > 0 and awaited and tile_start - start < _WORTHWHILE_CHUNK
                return start if is_gathering else tile_start, tuple(awaited)
            # The text before a slow tile is computed now, as other prompts may wait for its blocks.
            is_slow = number == 0 and self._paused.get(sequence) in awaited
            if is_slow and tile_start // BLOCK_SIZE > start // BLOCK_SIZE:
                return tile_start, ()
        return stop, tuple(awaited)

    def note_unfinished(self, request: ScheduledRequest) -> None:
        """Remembers which tile kept a request out of its step."""
        for key in request.awaited_tiles:
            if key not in self._cache:
                self._paused[request.sequence] = key
                return

    def end_step(self, running: list[Sequence]) -> None:
        """Evicts what is past the cache's size, but no tile that a running sequence has reached."""
        self._paused = {seq: key for seq, key in self._paused.items() if key not in self._cache}
        if self._cache.nbytes <= self._cache.max_bytes:
            return
        in_use = set()
        for sequence in running:
            for placed in self._next_tiles(sequence):
                in_use.add(placed.key)
                in_use.update(key for key, _ in placed.parts)
        self._cache.trim(keep=in_use)

    def has_tiles_left(self, sequence: Sequence) -> bool:
        tiles = sequence.prompt.tiles_between(sequence.num_computed, sequence.num_tokens)
        return any(placed.key not in self._cache for placed in tiles)

    def count_done(self, sequence: Sequence) -> int:
        """Counts the tiles that have been through the encoder, for a progress bar."""
        prompt = sequence.prompt
        num_done = prompt.encoder_tile_offsets[prompt.count_tiles_before(sequence.num_computed)]
        for placed in self._next_tiles(sequence):
            if placed.key not in self._cache:
                return num_done + sum(key in self._cache for key, _ in placed.parts)
            num_done += len(placed.parts) or 1
        return num_done

    def _add_tile(
        self, step: SchedulerOutput, sequence: Sequence, placed: PlacedTile, awaited: list[bytes]
    ) -> bool:
        """Adds as many of a tile's parts as the budget allows, and says if it will be complete."""
        work = step.encoder
        is_cached = placed.key in self._cache
        queried = self._queried.setdefault(sequence, set())
        for key, tile in placed.parts or [(placed.key, placed.tile)]:
            is_new = not (is_cached or key in self._cache or key in work.tiles)
            if is_new:
                if not self._has_room(work, key, tile):
                    return False
                work.tiles[key] = tile
                work.num_pixels += tile.num_pixels
                if sequence.placed_lora and sequence.placed_lora.lora.adapts_encoder:
                    work.loras[key] = sequence.placed_lora
            if key in work.tiles:
                awaited.append(key)
            if key not in queried:
                queried.add(key)
                step.stats.encoder_queries += 1
                if not is_new:
                    step.stats.encoder_hits += 1
        if placed.parts and not is_cached:
            work.merges[placed.key] = placed
            awaited.append(placed.key)
        return True

    def _has_room(self, work: EncoderWork, key: bytes, tile: Tile) -> bool:
        if len(work.paused_tiles) >= _MAX_PAUSED_TILES and key not in work.paused_tiles:
            return False
        num_encoders = self._config.num_encoders
        if len(work.tiles) < num_encoders:  # each takes one tile, however large
            return True
        return work.num_pixels + tile.num_pixels <= num_encoders * self._config.max_num_pixels

    def _next_tiles(self, sequence: Sequence) -> list[PlacedTile]:
        """Returns the tiles that may have been encoded for a sequence's next chunk."""
        start = sequence.num_computed
        length = sequence.num_tokens if self._config.is_bidirectional else _WORTHWHILE_CHUNK
        return list(sequence.prompt.tiles_between(start, start + length))
