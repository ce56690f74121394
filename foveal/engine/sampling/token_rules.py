"""Bans or forces tokens by a row's text: bad words, repeats, `min_tokens`, a thinking budget."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Self
from weakref import WeakKeyDictionary

import numpy as np
from torch import Tensor

from foveal.engine.messages import EngineCoreRequest
from foveal.engine.sampling.logits_processor import LogitsProcessor, Row
from foveal.engine.sampling.ngrams import NgramMatches
from foveal.engine.scheduling.sequence import Sequence, SequenceGroup
from foveal.kernels.transfer import upload
from foveal.protocol.prompt import Indices, Prompt

# The score of a forced token, and minus that of a banned one. It is finite, so that a grammar
# which allows nothing else still goes on.
_OVERWHELMING = 1e30


class TokenRules(LogitsProcessor):
    """Bans the tokens that a row may not write next, and forces one that it has to."""

    def __init__(self) -> None:
        self._answers: WeakKeyDictionary[Sequence, Answer] = WeakKeyDictionary()
        self._by_request: WeakKeyDictionary[SequenceGroup, RequestRules] = WeakKeyDictionary()

    def begin_batch(self, rows: list[Row], vocab_size: int) -> bool:
        self._ruled = [i for i, row in enumerate(rows) if _has_rules(row.sequence.request)]
        return bool(self._ruled)

    def apply(self, scores: Tensor, rows: list[Row]) -> None:
        vocab_size = scores.shape[1]
        banned = []  # indices into the flattened scores
        for index in self._ruled:
            row = rows[index]
            answer = self._answer_of(row.sequence, vocab_size).extended(row.draft)
            forced_id = answer.forced_id()
            if forced_id is None:
                banned.append(index * vocab_size + answer.banned_ids())
            else:
                scores[index, forced_id].fill_(_OVERWHELMING)
        if any(map(len, banned)):
            places = upload(np.concatenate(banned), scores.device)
            scores.view(-1).index_fill_(0, places, -_OVERWHELMING)

    def _answer_of(self, sequence: Sequence, vocab_size: int) -> "Answer":
        answer = self._answers.get(sequence)
        if answer is None:
            if sequence.group not in self._by_request:
                self._by_request[sequence.group] = RequestRules(sequence.request, vocab_size)
            answer = Answer.begin(sequence.request, self._by_request[sequence.group])
        num_seen = sequence.num_prompt_tokens + len(answer.text)
        self._answers[sequence] = answer.extended(sequence.token_ids[num_seen:])
        return self._answers[sequence]


def _has_rules(request: EngineCoreRequest) -> bool:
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


@dataclass(frozen=True)
class Answer:
    """An answer so far, which says what its next token may be."""

    request: EngineCoreRequest
    rules: RequestRules
    text: str  # a character for each token
    ngrams: NgramMatches

    @classmethod
    def begin(cls, request: EngineCoreRequest, rules: RequestRules) -> Self:
        sampling = request.sampling
        counts_prompt = sampling.no_repeat_ngram_size and not sampling.no_repeat_window
        ngrams = rules.ngrams_of(request.prompt) if counts_prompt else NgramMatches.of(())
        return cls(request, rules, "", ngrams)

    def extended(self, token_ids: list[int] | tuple[int, ...]) -> Self:
        if not token_ids:
            return self
        sampling = self.request.sampling
        ngrams = self.ngrams
        if sampling.no_repeat_ngram_size:
            for token_id in token_ids:
                ngrams = ngrams.extended(token_id, sampling.no_repeat_window)
        return replace(self, text=self.text + _as_text(token_ids), ngrams=ngrams)

    def banned_ids(self) -> Indices:
        sampling = self.request.sampling
        banned = [self.rules.suppressed_ids, self.rules.bad_endings(self.text)]
        if len(self.text) < (sampling.min_tokens or 0):
            banned.append(self.rules.stop_ids)
        if sampling.no_repeat_ngram_size:
            repeats = self.ngrams.completions(sampling.no_repeat_ngram_size)
            banned.append(repeats[~self.rules.may_repeat[repeats]])
        return np.concatenate(banned)

    def forced_id(self) -> int | None:
        """Returns the next token of the tag that ends the reasoning, once its budget is spent."""
        budget = self.request.thinking_budget
        if not budget:
            return None
        start = _as_text(budget.start_ids)
        end = _as_text(budget.end_ids)
        begun = self.text.find(start, 0, len(start) + 2)  # it may follow a line break or two
        if begun < 0 or end in self.text:
            return None
        num_over = len(self.text) - begun - len(start) - budget.num_tokens
        return budget.end_ids[num_over] if 0 <= num_over < len(end) else None
