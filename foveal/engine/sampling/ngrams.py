"""Finds the tokens that would repeat an n-gram, in one pass over the text for each new token."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from foveal.protocol.prompt import Indices


@dataclass(frozen=True)
class NgramMatches:
    """A text's tokens, each with the number of tokens before it that equal the text's ending."""

    token_ids: Indices
    lengths: Indices

    @classmethod
    def of(cls, token_ids: Sequence[int]) -> Self:
        lengths = _prefix_matches(token_ids[::-1])[:0:-1]
        return cls(np.array(token_ids, np.int64), np.array(lengths, np.int64))

    def extended(self, token_id: int, window: int | None) -> Self:
        """Returns the matches after one more token, among the last `window` tokens."""
        token_ids = np.append(self.token_ids, token_id)
        lengths = np.append(0, np.where(self.token_ids == token_id, self.lengths + 1, 0))
        if window and len(token_ids) > window:
            token_ids = token_ids[-window:]
            lengths = np.minimum(lengths[-window:], np.arange(window))
        return type(self)(token_ids, lengths)

    def completions(self, ngram_size: int) -> Indices:
        """Returns the tokens that would complete an n-gram which the text already has."""
        return np.unique(self.token_ids[self.lengths >= ngram_size - 1])


def _prefix_matches(text: Sequence[int]) -> list[int]:
    """Returns how many tokens from each index on equal the text's beginning, and 0 for its end.

    This is the Z algorithm, which takes linear time however repetitive the text is.
    """
    lengths = [0] * (len(text) + 1)
    start = 0  # of the match that reaches furthest
    stop = 0
    for i in range(1, len(text)):
        length = min(stop - i, lengths[i - start]) if i < stop else 0
        while i + length < len(text) and text[length] == text[i + length]:
            length += 1
        lengths[i] = length
        if i + length > stop:
            start = i
            stop = i + length
    return lengths
