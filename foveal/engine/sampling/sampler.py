"""Chooses each row's next token from its logits, without reading anything from the device."""

import math
from functools import cache

import numpy as np
import torch
from torch import Tensor

from foveal.engine.messages import EngineCoreRequest, Token
from foveal.engine.sampling.grammar_mask import GrammarMask
from foveal.engine.sampling.logit_bias import LogitBias
from foveal.engine.sampling.logits_processor import LogitsProcessor, Row
from foveal.engine.sampling.penalties import Penalties
from foveal.engine.sampling.token_rules import TokenRules
from foveal.engine.sampling.top_k_top_p import TopKTopPSampler
from foveal.kernels.reference import Kernels
from foveal.kernels.transfer import upload

_GREEDY_BELOW = 1e-5  # dividing by a smaller temperature overflows
_NUM_PLAIN_COLUMNS = 2  # of a result: the token's id, and the largest score


class _Batch:
    """Says which rows need what. It lasts for as long as the same sequences are sampled."""

    def __init__(
        self,
        rows: list[Row],
        processors: list[LogitsProcessor],
        vocab_size: int,
        device: torch.device,
    ) -> None:
        self.processors = [
            processor for processor in processors if processor.begin_batch(rows, vocab_size)
        ]
        params = [row.sequence.request.sampling for row in rows]

        temperatures = [sampling.temperature or 0 for sampling in params]
        self.random_rows = [i for i, value in enumerate(temperatures) if value >= _GREEDY_BELOW]
        self.random_sampler = None
        if self.random_rows:
            self.random_indices = upload(np.array(self.random_rows, np.int64), device)
            random_params = [params[i] for i in self.random_rows]
            self.random_sampler = TopKTopPSampler(random_params, vocab_size, device)

        logprob_rows = [i for i, sampling in enumerate(params) if sampling.logprobs]
        self.logprob_indices = None
        if logprob_rows:
            self.logprob_indices = upload(np.array(logprob_rows, np.int64), device)

        named = [rows[i].sequence.request.logprob_token_ids for i in logprob_rows]
        self.logprob_token_ids = None  # for each of those rows, padded with -1
        if any(named):
            padded = np.full((len(named), max(map(len, named))), -1, np.int64)
            for row, token_ids in zip(padded, named, strict=True):
                row[: len(token_ids)] = token_ids
            self.logprob_token_ids = upload(padded, device)


class Sampler:
    """Runs the logits processors, and takes the best token or a random one for each row.

    Log-probabilities are the model's own, before any processor or temperature.
    """

    def __init__(self, kernels: Kernels, max_num_seqs: int) -> None:
        self._kernels = kernels
        self._processors: list[LogitsProcessor] = [
            LogitBias(kernels.device),
            Penalties(max_num_seqs, kernels.device),
            TokenRules(),
            GrammarMask(kernels),
        ]
        self._batch: _Batch
        self._serials: list[int] | None = None  # of the sequences that `_batch` can be used for

    def sample(self, logits: Tensor, rows: list[Row], num_logprobs: int | None) -> Tensor:
        """Returns a result for each row, which `read_tokens` takes once it is on the host.

        It holds the token's id and the largest score, and then any log-probabilities: the token's,
        the alternatives', and their ids. Even a row that is not finite has a valid id.

        `num_logprobs` is the most alternatives that a row wants, or None if none wants
        log-probabilities. If this raises, it can be called again.
        """
        try:
            return self._sample(logits, rows, num_logprobs)
        except Exception:
            self._serials = None
            for processor in self._processors:
                processor.reset()
            raise

    def _sample(self, logits: Tensor, rows: list[Row], num_logprobs: int | None) -> Tensor:
        batch = self._find_batch(rows, vocab_size=logits.shape[1])
        scores = logits
        if batch.processors:
            scores = logits.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
        for processor in batch.processors:
            processor.apply(scores, rows)

        largest, token_ids = self._kernels.find_largest(scores)
        if batch.random_sampler:
            random_scores = scores[batch.random_indices].float()
            random_rows = [rows[i] for i in batch.random_rows]
            drawn_ids = batch.random_sampler.sample(random_scores, random_rows)
            token_ids[batch.random_indices] = drawn_ids
        for processor in batch.processors:
            processor.append(token_ids)

        results = torch.stack([token_ids, largest.float()], 1)  # float32 holds any id exactly
        if num_logprobs is None:
            return results
        results = torch.nn.functional.pad(results, (0, 1 + 2 * num_logprobs))
        indices = batch.logprob_indices
        if indices is not None:
            logprobs = logits[indices].float().log_softmax(-1)
            chosen = logprobs.gather(1, token_ids[indices, None])
            top_values, top_ids = logprobs.topk(num_logprobs)
            named = batch.logprob_token_ids
            if named is not None:
                first_ids = top_ids[:, : named.shape[1]]
                first_ids.copy_(torch.where(named < 0, first_ids, named))
                top_values = logprobs.gather(1, top_ids)
            results[indices, _NUM_PLAIN_COLUMNS:] = torch.cat([chosen, top_values, top_ids], 1)
        return results

    def _find_batch(self, rows: list[Row], vocab_size: int) -> _Batch:
        serials = [row.sequence.serial for row in rows]
        if serials != self._serials:
            self._batch = _Batch(rows, self._processors, vocab_size, self._kernels.device)
            # A batch counts on one token for each sequence in each step.
            has_drafts = any(row.draft for row in rows)
            self._serials = None if has_drafts else serials
        return self._batch


def count_logprobs(rows: list[Row], vocab_size: int) -> int | None:
    """Returns the `num_logprobs` that a batch needs."""
    requests = [row.sequence.request for row in rows]
    counts = [request.num_logprobs for request in requests if request.sampling.logprobs]
    return min(max(counts), vocab_size) if counts else None


def read_tokens(results: Tensor, rows: list[Row]) -> list[Token | None]:
    """Returns each row's token, or None for a row that is not finite."""
    if results.shape[1] > _NUM_PLAIN_COLUMNS:
        pairs = zip(results.tolist(), rows, strict=True)
        return [_read_token(result, row.sequence.request) for result, row in pairs]
    token_ids, largest = results.T.tolist()
    return [
        _plain_token(token_id) if math.isfinite(score) else None
        for token_id, score in zip(token_ids, largest, strict=True)
    ]


def _read_token(result: list[float], request: EngineCoreRequest) -> Token | None:
    token_id, largest, logprob, *top = result
    top_values = top[: request.num_logprobs]
    top_ids = top[len(top) // 2 :]
    if not math.isfinite(largest + logprob + sum(top_values)):
        return None
    if not request.sampling.logprobs:
        return _plain_token(token_id)
    return Token(int(token_id), logprob, tuple(zip(map(int, top_ids), top_values, strict=False)))


@cache
def _plain_token(token_id: float) -> Token:
    return Token(int(token_id))
