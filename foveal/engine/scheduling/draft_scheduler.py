"""Decides which requests of a step get draft tokens, from where, and how many."""

from foveal.config.scheduler import SchedulerConfig
from foveal.engine.scheduling.kv_cache_manager import KVCacheManager
from foveal.engine.scheduling.outputs import Proposals, ScheduledRequest, SchedulerOutput
from foveal.engine.scheduling.sequence import Sequence
from foveal.engine.scheduling.speculation import AcceptanceRate, Draft, choose_lengths


class DraftScheduler:
    """Gives each sequence its n-gram draft or the drafter's, whichever should save more time.

    The drafter's tokens are only asked for here. `take_proposals` gets them once it has run.
    """

    def __init__(self, config: SchedulerConfig, kv_cache: KVCacheManager) -> None:
        self._config = config
        self._kv_cache = kv_cache
        self._acceptance = AcceptanceRate()

    def expects_drafts(self, running: list[Sequence]) -> bool:
        """Says whether the next step's drafts are worth waiting for this step's tokens."""
        if len(running) >= self._config.max_draft_rows:
            return False
        if any(sequence.request.prediction for sequence in running):
            return True
        if not self._config.num_drafter_tokens or any(s.num_uncomputed > 1 for s in running):
            return False
        guess = self._plan_proposal(self._config.num_drafter_tokens, len(running))
        return any(self._choose_lengths([guess] * len(running)))

    def schedule(self, step: SchedulerOutput, may_draft: bool) -> None:
        """Adds drafts to a step that only decodes, if the tokens of all earlier steps are known."""
        self._acceptance.note_step()
        if not may_draft or len(step.requests) >= self._config.max_draft_rows:
            return
        sequences = [request.sequence for request in step.requests]
        only_decodes = all(s.num_outputs and s.num_uncomputed == 1 for s in sequences)
        if not only_decodes or step.num_tokens != len(sequences):
            return
        drafts = [self._choose_source(sequence, len(sequences)) for sequence in sequences]
        lengths = self._choose_lengths(drafts)
        for request, draft, length in zip(step.requests, drafts, lengths, strict=True):
            if not length:
                continue
            request.draft_source = draft.source
            length = self._kv_cache.reserve_drafts(request.sequence, length)
            if draft.source == "drafter":
                request.num_proposals = length
            else:
                request.draft = draft.token_ids[:length]

    def take_proposals(self, step: SchedulerOutput, proposals: Proposals) -> None:
        for request in step.requests:
            if request.request_id in proposals:
                request.draft = request.sequence.cut_draft(proposals[request.request_id])
            else:
                request.num_proposals = 0

    def accept(self, request: ScheduledRequest, count: int) -> None:
        """Keeps a request's first `count` draft tokens, which its sequence has appended."""
        self._kv_cache.accept_drafts(request.sequence, count)
        request.sequence.num_tokens = len(request.sequence.token_ids)
        if request.num_proposals:
            self._acceptance.record(request.num_proposals, count)

    def _choose_source(self, sequence: Sequence, num_seqs: int) -> Draft:
        config = self._config
        ngram = sequence.find_ngram_draft(config.max_draft_tokens)
        if not config.num_drafter_tokens:
            return ngram
        proposal = self._plan_proposal(
            min(config.num_drafter_tokens, sequence.draft_room), num_seqs
        )
        return max(ngram, proposal, key=lambda draft: draft.estimate_gain(config.row_cost))

    def _plan_proposal(self, length: int, num_seqs: int) -> Draft:
        """Returns the drafter's draft without its tokens. A batch shares the drafter's time."""
        cost = self._config.drafter_cost / max(1, num_seqs)
        return Draft((), self._acceptance.estimate_chances(length), "drafter", cost)

    def _choose_lengths(self, drafts: list[Draft]) -> list[int]:
        return choose_lengths(drafts, self._config.row_cost, self._config.max_draft_rows)
