"""Decides which sequences are running, and so hold KV blocks, and which of them wait."""

from foveal.config.cache import BLOCK_SIZE, CacheConfig
from foveal.config.scheduler import SchedulerConfig
from foveal.engine.messages import EngineCoreRequest, SchedulerStats
from foveal.engine.scheduling.block_pool import BlockPool
from foveal.engine.scheduling.recurrent_cache import RecurrentCache
from foveal.engine.scheduling.sequence import Sequence, SequenceGroup
from foveal.engine.scheduling.window_cache import WindowCache
from foveal.engine.structured_output import StructuredOutputGrammar


class Residency:
    """Admits and preempts sequences so that every request has about as many running."""

    def __init__(self, limits: SchedulerConfig, config: CacheConfig) -> None:
        self.pool = BlockPool(config.num_blocks, config.num_usual_blocks)
        self.states = RecurrentCache(config.num_states) if config.num_states else None
        self.windows = None
        if config.window:
            sizes = config.num_window_blocks, config.num_usual_window_blocks
            self.windows = WindowCache(config.window, *sizes)
        self.sequences: dict[int, Sequence] = {}  # running or waiting, by their request's id
        self.running: list[Sequence] = []  # oldest first
        self._groups: dict[int, SequenceGroup] = {}  # by parent id, next in line first
        self._max_num_seqs, self._max_model_len = limits.max_num_seqs, config.max_model_len
        self._min_chunk = limits.max_bidirectional_tokens  # that a sequence must have room for

    @property
    def num_waiting(self) -> int:
        return len(self.sequences) - len(self.running)

    @property
    def has_siblings(self) -> bool:
        return len(self.sequences) > len(self._groups)

    def add(self, request: EngineCoreRequest, grammar: StructuredOutputGrammar | None) -> None:
        parent_id = request.id if request.parent_id is None else request.parent_id
        group = self._groups.setdefault(parent_id, SequenceGroup(parent_id))
        self.sequences[request.id] = sequence = Sequence(
            request, self._max_model_len, grammar, group
        )
        group.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        group = sequence.group
        if sequence.blocks:
            self._release(sequence)
        else:
            group.waiting.remove(sequence)
        del self.sequences[sequence.request_id]
        sequence.is_finished = True
        if not (group.running or group.waiting):
            del self._groups[group.parent_id]

    def remove_failed(self, sequence: Sequence) -> None:
        """Removes a sequence, and evicts any snapshot of its last step, which may hold NaNs."""
        if self.states:
            self.states.evict([h for h in sequence.hashes if not self.pool.find_cached([h])])
        self.remove(sequence)

    def verify(self, sequence: Sequence) -> None:
        """Caches a sequence's computed blocks, now that finite logits have come from them.

        No sooner, because one NaN spoils even the earlier tokens of its chunk.
        """
        num_full = sequence.num_computed // BLOCK_SIZE
        for i in range(sequence.num_verified_blocks, num_full):
            self.pool.cache_block(sequence.blocks[i], sequence.hashes[i])
            if self.windows:
                self.windows.pool.cache_block(sequence.window_blocks[i], sequence.hashes[i])
        sequence.num_verified_blocks = num_full
        if self.windows:
            self.windows.slide(sequence)

    def grow_or_preempt(self, stats: SchedulerStats) -> None:
        """Finds a slot for each running sequence's new token, preempting if there is none."""
        for sequence in list(self.running):
            while 0 < len(sequence.blocks) * BLOCK_SIZE < sequence.num_tokens:
                if block := self.pool.allocate(1):
                    sequence.blocks.extend(block)
                else:
                    self._preempt(self._victim(), stats)
            while self.windows and sequence.blocks and not self._has_window_room(sequence):
                self._preempt(self._victim(), stats)

    def reserve_ahead(self, sequence: Sequence, count: int) -> int:
        """Finds slots for up to `count` draft tokens, without preempting. Returns how many."""
        stop = sequence.num_tokens + count
        if (num_wanted := -(-stop // BLOCK_SIZE) - len(sequence.blocks)) > 0:
            sequence.blocks.extend(self.pool.allocate(num_wanted) or ())
        stop = min(stop, len(sequence.blocks) * BLOCK_SIZE)
        return (self.windows.extend(sequence, stop) if self.windows else stop) - sequence.num_tokens

    def admit_waiting(self, stats: SchedulerStats) -> None:
        """Admits sequences one by one, each from the request that has the fewest running."""
        candidates = [group for group in self._groups.values() if group.waiting]
        blocked: Sequence | None = None  # the first that does not fit
        while candidates:
            group = min(candidates, key=lambda group: len(group.running))
            if len(self.running) == self._max_num_seqs and not self._find_displaceable(group):
                return
            sequence = group.waiting[0]
            may_start = not blocked or _may_overtake(sequence, blocked)
            if not may_start or (cached := self._find_prefix(sequence)) is None:
                candidates.remove(group)
            elif not self._admit(sequence, cached, stats):
                blocked = blocked or sequence
                candidates.remove(group)
            else:
                if blocked:
                    blocked.num_blocks_overtaken += sequence.num_blocks_needed
                if group.waiting:  # it goes to the back of the line for its next sequence
                    self._groups[group.parent_id] = self._groups.pop(group.parent_id)
                else:
                    candidates.remove(group)

    def _find_prefix(self, sequence: Sequence) -> list[int] | None:
        """Returns a sequence's cached blocks, or None if it should not start yet."""
        if sequence.grammar and not sequence.grammar.is_ready:
            return None
        # The last token is always recomputed: its logits are not cached.
        hashes = sequence.hashes[: (sequence.num_tokens - 1) // BLOCK_SIZE]
        cached = self.pool.find_cached(hashes)
        if len(cached) < len(hashes) and self._will_compute(len(cached), hashes[len(cached)]):
            return None
        return cached

    def _will_compute(self, index: int, block_hash: bytes) -> bool:
        """Says whether a running sequence will compute this block, so that waiting saves work."""
        return any(
            s.num_verified_blocks <= index < len(s.hashes) and s.hashes[index] == block_hash
            for s in self.running
        )

    def _admit(self, sequence: Sequence, cached: list[int], stats: SchedulerStats) -> bool:
        """Starts a sequence, displacing others if that is fair. Returns False if it cannot fit."""
        num_matched = len(cached) * BLOCK_SIZE
        if self.states:
            del cached[self.states.count_resumable(sequence, len(cached)) :]
        if self.windows:
            del cached[self.windows.count_resumable(sequence, len(cached)) :]
            if not self._can_make_window_room(sequence, len(cached)):
                return False
        # The whole prompt gets its blocks now, so a newer one cannot stop it half-way.
        num_new = sequence.num_blocks_needed - len(cached)
        if (num_missing := self.pool.count_missing(num_new, cached)) > 0:
            held = (block for s in self._find_displaceable(sequence.group) for block in s.blocks)
            if num_missing > self.pool.count_unshared(set(held) - set(cached)):
                return False
        if len(self.running) == self._max_num_seqs:
            self._preempt(self._victim(), stats)
        while not (blocks := self.pool.allocate(num_new, cached)):
            self._preempt(self._victim(), stats)
        sequence.blocks.extend(blocks)
        sequence.num_computed, sequence.num_verified_blocks = len(cached) * BLOCK_SIZE, len(cached)
        if self.windows:
            while self.windows.count_missing(sequence, len(cached), self._min_chunk) > 0:
                self._preempt(self._victim(), stats)
            self.windows.admit(sequence, len(cached), self._min_chunk)
        if self.states:
            self.states.admit(sequence, num_matched)
        if sequence.num_cached is None:
            sequence.num_cached = sequence.num_computed
            stats.prefix_queries += sequence.num_tokens
            stats.prefix_hits += sequence.num_computed
        sequence.group.running.append(sequence.group.waiting.popleft())
        self.running.append(sequence)
        return True

    def _has_window_room(self, sequence: Sequence) -> bool:
        assert self.windows
        stop = min(sequence.num_tokens, sequence.num_computed + self._min_chunk)
        return self.windows.extend(sequence, stop) == stop

    def _can_make_window_room(self, sequence: Sequence, num_cached: int) -> bool:
        assert self.windows
        if (num_missing := self.windows.count_missing(sequence, num_cached, self._min_chunk)) <= 0:
            return True
        others, pool = self._find_displaceable(sequence.group), self.windows.pool
        own = {block for h in sequence.hashes[:num_cached] for block in pool.find_cached([h])}
        held = {block for other in others for block in self.windows.held(other)}
        return num_missing <= pool.count_unshared(held - own)

    def _find_displaceable(self, group: SequenceGroup) -> list[Sequence]:
        """Returns the sequences that other requests could give up and still have no fewer."""
        others = dict.fromkeys(sequence.group for sequence in self.running)
        return [s for other in others for s in other.running[len(group.running) + 1 :]]

    def _victim(self) -> Sequence:
        """Returns the youngest sequence of the requests that have the most running."""
        return max(reversed(self.running), key=lambda sequence: len(sequence.group.running))

    def _preempt(self, sequence: Sequence, stats: SchedulerStats) -> None:
        self._release(sequence)
        sequence.group.waiting.appendleft(sequence)
        stats.preemptions += 1

    def _release(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        sequence.group.running.remove(sequence)
        self.pool.free(sequence.blocks)
        if self.states:
            self.states.free(sequence)
        if self.windows:
            self.windows.free(sequence)
        del sequence.blocks[:]
        sequence.paused_tile = None
        sequence.num_computed = sequence.num_verified_blocks = 0


def _may_overtake(sequence: Sequence, blocked: Sequence) -> bool:
    """Lets much smaller sequences pass one that does not fit, until they add up to its size."""
    need, its_need = sequence.num_blocks_needed, blocked.num_blocks_needed
    return 2 * need <= its_need and blocked.num_blocks_overtaken + need <= its_need
