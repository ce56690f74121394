"""Drafts a sequence's next tokens from n-grams, and judges which drafts are worth their time.

A step computes a row for each draft token. Each row is sampled like any other, and counts only if
the tokens before it came out as drafted. So a draft changes the time, and not the answer.
"""

from collections.abc import Sequence
from typing import NamedTuple

from foveal.engine.messages import DraftSource

_LONGEST_MATCH = 6
# The chance that a match of each length goes on, until the sequence has shown otherwise.
_OWN_TEXT_PRIORS = (0, 0.1, 0.2, 0.3, 0.45, 0.55, 0.75)
_PREDICTION_PRIORS = (0, 0.35, 0.6, 0.7, 0.8, 0.8, 0.9)
_PRIOR_WEIGHT = 3
_MEMORY = 0.95  # of the record, at each trial
_DRAFTER_PRIOR = 0.7
_STEPS_BETWEEN_PROBES = 48
_PROBE_CHANCE = 0.9  # about the best that a drafter does


class Draft(NamedTuple):
    token_ids: tuple[int, ...]
    chances: tuple[float, ...]  # that each token and all those before it are right
    source: DraftSource = "ngram"
    cost: float = 0  # of making each token, as a fraction of a lone row's time

    def estimate_gain(self, row_cost: float) -> float:
        """Returns the steps that it should save a lone sequence, if cut to its best length."""
        return sum(max(0, chance - row_cost - self.cost) for chance in self.chances)


class _Source:
    """Tokens to copy from. They are kept as a string, so that the search is `str.find`."""

    def __init__(self, token_ids: Sequence[int], is_prediction: bool) -> None:
        self.text = "".join(map(chr, token_ids))
        self._is_prediction = is_prediction
        priors = _PREDICTION_PRIORS if is_prediction else _OWN_TEXT_PRIORS
        self._hits = [_PRIOR_WEIGHT * chance for chance in priors]
        self._trials = [float(_PRIOR_WEIGHT)] * len(priors)
        self._guess_start = 0
        self._match_length = 0  # before the last guess, or 0 if there was none

    def score(self, actual: str) -> None:
        """Learns from the tokens that followed the last guess, whether or not it was used."""
        for i, guess in enumerate(self._guessed(len(actual))):
            length = min(self._match_length + i, _LONGEST_MATCH)
            self._hits[length] *= _MEMORY
            self._trials[length] = _MEMORY * self._trials[length] + 1
            if guess != actual[i]:
                break
            self._hits[length] += 1

    def guess(self, ending: str, count: int) -> Draft:
        """Returns what follows the longest match with the end of the sequence."""
        last_start = self._guess_start
        self._match_length = 0
        for length in range(1, len(ending) + 1):
            index = self._find(ending[-length:], near=last_start)
            if index < 0:
                break
            self._guess_start = index + length
            self._match_length = length

        following = self._guessed(count)
        chances = [1.0]
        for i in range(len(following)):
            length = min(self._match_length + i, _LONGEST_MATCH)
            chances.append(chances[-1] * self._hits[length] / self._trials[length])
        source: DraftSource = "prediction" if self._is_prediction else "ngram"
        return Draft(tuple(map(ord, following)), tuple(chances[1:]), source)

    def _find(self, match: str, near: int) -> int:
        # A prediction is read onwards. Otherwise the most recent match is the likeliest.
        if self._is_prediction:
            index = self.text.find(match, max(0, near - len(match)), -1)
            if index >= 0:
                return index
        return self.text.rfind(match, 0, -1)

    def _guessed(self, count: int) -> str:
        if not self._match_length:
            return ""
        return self.text[self._guess_start : self._guess_start + count]


class NgramProposer:
    """Copies a sequence's drafts from its prediction or its own text, whichever does better."""

    def __init__(self, token_ids: Sequence[int], prediction: Sequence[int]) -> None:
        self._own_text = _Source(token_ids, is_prediction=False)
        self._sources = [self._own_text]
        if prediction:
            self._sources.insert(0, _Source(prediction, is_prediction=True))

    def propose(self, token_ids: Sequence[int], count: int) -> Draft:
        """Returns up to `count` tokens to follow the sequence's `token_ids`."""
        new_text = "".join(map(chr, token_ids[len(self._own_text.text) :]))
        self._own_text.text += new_text
        drafts = []
        for source in self._sources:
            source.score(new_text)
            drafts.append(source.guess(self._own_text.text[-_LONGEST_MATCH:], count))
        return max(drafts, key=lambda draft: sum(draft.chances))


class AcceptanceRate:
    """Estimates the chance that a drafter's next token is right, from its recent ones.

    A drafter that is left idle could never show that it has become useful again. So one token is
    tried now and then, and again at once for as long as it is right.
    """

    def __init__(self) -> None:
        self._hits = _PRIOR_WEIGHT * _DRAFTER_PRIOR
        self._trials = float(_PRIOR_WEIGHT)
        self._steps_since_miss = 0

    def note_step(self) -> None:
        self._steps_since_miss += 1

    def record(self, num_proposed: int, num_accepted: int) -> None:
        for position in range(min(num_accepted + 1, num_proposed)):
            self._trials = _MEMORY * self._trials + 1
            self._hits *= _MEMORY
            if position < num_accepted:
                self._hits += 1
            else:
                self._steps_since_miss = 0

    def estimate_chances(self, length: int) -> tuple[float, ...]:
        rate = self._hits / self._trials
        chances = [rate**position for position in range(1, length + 1)]
        if chances and self._steps_since_miss >= _STEPS_BETWEEN_PROBES:
            chances[0] = max(rate, _PROBE_CHANCE)
        return tuple(chances)


def choose_lengths(drafts: list[Draft], row_cost: float, max_rows: int) -> list[int]:
    """Takes the best draft tokens for as long as each raises the step's tokens per second.

    `row_cost` is what a row adds to the time of a step that has one.
    """
    lengths = [0] * len(drafts)
    expected_tokens = float(len(drafts))
    total_cost = 1 + row_cost * (len(drafts) - 1)
    candidates = [
        (chance / (row_cost + draft.cost), chance, i)
        for i, draft in enumerate(drafts)
        for chance in draft.chances
    ]
    for rate, chance, i in sorted(candidates, reverse=True)[: max_rows - len(drafts)]:
        if rate <= expected_tokens / total_cost:
            break
        lengths[i] += 1
        expected_tokens += chance
        total_cost += row_cost + drafts[i].cost
    return lengths
