"""Notices an answer that has fallen into a loop."""

import numpy as np


class RepetitionDetector:
    """Looks for a pattern of tokens that has come `min_count` times in a row, as vLLM's does."""

    def __init__(self, min_pattern_size: int, max_pattern_size: int, min_count: int) -> None:
        sizes = np.arange(1, max_pattern_size + 1)
        self._needed = np.where(sizes >= min_pattern_size, sizes * (min_count - 1), np.inf)
        self._recent = np.full(max_pattern_size, -1)  # the last token first
        self._runs = np.zeros(max_pattern_size)  # of tokens equal to the one each size earlier

    def add(self, token_id: int) -> bool:
        """Says whether this token completes such a loop."""
        self._runs = np.where(self._recent == token_id, self._runs + 1, 0)
        self._recent[1:] = self._recent[:-1]
        self._recent[0] = token_id
        return bool((self._runs >= self._needed).any())
