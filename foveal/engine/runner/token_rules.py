"""Finds the tokens that a sequence may not write next, or has to, from those that it has."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from foveal.engine.messages import EngineCoreRequest

# It is added to a logit. It is finite, so that a grammar which allows nothing else still goes on.
_OVERWHELMING = 1e30


def has_rules(request: EngineCoreRequest) -> bool:
    sampling = request.sampling
    bans = sampling.min_tokens or sampling.no_repeat_ngram_size or request.bad_words
    return bool(bans or request.thinking_budget)


def _as_text(token_ids: Iterable[int]) -> str:
    return "".join(map(chr, token_ids))


class TokenRules:
    """Keeps one sequence's tokens as a string, so that each search is `str.find`."""

    def __init__(self, request: EngineCoreRequest) -> None:
        self._request = request
        self._prompt, self._answer = _as_text(request.prompt.token_ids), ""
        # The last tokens of the bad words, by the tokens before them, and that by their number.
        self._bad_endings: dict[int, dict[str, list[int]]] = defaultdict(dict)
        for *before, last in request.bad_words:
            self._bad_endings[len(before)].setdefault(_as_text(before), []).append(last)

    def next_biases(self, token_ids: list[int]) -> dict[int, float]:
        self._answer += _as_text(token_ids[len(self._prompt) + len(self._answer) :])
        if (forced := self._end_of_thinking()) is not None:
            return {forced: _OVERWHELMING}
        banned, answer = set(self._repeats()), self._answer
        if len(answer) < self._request.sampling.min_tokens:
            banned |= self._request.stop_token_ids
        for length, endings in self._bad_endings.items():
            banned.update(endings.get(answer[-length:] if length else "", ()))
        return dict.fromkeys(banned, -_OVERWHELMING)

    def _repeats(self) -> Iterator[int]:
        """Yields the tokens that would complete an n-gram which the sequence already has."""
        sampling = self._request.sampling
        size, window = sampling.no_repeat_ngram_size, sampling.no_repeat_window
        if not size:
            return
        text = self._answer[-window:] if window else self._prompt + self._answer
        ending, at = text[max(0, len(text) - size + 1) :], -1
        while len(text) >= size and (at := text.find(ending, at + 1, -1)) >= 0:
            if (token_id := ord(text[at + size - 1])) not in sampling.no_repeat_exempt_ids:
                yield token_id

    def _end_of_thinking(self) -> int | None:
        if not (budget := self._request.thinking_budget):
            return None
        start, end = _as_text(budget.start_ids), _as_text(budget.end_ids)
        begun = self._answer.find(start, 0, len(start) + 2)  # it may follow a line break or two
        if begun < 0 or end in self._answer:
            return None
        num_over = len(self._answer) - begun - len(start) - budget.num_tokens
        return budget.end_ids[num_over] if 0 <= num_over < len(end) else None
