"""Chooses each step's work, within one budget of tokens and one of pixels.

There is no prefill or decode phase: a sequence's count of computed tokens catches up with its
length, and whenever it does, a token is sampled.
"""

from collections import deque
from collections.abc import Container
from dataclasses import dataclass, field
from typing import Literal

from foveal.engine.messages import Capacity, EngineCoreRequest, SchedulerStats
from foveal.engine.scheduling.block_pool import BlockPool
from foveal.engine.scheduling.recurrent_cache import RecurrentCache
from foveal.engine.scheduling.sequence import Sequence
from foveal.engine.structured_output import StructuredOutputGrammar
from foveal.protocol.prompt import BLOCK_SIZE, PlacedTile, Tile


@dataclass(frozen=True)
class ScheduledRequest:
    """It has no tokens if its sequence only gets some of an image's tiles encoded."""

    sequence: Sequence
    start: int
    stop: int
    samples: bool  # it reaches the sequence's end
    awaited: tuple[bytes, ...] = ()  # the tiles that this step makes for it
    states: tuple[int, int] | None = None  # the slots that recurrent layers read and write

    @property
    def tiles(self) -> list[PlacedTile]:
        return list(self.sequence.prompt.tiles_between(self.start, self.stop))


@dataclass
class SchedulerOutput:
    chunks: list[ScheduledRequest] = field(default_factory=list)
    tiles: dict[bytes, Tile] = field(default_factory=dict)  # to encode first
    merges: dict[bytes, PlacedTile] = field(default_factory=dict)  # to put together next
    num_tokens: int = 0
    num_pixels: int = 0
    counts: SchedulerStats = field(default_factory=SchedulerStats)


class Scheduler:
    def __init__(self, capacity: Capacity, encoded: Container[bytes]) -> None:
        self.capacity = capacity
        self.pool = BlockPool(capacity.num_blocks, capacity.num_usual_blocks)
        self.states = RecurrentCache(capacity.num_states) if capacity.num_states else None
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # oldest first
        self._encoded = encoded

    def add(
        self, request: EngineCoreRequest, grammar: StructuredOutputGrammar | None = None
    ) -> None:
        if not 0 < len(request.prompt.token_ids) < self.capacity.max_model_len:
            raise ValueError("the prompt is empty or leaves no room for an answer")
        self.waiting.append(Sequence(request, grammar))

    def abort(self, request_id: int) -> None:
        for sequence in [*self.running, *self.waiting]:
            if sequence.request.id == request_id:
                self._remove(sequence)
                if sequence.grammar:
                    sequence.grammar.cancel()

    def schedule(self) -> SchedulerOutput:
        plan = SchedulerOutput()
        self._make_room(plan)
        # Streams before prompts, or one long prompt would take the whole budget from them.
        for sequence in sorted(self.running, key=lambda s: len(s) - s.num_computed > 1):
            self._add_chunk(plan, sequence)
        if not plan.counts.preemptions:
            self._admit(plan)
        return plan

    def advance(
        self, chunk: ScheduledRequest, token_id: int | None
    ) -> Literal["stop", "length"] | None:
        """Record a computed chunk and the token it led to. Says why, if that ends the sequence."""
        sequence = chunk.sequence
        sequence.num_computed = chunk.stop
        for i in range(chunk.start // BLOCK_SIZE, chunk.stop // BLOCK_SIZE):
            self.pool.cache_block(sequence.blocks[i], sequence.hashes[i])
        if self.states and chunk.states:
            self.states.end_chunk(sequence)
        if token_id is None:
            return None
        sequence.append(token_id)
        stopped = token_id in sequence.request.stop_token_ids
        is_full = len(sequence) == self.capacity.max_model_len
        if stopped or is_full or sequence.num_outputs == sequence.request.sampling.max_tokens:
            self._remove(sequence)
            return "stop" if stopped else "length"
        return None

    def fail(self, sequence: Sequence) -> None:
        """End a sequence whose blocks may hold nonsense, so that nobody inherits them."""
        for block in sequence.blocks:
            self.pool.evict(block)
        if self.states:
            self.states.forget(sequence.hashes)
        self._remove(sequence)

    def tiles_in_use(self) -> set[bytes]:
        """Tiles that a running sequence has reached and not finished, and their parts."""
        reached = [tile for sequence in self.running for tile in sequence.next_tiles]
        return {tile.key for tile in reached} | {key for t in reached for key, _ in t.parts}

    def count_tiles_done(self, sequence: Sequence) -> int:
        """Of those that the tower takes. For a progress bar."""
        passed = (t for t in sequence.prompt.tiles if t.mm_positions[-1] < sequence.num_computed)
        begun = (key in self._encoded for tile in sequence.next_tiles for key, _ in tile.parts)
        return sum(len(placed.tile.parts) or 1 for placed in passed) + sum(begun)

    def _make_room(self, plan: SchedulerOutput) -> None:
        """Give each running sequence a slot for its new token, at the cost of the youngest."""
        for sequence in self.running:
            while sequence.blocks and len(sequence.blocks) < sequence.num_blocks_needed:
                if block := self.pool.allocate(1):
                    sequence.blocks += block
                else:
                    youngest = self.running[-1]
                    self._remove(youngest)
                    self.waiting.appendleft(youngest)
                    plan.counts.preemptions += 1

    def _admit(self, plan: SchedulerOutput) -> None:
        for sequence in list(self.waiting):
            if len(self.running) == self.capacity.max_num_seqs or not self._tokens_left(plan):
                return
            if sequence.grammar and not sequence.grammar.is_ready:
                continue
            # The last token is always recomputed: its logits are not cached.
            hashes = sequence.hashes[: (len(sequence) - 1) // BLOCK_SIZE]
            shared = self.pool.find_cached(hashes)
            if len(shared) < len(hashes) and self._is_on_its_way(len(shared), hashes[len(shared)]):
                continue
            num_matched = len(shared) * BLOCK_SIZE
            if self.states:
                del shared[self.states.count_resumable(sequence, len(shared)) :]
            # Blocks for the whole prompt, so that it is never preempted half read for a newer one.
            blocks = self.pool.allocate(sequence.num_blocks_needed - len(shared), shared)
            if blocks is None:
                return
            sequence.blocks, sequence.num_computed = blocks, len(shared) * BLOCK_SIZE
            if self.states:
                self.states.admit(sequence, num_matched)
            if sequence.num_cached is None:
                sequence.num_cached = sequence.num_computed
                plan.counts.prefix_queries += len(sequence)
                plan.counts.prefix_hits += sequence.num_computed
            self.waiting.remove(sequence)
            self.running.append(sequence)
            self._add_chunk(plan, sequence)

    def _is_on_its_way(self, index: int, block_hash: bytes) -> bool:
        """Whether a running sequence will compute this block, so that waiting saves the work."""
        return any(
            s.num_computed // BLOCK_SIZE <= index < len(s.hashes) and s.hashes[index] == block_hash
            for s in self.running
        )

    def _add_chunk(self, plan: SchedulerOutput, sequence: Sequence) -> None:
        start = sequence.num_computed
        end = self.states.next_mark(sequence) if self.states else len(sequence)
        stop = min(end, start + self._tokens_left(plan))
        if stop == start:
            return
        awaited: list[bytes] = []
        for placed in sequence.prompt.tiles_between(start, stop):
            is_cut = placed.is_bidirectional and placed.mm_positions[-1] >= stop
            if is_cut or not self._provide(plan, sequence, placed, awaited):
                stop = max(start, int(placed.mm_positions[0]))
                break
        if stop > start or awaited:
            states = self.states.begin_chunk(sequence) if self.states and stop > start else None
            samples = stop == len(sequence)
            plan.chunks.append(
                ScheduledRequest(sequence, start, stop, samples, tuple(awaited), states)
            )
            plan.num_tokens += stop - start

    def _provide(
        self, plan: SchedulerOutput, sequence: Sequence, placed: PlacedTile, awaited: list[bytes]
    ) -> bool:
        """Plan as much of a tile as the budget allows, and say whether it will be ready."""
        is_known = placed.key in self._encoded
        for key, tile in placed.parts or [(placed.key, placed.tile)]:
            is_new = not (is_known or key in self._encoded or key in plan.tiles)
            if is_new:
                towers, room = self.capacity.num_encoders, self.capacity.max_num_pixels
                if len(plan.tiles) >= towers and plan.num_pixels + tile.num_pixels > towers * room:
                    return False
                plan.tiles[key] = tile
                plan.num_pixels += tile.num_pixels
            if key in plan.tiles:
                awaited.append(key)
            if key not in sequence.tiles_sought:
                sequence.tiles_sought.add(key)
                plan.counts.encoder_queries += 1
                plan.counts.encoder_hits += not is_new
        if placed.parts and not is_known:
            plan.merges[placed.key] = placed
            awaited.append(placed.key)
        return True

    def _tokens_left(self, plan: SchedulerOutput) -> int:
        return self.capacity.max_num_batched_tokens - plan.num_tokens

    def _remove(self, sequence: Sequence) -> None:
        (self.running if sequence.blocks else self.waiting).remove(sequence)
        self.pool.free(sequence.blocks)
        if self.states:
            self.states.release(sequence)
        sequence.blocks, sequence.num_computed = [], 0
