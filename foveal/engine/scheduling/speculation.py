"""Drafts a sequence's next tokens from its prediction, or from earlier in its own text.

A step computes a row for each draft token. Each row is then sampled like any other, and counts
only if the tokens before it came out as drafted. So a draft changes the time, and not the answer.
"""

from collections.abc import Sequence
from typing import NamedTuple

_LONGEST_MATCH = 6
# The chance that a match of each length goes on, until the sequence has shown otherwise.
_PRIORS = {False: (0, 0.1, 0.2, 0.3, 0.45, 0.55, 0.75), True: (0, 0.35, 0.6, 0.7, 0.8, 0.8, 0.9)}
_PRIOR_WEIGHT = 3
_MEMORY = 0.95  # of the record, at each trial


class Draft(NamedTuple):
    token_ids: tuple[int, ...]
    chances: tuple[float, ...]  # that each token and all those before it are right


class _Source:
    """Tokens to copy from. They are kept as a string, so that the search is `str.find`."""

    def __init__(self, is_prediction: bool, token_ids: Sequence[int]) -> None:
        self.text, self._is_prediction = "".join(map(chr, token_ids)), is_prediction
        self._hits = [_PRIOR_WEIGHT * chance for chance in _PRIORS[is_prediction]]
        self._trials = [float(_PRIOR_WEIGHT)] * len(self._hits)
        self._start = self._length = 0  # of the last guess, and of the match before it

    def score(self, actual: str) -> None:
        """Learns from the tokens that followed the last guess, whether or not it was used."""
        guessed = self.text[self._start : self._start + len(actual)] if self._length else ""
        for i, (guess, token) in enumerate(zip(guessed, actual, strict=False)):
            length = min(self._length + i, _LONGEST_MATCH)
            self._hits[length] = _MEMORY * self._hits[length] + (guess == token)
            self._trials[length] = _MEMORY * self._trials[length] + 1
            if guess != token:
                break

    def guess(self, ending: str, count: int) -> Draft:
        """Returns what follows the longest match with the end of the sequence."""
        last_start, self._length = self._start, 0
        for length in range(1, len(ending) + 1):
            # A prediction is read onwards. Otherwise the most recent match is the likeliest.
            at = -1
            if self._is_prediction:
                at = self.text.find(ending[-length:], max(0, last_start - length), -1)
            if at < 0 and (at := self.text.rfind(ending[-length:], 0, -1)) < 0:
                break
            self._start, self._length = at + length, length
        following = self.text[self._start : self._start + count] if self._length else ""
        chances = [1.0]
        for i in range(len(following)):
            length = min(self._length + i, _LONGEST_MATCH)
            chances.append(chances[-1] * self._hits[length] / self._trials[length])
        return Draft(tuple(map(ord, following)), tuple(chances[1:]))


class Drafter:
    def __init__(self, token_ids: Sequence[int], prediction: Sequence[int]) -> None:
        self._own = _Source(False, token_ids)
        self._sources = [_Source(True, prediction), self._own] if prediction else [self._own]

    def propose(self, token_ids: Sequence[int], count: int) -> Draft:
        """Returns up to `count` tokens to follow the sequence's `token_ids`."""
        new = "".join(map(chr, token_ids[len(self._own.text) :]))
        self._own.text += new
        drafts = []
        for source in self._sources:
            source.score(new)
            drafts.append(source.guess(self._own.text[-_LONGEST_MATCH:], count))
        return max(drafts, key=lambda draft: sum(draft.chances))


def choose_lengths(drafts: list[Draft], row_cost: float, max_rows: int) -> list[int]:
    """Takes the likeliest draft tokens for as long as each raises the step's tokens per second.

    `row_cost` is what a row adds to the time of a step that has one.
    """
    lengths, num_tokens = [0] * len(drafts), float(len(drafts))
    cost = 1 + row_cost * (len(drafts) - 1)
    ranked = sorted(((c, i) for i, draft in enumerate(drafts) for c in draft.chances), reverse=True)
    for chance, i in ranked[: max_rows - len(drafts)]:
        if chance / row_cost <= num_tokens / cost:
            break
        lengths[i], num_tokens, cost = lengths[i] + 1, num_tokens + chance, cost + row_cost
    return lengths
