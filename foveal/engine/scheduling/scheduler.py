"""Chooses each step's work, within one budget of tokens and one of pixels.

There is no prefill or decode phase. A sequence's count of computed tokens catches up with its
length, and whenever it does, a token is sampled.

A step passes through `schedule`, `advance` and `update_from_output`. The next one can be scheduled
after `advance`, before this one's tokens are known.
"""

from typing import Any

from foveal.config.cache import BLOCK_SIZE, CacheConfig
from foveal.config.scheduler import SchedulerConfig
from foveal.engine.messages import (
    EngineCoreOutput,
    EngineCoreOutputs,
    EngineCoreRequest,
    SchedulerStats,
)
from foveal.engine.scheduling.lanes import Lanes, Turn
from foveal.engine.scheduling.outputs import Launch, RunnerOutput, ScheduledRequest, SchedulerOutput
from foveal.engine.scheduling.residency import Residency
from foveal.engine.scheduling.sequence import WORTHWHILE_CHUNK, Sequence
from foveal.engine.scheduling.speculation import choose_lengths
from foveal.engine.structured_output import StructuredOutputGrammar
from foveal.errors import FovealError
from foveal.protocol.prompt import PlacedTile
from foveal.utils.lru import LruCache

_MAX_PAUSED_TILES = 2  # each holds the encoder's activations


class Scheduler:
    """The runner fills `encoder_cache`. The scheduler looks tiles up in it, and evicts them."""

    def __init__(
        self, config: SchedulerConfig, cache_config: CacheConfig, encoder_cache: LruCache[Any]
    ) -> None:
        self.config, self._max_model_len = config, cache_config.max_model_len
        self.residency = Residency(config, cache_config)
        self.lanes = Lanes(config, encoder_cache)
        self._encoder_cache = encoder_cache

    @property
    def has_work(self) -> bool:
        return bool(self.residency.sequences)

    @property
    def has_predictions(self) -> bool:
        """Whether the next step could draft from a prediction, if it knew this one's tokens."""
        running = self.residency.running
        has_room = len(running) < self.config.max_draft_rows
        return has_room and any(sequence.request.prediction for sequence in running)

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
        if residency.num_waiting and not step.stats.preemptions:
            residency.admit_waiting(step.stats)
        step.paused_tiles = {s.paused_tile for s in residency.running if s.paused_tile}
        for turn in self.lanes.turns(residency.running, residency.has_siblings):
            step.turn = turn
            self._schedule_turn(step, turn)
            if step.requests:
                break
        if 0 < step.num_tokens == len(step.requests) < self.config.max_draft_rows:
            self._add_drafts(step)
        return step

    def accept_drafts(self, step: SchedulerOutput) -> SchedulerOutput | None:
        """Returns the rows whose draft token has just been sampled, as a step that has been run."""
        accepted = [
            request.next_row()
            for request in step.requests
            if request.draft and not request.sequence.is_finished
            if request.sequence.token_ids[request.stop :] == [request.draft[0]]
        ]
        return SchedulerOutput(accepted, is_verifying=True) if accepted else None

    def advance(self, step: SchedulerOutput, launch: Launch) -> list[EngineCoreOutput]:
        """Counts a launched step's tokens as computed. Returns the outputs of those that failed.

        The step before must have been updated from, because snapshots are found by their tokens.
        """
        failures, residency, errors, deferred = [], self.residency, launch.errors, launch.deferred
        for request in step.requests:
            sequence = request.sequence
            if sequence.is_finished:  # by the step before, so this one's work for it is dropped
                continue
            if errors and sequence.request_id in errors:
                failures.append(self._fail(sequence, errors[sequence.request_id]))
            elif deferred and sequence.request_id in deferred:
                unfinished = (k for k in request.awaited_tiles if k not in self._encoder_cache)
                sequence.paused_tile = next(unfinished, None)
            else:
                sequence.num_computed = request.stop
                if residency.states:
                    residency.states.end_chunk(sequence)
                # A last token is never computed, so it needs no place.
                if request.samples and request.stop + 1 < sequence.max_num_tokens:
                    sequence.num_tokens += 1
        for sequence in residency.running if step.tiles or step.merges else ():
            if sequence.paused_tile and sequence.paused_tile in self._encoder_cache:
                sequence.paused_tile = None
        if self._encoder_cache.nbytes > self._encoder_cache.max_bytes:
            self._encoder_cache.trim(keep=self._tiles_in_use())
        return failures

    def update_from_output(
        self, step: SchedulerOutput, result: RunnerOutput
    ) -> list[EngineCoreOutput]:
        """Appends a step's tokens, and returns an output for each request that is still open."""
        if step.turn:
            self.lanes.charge(step.turn, result.seconds)
        outputs, tokens, errors = [], result.tokens, result.errors
        for request in step.requests:
            sequence, seconds = request.sequence, 0.0
            if sequence.is_finished:
                continue
            if errors and sequence.request_id in errors:
                outputs.append(self._fail(sequence, errors[sequence.request_id]))
                continue
            if request.awaited_tiles:
                fraction = len(step.tiles.keys() & request.awaited_tiles) / (len(step.tiles) or 1)
                seconds = fraction * result.encoder_seconds
            if sequence.num_computed // BLOCK_SIZE > sequence.num_verified_blocks:
                self.residency.verify(sequence)
            if token := tokens.get(sequence.request_id):
                reason, num_tiles = sequence.append(token.id), sequence.num_encoder_tiles
                if reason:
                    self.residency.remove(sequence)
            else:
                reason, num_tiles = None, self._count_tiles_done(sequence)
            output = EngineCoreOutput(
                sequence.request_id,
                token,
                reason,
                None,
                sequence.num_cached or 0,
                num_tiles,
                seconds,
            )
            if request.draft and token:
                num_tried = 0 if step.is_verifying else len(request.draft)
                output = output._replace(
                    num_draft_tokens=num_tried, was_drafted=token.id == request.draft[0]
                )
            outputs.append(output)
        return outputs

    def report(self, outputs: list[EngineCoreOutput], stats: SchedulerStats) -> EngineCoreOutputs:
        residency, pool = self.residency, self.residency.pool
        pools = [pool, residency.windows.pool] if residency.windows else [pool]
        usage = max(1 - pool.num_free / pool.num_blocks for pool in pools)
        load = len(residency.running), residency.num_waiting, usage
        return EngineCoreOutputs(outputs, stats, *load)

    def _schedule_turn(self, step: SchedulerOutput, turn: Turn) -> None:
        max_tokens, states = self.config.max_num_batched_tokens, self.residency.states
        others = []
        # Decode requests go first, or one long prompt would take the whole budget from them.
        for sequence in turn.sequences:
            start = sequence.num_computed
            if sequence.num_prompt_tokens <= start == sequence.num_tokens - 1:
                indices = states.begin_chunk(sequence) if states else None
                step.requests.append(
                    ScheduledRequest(sequence, start, start + 1, True, (), indices)
                )
            else:
                others.append(sequence)
        step.num_tokens = len(step.requests)
        large_tokens_left = turn.max_large_tokens
        for sequence in sorted(others, key=lambda s: s.num_uncomputed > 1):
            if sequence.num_uncomputed > 1 and sequence.group in turn.large:
                budget = min(max_tokens - step.num_tokens, large_tokens_left)
                large_tokens_left -= self._schedule_chunk(step, sequence, budget)
            else:
                self._schedule_chunk(step, sequence, max_tokens - step.num_tokens)

    def _add_drafts(self, step: SchedulerOutput) -> None:
        """Drafts for a step that only decodes, from tokens that are all known."""
        sequences = [request.sequence for request in step.requests]
        if not all(s.num_outputs and s.num_computed + 1 == len(s.token_ids) for s in sequences):
            return
        most, config = self.config.max_draft_tokens, self.config
        drafts = [
            s.drafter.propose(s.token_ids, min(most, s.max_num_tokens - s.num_tokens - 1))
            for s in sequences
        ]
        for i, length in enumerate(choose_lengths(drafts, config.row_cost, config.max_draft_rows)):
            if length and (room := self.residency.reserve_ahead(sequences[i], length)):
                step.requests[i].draft = drafts[i].token_ids[:room]
                step.num_draft_tokens += room

    def _schedule_chunk(self, step: SchedulerOutput, sequence: Sequence, budget: int) -> int:
        """Adds as many of a sequence's uncomputed tokens as both budgets allow, and counts them."""
        start, states = sequence.num_computed, self.residency.states
        stop = min(
            states.next_boundary(sequence) if states else sequence.num_tokens, start + budget
        )
        if self.residency.windows:
            stop = self.residency.windows.extend(sequence, stop)
        awaited: list[bytes] = []
        for i, placed in enumerate(sequence.prompt.tiles_between(start, stop)):
            first = max(start, int(placed.mm_positions[0]))
            if placed.is_bidirectional and placed.mm_positions[-1] >= stop:
                stop = first
                break
            if not self._schedule_tile(step, sequence, placed, awaited):
                # Small tiles are encoded one step after another, and then computed together.
                stop = start if i and awaited and first - start < WORTHWHILE_CHUNK else first
                break
            # The text before a slow tile is computed now, as other prompts may wait for its blocks.
            is_slow = i == 0 and sequence.paused_tile in awaited
            if is_slow and first // BLOCK_SIZE > start // BLOCK_SIZE:
                stop, awaited = first, []
                break
        if stop > start or awaited:
            indices = states.begin_chunk(sequence) if states and stop > start else None
            samples = stop == sequence.num_tokens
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

    def _fail(self, sequence: Sequence, error: FovealError) -> EngineCoreOutput:
        self.residency.remove_failed(sequence)
        return EngineCoreOutput(sequence.request_id, error=error)

    def _tiles_in_use(self) -> set[bytes]:
        """Returns the tiles that running sequences have reached, and their parts."""
        reached = [tile for sequence in self.residency.running for tile in sequence.next_tiles]
        return {tile.key for tile in reached} | {key for t in reached for key, _ in t.parts}

    def _count_tiles_done(self, sequence: Sequence) -> int:
        """Counts the tiles that have been through the encoder, for a progress bar."""
        prompt, cache = sequence.prompt, self._encoder_cache
        num_done = prompt.encoder_tile_offsets[prompt.count_tiles_before(sequence.num_computed)]
        for tile in sequence.next_tiles:
            if tile.key not in cache:
                return num_done + sum(key in cache for key, _ in tile.parts)
            num_done += len(tile.parts) or 1
        return num_done
