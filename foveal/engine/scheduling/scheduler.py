"""Chooses each step's work, within one budget of tokens.

There is no prefill or decode phase. A sequence's count of computed tokens catches up with its
length, and whenever it does, a token is sampled.
"""

from collections.abc import Container
from typing import Any, Literal

from foveal.config.cache import CacheConfig
from foveal.config.scheduler import SchedulerConfig
from foveal.engine.messages import (
    EngineCoreOutput,
    EngineCoreOutputs,
    EngineCoreRequest,
    SchedulerStats,
)
from foveal.engine.scheduling.admission import Admission
from foveal.engine.scheduling.draft_scheduler import DraftScheduler
from foveal.engine.scheduling.encoder_scheduler import EncoderScheduler
from foveal.engine.scheduling.fairness import FairShare, StepPlan
from foveal.engine.scheduling.kv_cache_manager import KVCacheManager
from foveal.engine.scheduling.outputs import RunnerOutput, ScheduledRequest, SchedulerOutput
from foveal.engine.scheduling.sequence import Sequence, SequenceGroup
from foveal.engine.structured_output import StructuredOutputGrammar
from foveal.utils.lru import LruCache


class Scheduler:
    """Takes each step through `schedule`, `advance` and `update_from_output`.

    The next step can be scheduled after `advance`, before this one's tokens are known.
    """

    def __init__(
        self, config: SchedulerConfig, cache_config: CacheConfig, encoder_cache: LruCache[Any]
    ) -> None:
        self.config = config
        self.kv_cache = KVCacheManager(
            cache_config,
            min_chunk=config.max_bidirectional_tokens,
            enable_prefix_caching=not config.is_bidirectional,
        )
        self.admission = Admission(
            self.kv_cache, config.max_num_seqs, cache_config.max_model_len, config.max_loras
        )
        self.encoder = EncoderScheduler(config, encoder_cache)
        self.drafts = DraftScheduler(config, self.kv_cache)
        self.fair_share = FairShare(config, self.encoder.has_tiles_left)
        self._max_prompt_len = cache_config.max_model_len - (0 if config.is_pooling else 1)
        self._being_prefilled: set[SequenceGroup] = set()  # in the last step that had any prompt

    @property
    def has_work(self) -> bool:
        return bool(self.admission.sequences)

    @property
    def expects_drafts(self) -> bool:
        return self.drafts.expects_drafts(self.admission.running)

    def add_request(
        self, request: EngineCoreRequest, grammar: StructuredOutputGrammar | None = None
    ) -> None:
        if not 0 < len(request.prompt.token_ids) <= self._max_prompt_len:
            raise ValueError("the prompt is empty or leaves no room for an answer")
        self.admission.add(request, grammar)

    def abort_request(self, request_id: int) -> None:
        sequence = self.admission.sequences.get(request_id)
        if sequence:
            self.admission.remove(sequence)

    def schedule(self, may_draft: bool = False) -> SchedulerOutput:
        """Returns the next step.

        `may_draft` says that the tokens of every earlier step are known, and that this step will be
        executed. Any other that is never executed is simply scheduled again.
        """
        stats = SchedulerStats()
        self.admission.update(stats)
        for plan in self.fair_share.plan(self.admission.running, self.admission.has_siblings):
            step = self._fill(plan, stats)
            if step.requests:
                break
        self.drafts.schedule(step, may_draft)
        return step

    def advance(self, step: SchedulerOutput, skipped: Container[int]) -> None:
        """Counts a launched step's tokens as computed, but for the requests that it `skipped`.

        The step before must have been updated from, because snapshots are found by their tokens.
        """
        for request in step.requests:
            sequence = request.sequence
            if sequence.is_finished:  # by the step before, so this one's work for it is dropped
                continue
            if sequence.request_id in skipped:
                self.encoder.note_unfinished(request)
                continue
            sequence.num_computed = request.stop
            self.kv_cache.advance(sequence)
            # A last token is never computed, so it needs no place.
            if request.samples and request.stop + 1 < sequence.max_num_tokens:
                sequence.num_tokens += 1
        self.encoder.end_step(self.admission.running)

    def update_from_output(
        self, step: SchedulerOutput, result: RunnerOutput
    ) -> list[EngineCoreOutput]:
        """Appends a step's tokens, and returns an output for each request that is still open."""
        if step.requests:
            self.fair_share.charge(step.plan, result.seconds)
        outputs = []
        for request in step.requests:
            sequence = request.sequence
            request_id = sequence.request_id
            if sequence.is_finished:
                continue
            if request_id in result.errors:
                self.admission.remove_failed(sequence)
                outputs.append(EngineCoreOutput(request_id, error=result.errors[request_id]))
                continue
            encoder_seconds, prefill_seconds = _share_seconds(request, step, result)
            output = self._update_request(request, result)
            if encoder_seconds or prefill_seconds:
                output = output._replace(
                    encoder_seconds=encoder_seconds, prefill_seconds=prefill_seconds
                )
            outputs.append(output)
        return outputs

    def report(self, outputs: list[EngineCoreOutput], stats: SchedulerStats) -> EngineCoreOutputs:
        """Returns a step's outputs. A prompt that has blocks and is not being served is waiting."""
        served = [
            sequence
            for sequence in self.admission.running
            if len(sequence.token_ids) > sequence.num_prompt_tokens
            or sequence.group in self._being_prefilled
        ]
        # A request of many short prompts has none running between two steps.
        groups = {group for group in self._being_prefilled if group.waiting}
        groups.update(sequence.group for sequence in served)
        num_running = max(len(served), len(groups))
        return EngineCoreOutputs(
            outputs=outputs,
            stats=stats,
            num_running=num_running,
            num_waiting=len(self.admission.sequences) - num_running,
            num_served=len(groups),
            kv_cache_usage=self.kv_cache.usage,
        )

    def _fill(self, plan: StepPlan, stats: SchedulerStats) -> SchedulerOutput:
        step = SchedulerOutput(plan, self.encoder.begin_step(), stats)
        prefilling = []
        # Decode requests go first, or one long prompt would take the whole budget from them.
        for sequence in plan.sequences:
            start = sequence.num_computed
            if sequence.num_prompt_tokens <= start == sequence.num_tokens - 1:
                step.requests.append(ScheduledRequest(sequence, start, start + 1, True))
            else:
                prefilling.append(sequence)
        step.num_tokens = len(step.requests)

        num_decoding = len(step.requests)
        large_tokens_left = plan.max_large_tokens
        for sequence in sorted(prefilling, key=lambda sequence: sequence.num_uncomputed > 1):
            budget = self.config.max_num_batched_tokens - step.num_tokens
            if sequence.num_uncomputed > 1 and sequence.group in plan.large:
                large_tokens_left -= self._add_chunk(step, sequence, min(budget, large_tokens_left))
            else:
                self._add_chunk(step, sequence, budget)
        if len(step.requests) > num_decoding:
            self._being_prefilled = {r.sequence.group for r in step.requests[num_decoding:]}
        return step

    def _add_chunk(self, step: SchedulerOutput, sequence: Sequence, budget: int) -> int:
        """Adds the tokens that the budget, the caches and the encoder allow, and counts them."""
        start = sequence.num_computed
        stop = min(sequence.num_tokens, start + budget)
        if stop < sequence.num_tokens and self.config.is_bidirectional:
            has_other_prompts = any(request.stop - request.start > 1 for request in step.requests)
            stop = start if has_other_prompts else sequence.num_tokens
        stop = self.kv_cache.reserve(sequence, stop)
        stop, awaited_tiles = self.encoder.schedule(step, sequence, stop)
        if stop > start or awaited_tiles:
            samples = stop == sequence.num_tokens
            step.requests.append(ScheduledRequest(sequence, start, stop, samples, awaited_tiles))
            step.num_tokens += stop - start
        return stop - start

    def _update_request(self, request: ScheduledRequest, result: RunnerOutput) -> EngineCoreOutput:
        sequence = request.sequence
        tokens = result.tokens.get(sequence.request_id, ())
        vector = result.vectors.get(sequence.request_id)
        finish_reason: Literal["stop", "length"] | None = None if vector is None else "stop"
        for token in tokens:  # only the last can end it, as drafts stop short of any end
            finish_reason = sequence.append(token.id)
        if request.draft_source:
            self.drafts.accept(request, len(tokens) - 1)
        self.kv_cache.commit_blocks(sequence)
        if finish_reason:
            self.admission.remove(sequence)
        num_tiles = sequence.num_encoder_tiles if tokens else self.encoder.count_done(sequence)
        return EngineCoreOutput(
            request_id=sequence.request_id,
            tokens=tokens,
            finish_reason=finish_reason,
            num_cached_tokens=sequence.num_cached or 0,
            num_tiles_done=num_tiles,
            num_draft_tokens=len(request.draft),
            draft_source=request.draft_source,
            vector=vector,
        )


def _share_seconds(
    request: ScheduledRequest, step: SchedulerOutput, result: RunnerOutput
) -> tuple[float, float]:
    """Returns a prompt's share of a step's time: the encoder's by tiles, and the rest by tokens."""
    sequence = request.sequence
    if request.start >= sequence.num_prompt_tokens:
        return 0, 0
    tile_share = token_share = 0.0
    if step.encoder.tiles:
        num_tiles = len(step.encoder.tiles.keys() & request.awaited_tiles)
        tile_share = num_tiles / len(step.encoder.tiles)
    if request.start < request.stop <= sequence.num_computed:  # unless the step skipped it
        token_share = (request.stop - request.start) / step.num_tokens
    decoder_seconds = result.seconds - result.encoder_seconds
    return tile_share * result.encoder_seconds, token_share * decoder_seconds
