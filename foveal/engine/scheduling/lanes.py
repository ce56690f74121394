"""Divides the engine's time among requests, so that a large one cannot hold up a small one.

Every sequence in a step waits for the whole step, so dividing one step's tokens is not enough.
Steps are therefore of three kinds, or lanes, which get time in proportion to their requests.
"""

import math
from collections.abc import Container
from dataclasses import dataclass
from enum import Enum, auto

from foveal.config.scheduler import SchedulerConfig
from foveal.engine.scheduling.sequence import Sequence, SequenceGroup


class Lane(Enum):
    ALL = auto()  # every request, oldest first, so that none starves
    SHORT = auto()  # the small ones, and large ones with half the work of an older one or less
    SMALL = auto()  # those with few sequences, few tokens left and no tile to encode


@dataclass(frozen=True)
class Turn:
    """What a lane would put in the next step."""

    lane: Lane
    weight: int
    sequences: list[Sequence]  # in order of priority
    large: Container[SequenceGroup]
    max_large_tokens: int  # of the large requests' prompts together


class Lanes:
    """Stride scheduling: the lane that has had the least time for its weight goes next."""

    def __init__(self, config: SchedulerConfig, encoded: Container[bytes]) -> None:
        self._config, self._encoded = config, encoded
        self._used = dict.fromkeys(Lane, 0.0)
        self._now = 0.0  # a lane that was empty starts from here, and so saves up no time
        self._is_contended = False

    def turns(self, running: list[Sequence], has_siblings: bool) -> list[Turn]:
        """Returns the turn of each lane that has requests, the most overdue first.

        `has_siblings` says whether any request has several sequences.
        """
        # Most steps only decode, and a request with one decoding sequence is always small.
        doubtful = {
            s.group
            for s in running
            if not s.num_prompt_tokens <= s.num_computed >= s.num_tokens - 1
            or (has_siblings and len(s.group.running) > 1)
        }
        groups = dict.fromkeys(sequence.group for sequence in running) if doubtful else {}
        large = {g: g.num_uncomputed for g in groups if g in doubtful and not self._is_small(g)}
        max_tokens = self._config.max_num_batched_tokens
        if not large:
            self._is_contended = False
            return [Turn(Lane.ALL, 1, running, large, max_tokens)]
        small = [sequence for sequence in running if sequence.group not in large]
        short = _find_short(large)
        # Requests of one size gain nothing from taking turns, and batching them saves steps.
        largest = max(map(self._size_of, large))
        has_smaller = any(2 * g.num_prefill_tokens <= largest for g in groups if g not in large)
        # A new request waits for the step in progress. So once large requests have had smaller
        # company, their steps stay short until they are all done.
        self._is_contended = bool(self._is_contended or has_smaller or short)
        if self._is_contended:
            max_tokens = max(self._config.max_small_tokens, self._config.max_bidirectional_tokens)

        turns = [Turn(Lane.ALL, max(1, len(large) - len(short)), running, large, max_tokens)]
        if short:
            sequences = small + [sequence for group in short for sequence in group.running]
            turns.append(Turn(Lane.SHORT, len(short), sequences, large, max_tokens))
        if small and (has_smaller or any(map(self._needs_encoder, large))):
            turns.append(Turn(Lane.SMALL, 1, small, large, max_tokens))
        return sorted(turns, key=self._start_of)

    def charge(self, turn: Turn, seconds: float) -> None:
        self._now = self._start_of(turn)
        self._used[turn.lane] = self._now + seconds / turn.weight

    def _start_of(self, turn: Turn) -> float:
        return max(self._used[turn.lane], self._now)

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
        return any(
            tile.key not in self._encoded
            for sequence in group.running
            for tile in sequence.prompt.tiles_between(sequence.num_computed, sequence.num_tokens)
        )


def _find_short(tokens_left: dict[SequenceGroup, int]) -> list[SequenceGroup]:
    """Returns the groups that may overtake an older one, shortest first.

    Requests of about one size keep their order, since taking turns would only delay them all.
    """
    short, most = [], 0
    for group, num_tokens in tokens_left.items():
        if 2 * num_tokens <= most:
            short.append(group)
        most = max(most, num_tokens)
    return sorted(short, key=tokens_left.__getitem__)
