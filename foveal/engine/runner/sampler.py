"""Chooses each sequence's next token from its logits, without reading anything from the device."""

import math
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from foveal.engine.messages import Token
from foveal.engine.runner.draws import Draws
from foveal.engine.runner.penalties import Penalties, has_penalty
from foveal.engine.runner.token_rules import RequestRules, TokenRules, has_rules
from foveal.engine.scheduling.sequence import Sequence, SequenceGroup
from foveal.engine.structured_output import fill_bitmask
from foveal.kernels.reference import Kernels
from foveal.kernels.transfer import upload
from foveal.protocol.sampling import Sampling

_GREEDY_BELOW = 1e-5  # dividing by a smaller temperature overflows
# The score of a forced token, and minus that of a banned one. It is finite, so that a grammar
# which allows nothing else still goes on.
_OVERWHELMING = 1e30


class _Batch:
    """Which rows need what. It is made again only when the batch's sequences change."""

    def __init__(self, sequences: list[Sequence], vocab_size: int, device: torch.device) -> None:
        self.serials, self._device = [sequence.serial for sequence in sequences], device
        settings = [sequence.request.sampling for sequence in sequences]
        self.is_penalised = any(map(has_penalty, settings))
        self.ruled = [i for i, sequence in enumerate(sequences) if has_rules(sequence.request)]
        self.constrained = [i for i, sequence in enumerate(sequences) if sequence.grammar]
        self.drawn = [i for i, s in enumerate(settings) if (s.temperature or 0) >= _GREEDY_BELOW]
        self.constrained_rows, self.drawn_rows = map(self._upload, (self.constrained, self.drawn))
        self.logprob_rows = self._upload([i for i, s in enumerate(settings) if s.logprobs])
        self.draws = None
        if self.drawn:
            self.draws = Draws([settings[i] for i in self.drawn], vocab_size, device)
        self.biased: Tensor | None = None  # indices into the flattened logits
        self.biases: Tensor | None = None

    def set_biases(self, rules_by_row: dict[int, RequestRules], vocab_size: int) -> None:
        places = [row * vocab_size + rules.biased_ids for row, rules in rules_by_row.items()]
        biases = [rules.biases for rules in rules_by_row.values()]
        self.biased = upload(np.concatenate(places), self._device)
        self.biases = upload(np.concatenate(biases), self._device)

    def _upload(self, rows: list[int]) -> Tensor | None:
        return upload(np.array(rows, np.int64), self._device) if rows else None


class Sampler:
    """Log-probabilities are the model's own, before any penalty, grammar or temperature."""

    def __init__(self, kernels: Kernels, max_num_seqs: int) -> None:
        self._kernels, self._penalties = kernels, Penalties(max_num_seqs, kernels.device)
        self._batch: _Batch | None = None
        self._rules: WeakKeyDictionary[Sequence, TokenRules] = WeakKeyDictionary()
        self._request_rules: WeakKeyDictionary[SequenceGroup, RequestRules] = WeakKeyDictionary()

    def sample(self, logits: Tensor, sequences: list[Sequence], num_logprobs: int | None) -> Tensor:
        """Returns a row for each sequence, which `read_tokens` takes once it is on the host.

        It holds the token's id and the largest logit, and then any log-probabilities: the token's,
        the alternatives', and their ids. Even a row that is not finite has a valid id.

        `num_logprobs` is the most alternatives that a sequence wants, or None if none wants
        log-probabilities. If this raises, it can be called again.
        """
        try:
            return self._sample(logits, sequences, num_logprobs)
        except Exception:
            self._batch = None
            self._penalties.forget()
            raise

    def _sample(
        self, logits: Tensor, sequences: list[Sequence], num_logprobs: int | None
    ) -> Tensor:
        kernels, batch = self._kernels, self._batch
        if not batch or batch.serials != [sequence.serial for sequence in sequences]:
            batch = self._batch = self._begin_batch(sequences, logits.shape[1])
        scores = self._adjust(logits, sequences, batch)
        largest, token_ids = kernels.find_largest(scores)
        if batch.draws:
            drawn = [sequences[i] for i in batch.drawn]
            token_ids[batch.drawn_rows] = batch.draws.draw(scores[batch.drawn_rows].float(), drawn)
        if batch.is_penalised:
            self._penalties.append(token_ids)
        results = torch.stack([token_ids, largest.float()], 1)  # float32 holds any id exactly
        if num_logprobs is None:
            return results
        results = torch.nn.functional.pad(results, (0, 1 + 2 * num_logprobs))
        if (rows := batch.logprob_rows) is not None:
            logprobs = logits[rows].float().log_softmax(-1)
            values, ids = logprobs.topk(num_logprobs)
            results[rows, 2:] = torch.cat(
                [logprobs.gather(1, token_ids[rows, None]), values, ids], 1
            )
        return results

    def _begin_batch(self, sequences: list[Sequence], vocab_size: int) -> _Batch:
        batch = _Batch(sequences, vocab_size, self._kernels.device)
        if batch.is_penalised:
            self._penalties.begin_batch(sequences)
        biased = {
            row: self._rules_of_request(sequence, vocab_size)
            for row, sequence in enumerate(sequences)
            if sequence.request.sampling.logit_bias
        }
        if biased:
            batch.set_biases(biased, vocab_size)
        return batch

    def _adjust(self, logits: Tensor, sequences: list[Sequence], batch: _Batch) -> Tensor:
        """Applies the biases, penalties, rules and grammars, to a copy if there are any."""
        if batch.biased is None and not (batch.is_penalised or batch.constrained or batch.ruled):
            return logits
        scores = logits.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
        if batch.biased is not None and batch.biases is not None:
            scores.view(-1).index_add_(0, batch.biased, batch.biases)
        if batch.is_penalised:
            self._penalties.apply(scores)
        if batch.ruled:
            self._apply_rules(scores, sequences, batch.ruled)
        if batch.constrained_rows is not None:
            bitmask = _fill_bitmask([sequences[i] for i in batch.constrained], scores.shape[1])
            self._kernels.apply_token_bitmask(
                scores, batch.constrained_rows, upload(bitmask, scores.device)
            )
        return scores

    def _apply_rules(self, scores: Tensor, sequences: list[Sequence], rows: list[int]) -> None:
        vocab_size = scores.shape[1]
        banned = []  # indices into the flattened scores
        for row in rows:
            rules = self._rules_of(sequences[row], vocab_size)
            rules.catch_up(sequences[row].token_ids)
            forced_id = rules.forced_id()
            if forced_id is None:
                banned.append(row * vocab_size + rules.banned_ids())
            else:
                scores[row, forced_id].fill_(_OVERWHELMING)
        if any(map(len, banned)):
            places = upload(np.concatenate(banned), scores.device)
            scores.view(-1).index_fill_(0, places, -_OVERWHELMING)

    def _rules_of(self, sequence: Sequence, vocab_size: int) -> TokenRules:
        if sequence not in self._rules:
            shared = self._rules_of_request(sequence, vocab_size)
            self._rules[sequence] = TokenRules(sequence.request, shared)
        return self._rules[sequence]

    def _rules_of_request(self, sequence: Sequence, vocab_size: int) -> RequestRules:
        if sequence.group not in self._request_rules:
            self._request_rules[sequence.group] = RequestRules(sequence.request, vocab_size)
        return self._request_rules[sequence.group]


def count_logprobs(sequences: list[Sequence], vocab_size: int) -> int | None:
    """Returns the `num_logprobs` that a batch needs."""
    wanted = [s.request.sampling.top_logprobs for s in sequences if s.wants_logprobs]
    return min(max(wanted), vocab_size) if wanted else None


def read_tokens(results: Tensor, sequences: list[Sequence]) -> list[Token | None]:
    """A row that is not finite gives None."""
    if results.shape[1] == 2:
        token_ids, largest = results.T.tolist()
        if math.isfinite(sum(largest)):
            return list(map(_plain_token, token_ids))
        pairs = zip(token_ids, largest, strict=True)
        return [_plain_token(i) if math.isfinite(logit) else None for i, logit in pairs]
    return [
        _read_token(row, s.request.sampling)
        for row, s in zip(results.tolist(), sequences, strict=True)
    ]


def _read_token(row: list[float], sampling: Sampling) -> Token | None:
    token_id, largest, logprob, *top = row
    values, ids = top[: sampling.top_logprobs], top[len(top) // 2 :]
    if not math.isfinite(largest + logprob + sum(values)):
        return None
    if not sampling.logprobs:
        return _plain_token(token_id)
    return Token(int(token_id), logprob, tuple(zip(map(int, ids), values, strict=False)))


@cache
def _plain_token(token_id: float) -> Token:
    return Token(int(token_id))


def _fill_bitmask(sequences: list[Sequence], vocab_size: int) -> Any:
    matchers = [s.grammar.matcher_after(s.output_ids) for s in sequences if s.grammar]
    bitmask = fill_bitmask(matchers, vocab_size)
    for sequence, matcher in zip(sequences, matchers, strict=True):
        if matcher.is_error() and not sequence.is_finished:
            raise ValueError(f"the grammar cannot go on: {matcher.get_error()}")
    return bitmask
