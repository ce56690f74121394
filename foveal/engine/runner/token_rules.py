"""Finds the tokens that a sequence may not write next, or has to, from those that it has."""

from collections import defaultdict
from collections.abc import Iterable
from weakref import WeakKeyDictionary

import numpy as np

from foveal.engine.messages import EngineCoreRequest
from foveal.engine.runner.ngrams import NgramMatches
from foveal.protocol.prompt import Indices, Prompt


def has_rules(request: EngineCoreRequest) -> bool:
    sampling = request.sampling
    bans = sampling.min_tokens or sampling.no_repeat_ngram_size or request.bad_words
    return bool(bans or request.thinking_budget)


def _as_text(token_ids: Iterable[int]) -> str:
    """Returns a character for each token, so that `str`'s searches work on tokens."""
    return "".join(map(chr, token_ids))


def _known_ids(token_ids: Iterable[int], vocab_size: int) -> Indices:
    return np.array([i for i in token_ids if i < vocab_size], np.int64)


class RequestRules:
    """Indexes a request's lists of tokens, once for all of its choices. They may be long."""

    def __init__(self, request: EngineCoreRequest, vocab_size: int) -> None:
        sampling = request.sampling
        biases = sampling.logit_bias or {}
        self.biased_ids = np.fromiter(biases.keys(), np.int64)
        self.biases = np.fromiter(biases.values(), np.float32)
        self.stop_ids = _known_ids(request.stop_token_ids, vocab_size)
        self.may_repeat = np.zeros(vocab_size, bool)
        self.may_repeat[_known_ids(sampling.no_repeat_exempt_ids, vocab_size)] = True

        words = [word for word in request.bad_words if word[-1] < vocab_size]
        self.suppressed_ids = np.array([word[0] for word in words if len(word) == 1], np.int64)
        # Each longer word's beginning and last token, under the token before that last.
        self._bad_endings: dict[str, list[tuple[str, int]]] = defaultdict(list)
        for word in words:
            if len(word) > 1:
                self._bad_endings[chr(word[-2])].append((_as_text(word[:-1]), word[-1]))
        self._prompt_ngrams: WeakKeyDictionary[Prompt, NgramMatches] = WeakKeyDictionary()

    def bad_endings(self, answer: str) -> Indices:
        """Returns the tokens that would complete a bad word which the answer has begun."""
        candidates = self._bad_endings.get(answer[-1:], ())
        return np.array([last for begun, last in candidates if answer.endswith(begun)], np.int64)

    def ngrams_of(self, prompt: Prompt) -> NgramMatches:
        if prompt not in self._prompt_ngrams:
            self._prompt_ngrams[prompt] = NgramMatches.of(prompt.token_ids)
        return self._prompt_ngrams[prompt]


class TokenRules:
    """Follows one sequence's answer, and says what its next token may be."""

    def __init__(self, request: EngineCoreRequest, shared: RequestRules) -> None:
        self._sampling = request.sampling
        self._thinking_budget = request.thinking_budget
        self._num_prompt_tokens = len(request.prompt.token_ids)
        self._shared = shared
        self._answer = ""
        self._ngrams = NgramMatches.of(())
        if self._sampling.no_repeat_ngram_size and not self._sampling.no_repeat_window:
            self._ngrams = shared.ngrams_of(request.prompt)

    def catch_up(self, token_ids: list[int]) -> None:
        """Reads the sequence's tokens that it has not yet seen."""
        for token_id in token_ids[self._num_prompt_tokens + len(self._answer) :]:
            if self._sampling.no_repeat_ngram_size:
                self._ngrams = self._ngrams.extended(token_id, self._sampling.no_repeat_window)
            self._answer += chr(token_id)

    def banned_ids(self) -> Indices:
        shared = self._shared
        banned = [shared.suppressed_ids, shared.bad_endings(self._answer)]
        if len(self._answer) < (self._sampling.min_tokens or 0):
            banned.append(shared.stop_ids)
        if self._sampling.no_repeat_ngram_size:
            repeats = self._ngrams.completions(self._sampling.no_repeat_ngram_size)
            banned.append(repeats[~shared.may_repeat[repeats]])
        return np.concatenate(banned)

    def forced_id(self) -> int | None:
        """Returns the next token of the tag that ends the reasoning, once its budget is spent."""
        budget = self._thinking_budget
        if not budget:
            return None
        start = _as_text(budget.start_ids)
        end = _as_text(budget.end_ids)
        begun = self._answer.find(start, 0, len(start) + 2)  # it may follow a line break or two
        if begun < 0 or end in self._answer:
            return None
        num_over = len(self._answer) - begun - len(start) - budget.num_tokens
        return budget.end_ids[num_over] if 0 <= num_over < len(end) else None
