"""Decides which sequences are running, and so hold blocks, and which of them wait."""

from collections.abc import Iterator

from foveal.engine.messages import EngineCoreRequest, SchedulerStats
from foveal.engine.scheduling.kv_cache_manager import KVCacheManager
from foveal.engine.scheduling.lora_scheduler import LoraScheduler
from foveal.engine.scheduling.sequence import Sequence, SequenceGroup
from foveal.engine.structured_output import StructuredOutputGrammar


class Admission:
    """Admits and preempts sequences so that every request has about as many running."""

    def __init__(
        self, kv_cache: KVCacheManager, max_num_seqs: int, max_model_len: int, max_loras: int
    ) -> None:
        self.sequences: dict[int, Sequence] = {}  # running or waiting, by their request's id
        self.running: list[Sequence] = []  # oldest first
        self._groups: dict[int, SequenceGroup] = {}  # by parent id, next in line first
        self._kv_cache = kv_cache
        self._loras = LoraScheduler(max_loras)
        self._max_num_seqs = max_num_seqs
        self._max_model_len = max_model_len

    @property
    def num_waiting(self) -> int:
        return len(self.sequences) - len(self.running)

    @property
    def has_siblings(self) -> bool:
        """Whether any request has several sequences."""
        return len(self.sequences) > len(self._groups)

    def add(self, request: EngineCoreRequest, grammar: StructuredOutputGrammar | None) -> None:
        parent_id = request.id if request.parent_id is None else request.parent_id
        group = self._groups.setdefault(parent_id, SequenceGroup(parent_id))
        sequence = Sequence(request, self._max_model_len, grammar, group)
        self._loras.add(sequence)
        self.sequences[request.id] = sequence
        group.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        group = sequence.group
        if sequence.is_running:
            self._stop_running(sequence)
        else:
            group.waiting.remove(sequence)
        del self.sequences[sequence.request_id]
        sequence.is_finished = True
        if not (group.running or group.waiting):
            del self._groups[group.parent_id]

    def remove_failed(self, sequence: Sequence) -> None:
        self._kv_cache.evict_uncommitted(sequence)
        self.remove(sequence)

    def update(self, stats: SchedulerStats) -> None:
        """Finds room for the running sequences' next tokens, and then for waiting sequences."""
        for sequence in list(self.running):
            while sequence.is_running and not self._kv_cache.grow(sequence):
                self._preempt_one(stats)
        if self.num_waiting and not stats.preemptions:
            self._admit_waiting(stats)

    def _admit_waiting(self, stats: SchedulerStats) -> None:
        """Admits sequences one by one, each from the request that has the fewest running."""
        candidates = [group for group in self._groups.values() if group.waiting]
        blocked: Sequence | None = None  # the first that does not fit
        self._loras.note_waiting(self._next_in_line())
        while candidates:
            group = min(candidates, key=lambda group: len(group.running))
            if len(self.running) == self._max_num_seqs and not self._find_displaceable(group):
                return
            sequence = group.waiting[0]
            if (blocked and not _may_overtake(sequence, blocked)) or self._should_wait(sequence):
                candidates.remove(group)
                continue
            if not self._admit(sequence, stats):
                blocked = blocked or sequence
                candidates.remove(group)
                continue
            self._loras.note_waiting(self._next_in_line())
            if blocked:
                blocked.num_blocks_overtaken += sequence.num_blocks_needed
            if group.waiting:  # it goes to the back of the line for its next sequence
                self._groups[group.parent_id] = self._groups.pop(group.parent_id)
            else:
                candidates.remove(group)

    def _next_in_line(self) -> Iterator[Sequence]:
        """Yields each request's first waiting sequence, unless its grammar is still compiling."""
        for group in self._groups.values():
            if group.waiting and not _is_compiling(group.waiting[0]):
                yield group.waiting[0]

    def _should_wait(self, sequence: Sequence) -> bool:
        """Says whether it lacks its grammar or its adapter's slot, or its prefix is on its way."""
        if _is_compiling(sequence) or not self._loras.may_start(sequence):
            return True
        index = self._kv_cache.count_matching_blocks(sequence)
        if index == self._kv_cache.count_reusable_blocks(sequence):
            return False
        return any(
            other.num_committed_blocks <= index < len(other.hashes)
            and other.hashes[index] == sequence.hashes[index]
            for other in self.running
        )

    def _admit(self, sequence: Sequence, stats: SchedulerStats) -> bool:
        """Starts a sequence, displacing others if that is fair. Returns False if it cannot fit."""
        prefix = self._kv_cache.find_prefix(sequence)
        fits = self._kv_cache.fits
        if not fits(sequence, prefix):
            displaceable = self._find_displaceable(sequence.group)
            if not fits(sequence, prefix, in_place_of=displaceable):
                return False
        while len(self.running) == self._max_num_seqs or not fits(sequence, prefix):
            self._preempt_one(stats)

        self._kv_cache.allocate(sequence, prefix)
        self._loras.start(sequence)
        if sequence.num_cached is None:
            sequence.num_cached = sequence.num_computed
            stats.prefix_queries += sequence.num_tokens
            stats.prefix_hits += sequence.num_computed
        sequence.is_running = True
        sequence.group.waiting.popleft()
        sequence.group.running.append(sequence)
        self.running.append(sequence)
        return True

    def _find_displaceable(self, group: SequenceGroup) -> list[Sequence]:
        """Returns the sequences that other requests could give up and still have no fewer."""
        num_kept = len(group.running) + 1
        others = dict.fromkeys(sequence.group for sequence in self.running)
        return [sequence for other in others for sequence in other.running[num_kept:]]

    def _preempt_one(self, stats: SchedulerStats) -> None:
        """Preempts the youngest sequence of the requests that have the most running."""
        victim = max(reversed(self.running), key=lambda sequence: len(sequence.group.running))
        self._stop_running(victim)
        victim.group.waiting.appendleft(victim)
        stats.preemptions += 1

    def _stop_running(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        sequence.group.running.remove(sequence)
        sequence.is_running = False
        self._kv_cache.free(sequence)
        self._loras.stop(sequence)


def _is_compiling(sequence: Sequence) -> bool:
    return sequence.grammar is not None and not sequence.grammar.is_ready


def _may_overtake(sequence: Sequence, blocked: Sequence) -> bool:
    """Lets much smaller sequences pass one that does not fit, until they add up to its size."""
    num_blocks = sequence.num_blocks_needed
    is_much_smaller = 2 * num_blocks <= blocked.num_blocks_needed
    total = blocked.num_blocks_overtaken + num_blocks
    return is_much_smaller and total <= blocked.num_blocks_needed
