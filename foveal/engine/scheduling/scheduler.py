"""Chooses each step's work, within one budget of tokens and one of pixels.

There is no prefill or decode phase. A sequence's count of computed tokens catches up with its
length, and whenever it does, a token is sampled.
"""

from collections import deque
from typing import Any, Literal

from foveal.config.cache import BLOCK_SIZE, CacheConfig
from foveal.config.scheduler import SchedulerConfig
from foveal.engine.messages import EngineCoreOutput, EngineCoreOutputs, EngineCoreRequest, Token
from foveal.engine.scheduling.block_pool import BlockPool
from foveal.engine.scheduling.outputs import RunnerOutput, ScheduledRequest, SchedulerOutput
from foveal.engine.scheduling.recurrent_cache import RecurrentCache
from foveal.engine.scheduling.sequence import Sequence
from foveal.engine.structured_output import StructuredOutputGrammar
from foveal.protocol.prompt import PlacedTile
from foveal.utils.lru import LruCache


class Scheduler:
    """The runner fills `encoder_cache`. The scheduler looks tiles up in it, and evicts them."""

    def __init__(
        self, config: SchedulerConfig, cache_config: CacheConfig, encoder_cache: LruCache[Any]
    ) -> None:
        self.config, self._max_model_len = config, cache_config.max_model_len
        self.pool = BlockPool(cache_config.num_blocks, cache_config.num_usual_blocks)
        self.states = RecurrentCache(cache_config.num_states) if cache_config.num_states else None
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # oldest first
        self._encoder_cache = encoder_cache

    def add_request(
        self, request: EngineCoreRequest, grammar: StructuredOutputGrammar | None = None
    ) -> None:
        if not 0 < len(request.prompt.token_ids) < self._max_model_len:
            raise ValueError("the prompt is empty or leaves no room for an answer")
        self.waiting.append(Sequence(request, grammar))

    def abort_request(self, request_id: int) -> None:
        for sequence in [*self.running, *self.waiting]:
            if sequence.request.id == request_id:
                self._remove(sequence)
                if sequence.grammar:
                    sequence.grammar.cancel()

    def schedule(self) -> SchedulerOutput:
        step = SchedulerOutput()
        self._grow_or_preempt(step)
        # Decode requests go first, or one long prompt would take the whole budget from them.
        for sequence in sorted(self.running, key=lambda s: len(s) - s.num_computed > 1):
            self._schedule_chunk(step, sequence)
        if not step.stats.preemptions:
            self._admit_waiting(step)
        return step

    def update_from_output(self, step: SchedulerOutput, result: RunnerOutput) -> EngineCoreOutputs:
        """Records what the runner did, and returns an output for each scheduled request."""
        outputs = [self._update_request(scheduled, step, result) for scheduled in step.requests]
        if self._encoder_cache.nbytes > self._encoder_cache.max_bytes:
            self._encoder_cache.trim(keep=self._tiles_in_use())
        usage = 1 - self.pool.num_free / self.pool.num_blocks
        return EngineCoreOutputs(outputs, step.stats, len(self.running), len(self.waiting), usage)

    def _grow_or_preempt(self, step: SchedulerOutput) -> None:
        """Finds a slot for each running sequence's new token, preempting the youngest if needed."""
        for sequence in self.running:
            while sequence.blocks and len(sequence.blocks) < sequence.num_blocks_needed:
                if block := self.pool.allocate(1):
                    sequence.blocks += block
                else:
                    youngest = self.running[-1]
                    self._remove(youngest)
                    self.waiting.appendleft(youngest)
                    step.stats.preemptions += 1

    def _admit_waiting(self, step: SchedulerOutput) -> None:
        for sequence in list(self.waiting):
            if len(self.running) == self.config.max_num_seqs or not self._tokens_left(step):
                return
            if sequence.grammar and not sequence.grammar.is_ready:
                continue
            # The last token is always recomputed: its logits are not cached.
            hashes = sequence.hashes[: (len(sequence) - 1) // BLOCK_SIZE]
            cached = self.pool.find_cached(hashes)
            if len(cached) < len(hashes) and self._will_compute(len(cached), hashes[len(cached)]):
                continue
            num_matched = len(cached) * BLOCK_SIZE
            if self.states:
                del cached[self.states.count_resumable(sequence, len(cached)) :]
            # The whole prompt gets its blocks now, so a newer one cannot stop it half-way.
            blocks = self.pool.allocate(sequence.num_blocks_needed - len(cached), cached)
            if blocks is None:
                return
            sequence.blocks, sequence.num_computed = blocks, len(cached) * BLOCK_SIZE
            if self.states:
                self.states.admit(sequence, num_matched)
            if sequence.num_cached is None:
                sequence.num_cached = sequence.num_computed
                step.stats.prefix_queries += len(sequence)
                step.stats.prefix_hits += sequence.num_computed
            self.waiting.remove(sequence)
            self.running.append(sequence)
            self._schedule_chunk(step, sequence)

    def _will_compute(self, index: int, block_hash: bytes) -> bool:
        """Says whether a running sequence will compute this block, so that waiting saves work."""
        return any(
            s.num_computed // BLOCK_SIZE <= index < len(s.hashes) and s.hashes[index] == block_hash
            for s in self.running
        )

    def _schedule_chunk(self, step: SchedulerOutput, sequence: Sequence) -> None:
        """Adds as many of a sequence's uncomputed tokens as both budgets allow."""
        start = sequence.num_computed
        end = self.states.next_boundary(sequence) if self.states else len(sequence)
        stop = min(end, start + self._tokens_left(step))
        if stop == start:
            return
        awaited: list[bytes] = []
        for placed in sequence.prompt.tiles_between(start, stop):
            would_split = placed.is_bidirectional and placed.mm_positions[-1] >= stop
            if would_split or not self._schedule_tile(step, sequence, placed, awaited):
                stop = max(start, int(placed.mm_positions[0]))
                break
        if stop > start or awaited:
            states = self.states.begin_chunk(sequence) if self.states and stop > start else None
            samples = stop == len(sequence)
            scheduled = ScheduledRequest(sequence, start, stop, samples, tuple(awaited), states)
            step.requests.append(scheduled)
            step.num_tokens += stop - start

    def _schedule_tile(
        self, step: SchedulerOutput, sequence: Sequence, placed: PlacedTile, awaited: list[bytes]
    ) -> bool:
        """Adds as many of a tile's parts as the budget allows, and says if it will be complete."""
        is_cached, num_encoders = placed.key in self._encoder_cache, self.config.num_encoders
        for key, tile in placed.parts or [(placed.key, placed.tile)]:
            is_new = not (is_cached or key in self._encoder_cache or key in step.tiles)
            if is_new:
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

    def _tokens_left(self, step: SchedulerOutput) -> int:
        return self.config.max_num_batched_tokens - step.num_tokens

    def _update_request(
        self, scheduled: ScheduledRequest, step: SchedulerOutput, result: RunnerOutput
    ) -> EngineCoreOutput:
        sequence, request_id = scheduled.sequence, scheduled.request_id
        if request_id in result.errors:
            self._fail(sequence)
            return EngineCoreOutput(request_id, error=result.errors[request_id])
        if request_id in result.computed:
            self._commit_chunk(scheduled)
        token = result.computed.get(request_id)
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

    def _commit_chunk(self, scheduled: ScheduledRequest) -> None:
        """Marks a chunk as computed, and puts the blocks that it filled in the prefix cache."""
        sequence = scheduled.sequence
        sequence.num_computed = scheduled.stop
        for i in range(scheduled.start // BLOCK_SIZE, scheduled.stop // BLOCK_SIZE):
            self.pool.cache_block(sequence.blocks[i], sequence.hashes[i])
        if self.states:
            self.states.end_chunk(sequence)

    def _append_token(self, sequence: Sequence, token: Token) -> Literal["stop", "length"] | None:
        """Appends a sampled token. If that ends the sequence, removes it and returns why."""
        sequence.append(token.id)
        is_stop = token.id in sequence.request.stop_token_ids
        is_full = len(sequence) == self._max_model_len
        if is_stop or is_full or sequence.num_outputs == sequence.request.sampling.max_tokens:
            self._remove(sequence)
            return "stop" if is_stop else "length"
        return None

    def _fail(self, sequence: Sequence) -> None:
        """Removes a sequence and evicts its blocks, which may hold NaNs."""
        for block in sequence.blocks:
            self.pool.evict(block)
        if self.states:
            self.states.evict(sequence.hashes)
        self._remove(sequence)

    def _remove(self, sequence: Sequence) -> None:
        (self.running if sequence.blocks else self.waiting).remove(sequence)
        self.pool.free(sequence.blocks)
        if self.states:
            self.states.free(sequence)
        sequence.blocks, sequence.num_computed = [], 0

    def _tiles_in_use(self) -> set[bytes]:
        """Returns the tiles that a running sequence is in the middle of, and their parts."""
        reached = [tile for sequence in self.running for tile in sequence.next_tiles]
        return {tile.key for tile in reached} | {key for t in reached for key, _ in t.parts}

    def _count_tiles_done(self, sequence: Sequence) -> int:
        """Counts the tiles that have been through the encoder, for a progress bar."""
        passed = (t for t in sequence.prompt.tiles if t.mm_positions[-1] < sequence.num_computed)
        parts = (key for tile in sequence.next_tiles for key, _ in tile.parts)
        num_parts_done = sum(key in self._encoder_cache for key in parts)
        return sum(len(placed.tile.parts) or 1 for placed in passed) + num_parts_done
