"""Divides the engine's time among requests, so that a large one cannot hold up a small one.

Every sequence in a step waits for the whole step, so dividing one step's tokens is not enough.
Each step therefore serves one of three priority classes, which get time by their requests.
"""

import math
from collections.abc import Callable, Container
from dataclasses import dataclass
from enum import Enum, auto

from foveal.config.scheduler import SchedulerConfig
from foveal.engine.scheduling.sequence import Sequence, SequenceGroup


class PriorityClass(Enum):
    ALL = auto()  # every request, oldest first, so that none starves
    SHORT = auto()  # the small ones, and large ones with half the work of an older one or less
    SMALL = auto()  # those with few sequences, few tokens left and no tile to encode


@dataclass(frozen=True)
class StepPlan:
    """What a priority class would put in the next step."""

    priority: PriorityClass
    weight: int
    sequences: list[Sequence]  # in the order that they are served
    large: Container[SequenceGroup]
    max_large_tokens: int  # of the large requests' prompts together


class FairShare:
    """Orders the priority classes by stride scheduling.

    The class that has had the least time for its weight goes next.
    """

    def __init__(self, config: SchedulerConfig, has_tiles_left: Callable[[Sequence], bool]) -> None:
        self._config = config
        self._has_tiles_left = has_tiles_left
        self._used = dict.fromkeys(PriorityClass, 0.0)
        self._now = 0.0  # a class that was empty starts from here, and so saves up no time
        self._is_contended = False

    def plan(self, running: list[Sequence], has_siblings: bool) -> list[StepPlan]:
        """Returns a plan for each class that has requests, the most overdue first.

        `has_siblings` says whether any request has several sequences.
        """
        large = self._find_large(running, has_siblings)
        max_tokens = self._config.max_num_batched_tokens
        if not large:
            self._is_contended = False
            return [StepPlan(PriorityClass.ALL, 1, running, large, max_tokens)]

        small = [sequence for sequence in running if sequence.group not in large]
        short = _find_short(large)
        # Requests of one size gain nothing from taking turns, and batching them saves steps.
        largest = max(map(self._size_of, large))
        has_smaller = any(2 * sequence.group.num_prefill_tokens <= largest for sequence in small)
        # A new request waits for the step in progress. So once large requests have had smaller
        # company, their steps stay short until they are all done.
        if has_smaller or short:
            self._is_contended = True
        if self._is_contended:
            max_tokens = max(self._config.max_small_tokens, self._config.max_bidirectional_tokens)

        weight = max(1, len(large) - len(short))
        plans = [StepPlan(PriorityClass.ALL, weight, running, large, max_tokens)]
        if short:
            sequences = small + [sequence for group in short for sequence in group.running]
            plans.append(StepPlan(PriorityClass.SHORT, len(short), sequences, large, max_tokens))
        if small and (has_smaller or any(map(self._needs_encoder, large))):
            plans.append(StepPlan(PriorityClass.SMALL, 1, small, large, max_tokens))
        return sorted(plans, key=self._start_of)

    def charge(self, plan: StepPlan, seconds: float) -> None:
        self._now = self._start_of(plan)
        self._used[plan.priority] = self._now + seconds / plan.weight

    def _start_of(self, plan: StepPlan) -> float:
        return max(self._used[plan.priority], self._now)

    def _find_large(self, running: list[Sequence], has_siblings: bool) -> dict[SequenceGroup, int]:
        """Returns the requests that are not small, oldest first, with their tokens left."""
        # Most steps only decode, and a request with one decoding sequence is always small.
        doubtful = {
            sequence.group
            for sequence in running
            if sequence.num_computed < sequence.num_prompt_tokens
            or sequence.num_computed < sequence.num_tokens - 1
            or (has_siblings and len(sequence.group.running) > 1)
        }
        if not doubtful:
            return {}
        groups = dict.fromkeys(sequence.group for sequence in running)
        return {
            group: group.num_uncomputed
            for group in groups
            if group in doubtful and not self._is_small(group)
        }

    def _is_small(self, group: SequenceGroup) -> bool:
        return (
            len(group.running) <= self._config.max_small_seqs
            and group.num_uncomputed <= self._config.max_small_tokens
            and not self._needs_encoder(group)
        )

    def _size_of(self, group: SequenceGroup) -> float:
        has_many = len(group.running) > self._config.max_small_seqs
        return math.inf if has_many else group.num_prefill_tokens

    def _needs_encoder(self, group: SequenceGroup) -> bool:
        return any(map(self._has_tiles_left, group.running))


def _find_short(tokens_left: dict[SequenceGroup, int]) -> list[SequenceGroup]:
    """Returns the groups that may overtake an older one, shortest first.

    Requests of about one size keep their order, since taking turns would only delay them all.
    """
    short = []
    most = 0
    for group, num_tokens in tokens_left.items():
        if 2 * num_tokens <= most:
            short.append(group)
        most = max(most, num_tokens)
    return sorted(short, key=tokens_left.__getitem__)
