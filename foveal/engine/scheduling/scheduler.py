"""Chooses each step's work, within one budget of tokens and one of pixels.

There is no prefill or decode phase. A sequence's count of computed tokens catches up with its
length, and whenever it does, a token is sampled.
"""

from typing import Any, Literal

from foveal.config.cache import BLOCK_SIZE, CacheConfig
from foveal.config.scheduler import SchedulerConfig
from foveal.engine.messages import EngineCoreOutput, EngineCoreOutputs, EngineCoreRequest, Token
from foveal.engine.scheduling.lanes import Lanes, Turn
from foveal.engine.scheduling.outputs import RunnerOutput, ScheduledRequest, SchedulerOutput
from foveal.engine.scheduling.residency import Residency
from foveal.engine.scheduling.sequence import Sequence
from foveal.engine.structured_output import StructuredOutputGrammar
from foveal.protocol.prompt import PlacedTile
from foveal.utils.lru import LruCache

_MAX_PAUSED_TILES = 2  # each holds the encoder's activations


class Scheduler:
    """The runner fills `encoder_cache`. The scheduler looks tiles up in it, and evicts them."""

    _turn: Turn  # of the step in progress

    def __init__(
        self, config: SchedulerConfig, cache_config: CacheConfig, encoder_cache: LruCache[Any]
    ) -> None:
        self.config, self._max_model_len = config, cache_config.max_model_len
        self.residency = Residency(config.max_num_seqs, cache_config)
        self.lanes = Lanes(config, encoder_cache)
        self._encoder_cache = encoder_cache

    @property
    def has_work(self) -> bool:
        return bool(self.residency.sequences)

    def add_request(
        self, request: EngineCoreRequest, grammar: StructuredOutputGrammar | None = None
    ) -> None:
        if not 0 < len(request.prompt.token_ids) < self._max_model_len:
            raise ValueError("the prompt is empty or leaves no room for an answer")
        self.residency.add(request, grammar)

    def abort_request(self, request_id: int) -> None:
        if sequence := self.residency.sequences.get(request_id):
            self.residency.remove(sequence)

    def schedule(self) -> SchedulerOutput:
        step, residency = SchedulerOutput(), self.residency
        residency.grow_or_preempt(step.stats)
        if not step.stats.preemptions:
            residency.admit_waiting(step.stats)
        step.paused_tiles = {s.paused_tile for s in residency.running if s.paused_tile}
        for turn in self.lanes.turns(residency.running):
            self._turn = turn
            self._schedule_turn(step, turn)
            if step.requests:
                break
        return step

    def update_from_output(self, step: SchedulerOutput, result: RunnerOutput) -> EngineCoreOutputs:
        """Records what the runner did, and returns an output for each scheduled request."""
        self.lanes.charge(self._turn, result.seconds)
        outputs = [self._update_request(scheduled, step, result) for scheduled in step.requests]
        running, pool = self.residency.running, self.residency.pool
        for sequence in running:
            if sequence.paused_tile and sequence.paused_tile in self._encoder_cache:
                sequence.paused_tile = None
        if self._encoder_cache.nbytes > self._encoder_cache.max_bytes:
            self._encoder_cache.trim(keep=self._tiles_in_use())
        load = len(running), self.residency.num_waiting, 1 - pool.num_free / pool.num_blocks
        return EngineCoreOutputs(outputs, step.stats, *load)

    def _schedule_turn(self, step: SchedulerOutput, turn: Turn) -> None:
        large_tokens_left = turn.max_large_tokens
        # Decode requests go first, or one long prompt would take the whole budget from them.
        for sequence in sorted(turn.sequences, key=lambda s: s.num_uncomputed > 1):
            tokens_left = self.config.max_num_batched_tokens - step.num_tokens
            if sequence.num_uncomputed > 1 and sequence.group in turn.large:
                budget = min(tokens_left, large_tokens_left)
                large_tokens_left -= self._schedule_chunk(step, sequence, budget)
            else:
                self._schedule_chunk(step, sequence, tokens_left)

    def _schedule_chunk(self, step: SchedulerOutput, sequence: Sequence, budget: int) -> int:
        """Adds as many of a sequence's uncomputed tokens as both budgets allow, and counts them."""
        start, states = sequence.num_computed, self.residency.states
        stop = min(states.next_boundary(sequence) if states else len(sequence), start + budget)
        awaited: list[bytes] = []
        for placed in sequence.prompt.tiles_between(start, stop):
            first, num_earlier = max(start, int(placed.mm_positions[0])), len(awaited)
            would_split = placed.is_bidirectional and placed.mm_positions[-1] >= stop
            if would_split or not self._schedule_tile(step, sequence, placed, awaited):
                stop = first
                break
            # The blocks before a slow tile are computed now, as other prompts may wait for them.
            is_slow = sequence.paused_tile in awaited[num_earlier:]
            if is_slow and first // BLOCK_SIZE > start // BLOCK_SIZE:
                stop, awaited = first, awaited[:num_earlier]
                break
        if stop > start or awaited:
            indices = states.begin_chunk(sequence) if states and stop > start else None
            samples = stop == len(sequence)
            scheduled = ScheduledRequest(sequence, start, stop, samples, tuple(awaited), indices)
            step.requests.append(scheduled)
            step.num_tokens += stop - start
        return stop - start

    def _schedule_tile(
        self, step: SchedulerOutput, sequence: Sequence, placed: PlacedTile, awaited: list[bytes]
    ) -> bool:
        """Adds as many of a tile's parts as the budget allows, and says if it will be complete."""
        is_cached, num_encoders = placed.key in self._encoder_cache, self.config.num_encoders
        for key, tile in placed.parts or [(placed.key, placed.tile)]:
            is_new = not (is_cached or key in self._encoder_cache or key in step.tiles)
            if is_new:
                if len(step.paused_tiles) >= _MAX_PAUSED_TILES and key not in step.paused_tiles:
                    return False
                room = num_encoders * self.config.max_num_pixels - step.num_pixels
                if len(step.tiles) >= num_encoders and tile.num_pixels > room:
                    return False
                step.tiles[key] = tile
                step.num_pixels += tile.num_pixels
            if key in step.tiles:
                awaited.append(key)
            if key not in sequence.tiles_queried:
                sequence.tiles_queried.add(key)
                step.stats.encoder_queries += 1
                step.stats.encoder_hits += not is_new
        if placed.parts and not is_cached:
            step.merges[placed.key] = placed
            awaited.append(placed.key)
        return True

    def _update_request(
        self, scheduled: ScheduledRequest, step: SchedulerOutput, result: RunnerOutput
    ) -> EngineCoreOutput:
        sequence, request_id = scheduled.sequence, scheduled.request_id
        if request_id in result.errors:
            self.residency.remove_failed(sequence)
            return EngineCoreOutput(request_id, error=result.errors[request_id])
        token = result.computed.get(request_id)
        if request_id in result.computed:
            self.residency.commit(sequence, scheduled.stop, is_verified=token is not None)
        else:
            unfinished = (key for key in scheduled.awaited_tiles if key not in self._encoder_cache)
            sequence.paused_tile = next(unfinished, None)
        encoder_fraction = len(step.tiles.keys() & scheduled.awaited_tiles) / (len(step.tiles) or 1)
        return EngineCoreOutput(
            request_id,
            token,
            finish_reason=self._append_token(sequence, token) if token else None,
            num_cached_tokens=sequence.num_cached or 0,
            num_tiles_done=(
                sequence.prompt.num_encoder_tiles if token else self._count_tiles_done(sequence)
            ),
            encoder_seconds=encoder_fraction * result.encoder_seconds,
        )

    def _append_token(self, sequence: Sequence, token: Token) -> Literal["stop", "length"] | None:
        """Appends a sampled token. If that ends the sequence, removes it and returns why."""
        sequence.append(token.id)
        is_stop = token.id in sequence.request.stop_token_ids
        is_full = len(sequence) == self._max_model_len
        if is_stop or is_full or sequence.num_outputs == sequence.request.sampling.max_tokens:
            self.residency.remove(sequence)
            return "stop" if is_stop else "length"
        return None

    def _tiles_in_use(self) -> set[bytes]:
        """Returns the tiles that a running sequence is in the middle of, and their parts."""
        reached = [tile for sequence in self.residency.running for tile in sequence.next_tiles]
        return {tile.key for tile in reached} | {key for t in reached for key, _ in t.parts}

    def _count_tiles_done(self, sequence: Sequence) -> int:
        """Counts the tiles that have been through the encoder, for a progress bar."""
        prompt = sequence.prompt
        parts = (key for tile in sequence.next_tiles for key, _ in tile.parts)
        num_parts_done = sum(key in self._encoder_cache for key in parts)
        return (
            prompt.encoder_tile_offsets[prompt.count_tiles_before(sequence.num_computed)]
            + num_parts_done
        )
