"""Chooses each sequence's next token from its logits."""

import math
import random
from collections import Counter

import numpy as np
import torch
from torch import Tensor

from foveal.engine.messages import Token
from foveal.engine.scheduling.sequence import Sequence
from foveal.engine.structured_output import forbidden_tokens
from foveal.protocol.sampling import Sampling

_GREEDY_BELOW = 1e-5  # dividing by a smaller temperature overflows
_NUM_CANDIDATES = 256  # nearly always enough to hold a nucleus, and far quicker than a sort


def sample(logits: Tensor, sequences: list[Sequence]) -> list[Token | None]:
    """Samples a token for each row, or gives None for a row that is not finite.

    Log-probabilities are the model's own, before any penalty, grammar or temperature.
    """
    logits = logits.float()
    # On a CPU, NumPy reduces a row many times faster than torch, which wakes its threads for it.
    rows = logits.numpy() if logits.is_cpu else logits
    with np.errstate(all="ignore"):
        is_finite = [math.isfinite(total) for total in rows.sum(-1).tolist()]
    settings = [sequence.request.sampling for sequence in sequences]
    logprobs = {i: logits[i].log_softmax(-1) for i, s in enumerate(settings) if s.logprobs}
    for i, sequence in enumerate(sequences):
        _apply_penalties(logits[i], sequence)
    _apply_grammars(logits, sequences)

    chosen = rows.argmax(-1).tolist()
    drawn = [i for i, s in enumerate(settings) if is_finite[i] and _temperature(s) >= _GREEDY_BELOW]
    if drawn:
        picks = _draw(logits[drawn], [sequences[i] for i in drawn]).tolist()
        for i, token_id in zip(drawn, picks, strict=True):
            chosen[i] = token_id

    tokens: list[Token | None] = []
    for i, token_id in enumerate(chosen):
        if not is_finite[i]:
            tokens.append(None)
        elif i in logprobs:
            values, ids = logprobs[i].topk(min(settings[i].top_logprobs, logits.shape[1]))
            top = tuple(zip(ids.tolist(), values.tolist(), strict=True))
            tokens.append(Token(token_id, float(logprobs[i][token_id]), top))
        else:
            tokens.append(Token(token_id))
    return tokens


def _temperature(sampling: Sampling) -> float:
    return sampling.temperature or 0


def _apply_penalties(row: Tensor, sequence: Sequence) -> None:
    """Applies the bias and the penalties. Only repetition counts the prompt, as in transformers."""
    sampling = sequence.request.sampling
    if sampling.logit_bias:
        row[list(sampling.logit_bias)] += row.new_tensor(list(sampling.logit_bias.values()))
    if (penalty := sampling.repetition_penalty or 1) != 1:
        seen = torch.tensor(list(set(sequence.token_ids)), device=row.device)
        row[seen] = torch.where(row[seen] > 0, row[seen] / penalty, row[seen] * penalty)
    if (sampling.presence_penalty or sampling.frequency_penalty) and sequence.num_outputs:
        counts = Counter(sequence.output_ids)
        times = row.new_tensor(list(counts.values()))
        row[list(counts)] -= sampling.presence_penalty + sampling.frequency_penalty * times


def _apply_grammars(logits: Tensor, sequences: list[Sequence]) -> None:
    matchers = {
        i: sequence.grammar.matcher_after(sequence.output_ids)
        for i, sequence in enumerate(sequences)
        if sequence.grammar
    }
    if matchers:
        masks = torch.from_numpy(forbidden_tokens(list(matchers.values()), logits.shape[1]))
        for i, mask in zip(matchers, masks.to(logits.device), strict=True):
            logits[i].masked_fill_(mask, -math.inf)


def _draw(logits: Tensor, sequences: list[Sequence]) -> Tensor:
    settings = [sequence.request.sampling for sequence in sequences]

    def column(values: list[float]) -> Tensor:
        return logits.new_tensor(values)[:, None]

    probs = (logits / column([_temperature(s) for s in settings])).softmax(-1)
    floors = probs.amax(-1, keepdim=True) * column([s.min_p or 0 for s in settings])
    if truncated := [
        i for i, s in enumerate(settings) if (s.top_k or 0) > 0 or s.top_p not in (None, 1)
    ]:
        floors[truncated] = floors[truncated].maximum(
            _smallest_kept_probability(probs[truncated], [settings[i] for i in truncated])
        )
    totals = torch.where(probs >= floors, probs, 0).cumsum(-1, dtype=torch.float64)
    # A draw depends only on the seed and the position, so batching and preemption cannot change it.
    draws = [random.Random(f"{s.request.seed} {s.num_outputs}").random() for s in sequences]
    targets = totals.new_tensor(draws)[:, None] * totals[:, -1:]
    return torch.searchsorted(totals, targets, right=True)[:, 0].clamp_max(logits.shape[1] - 1)


def _smallest_kept_probability(probs: Tensor, settings: list[Sampling]) -> Tensor:
    """Returns, for each row, the smallest probability that survives top-k and then top-p."""
    vocab_size = probs.shape[1]
    ks = [min(s.top_k, vocab_size) if s.top_k and s.top_k > 0 else 0 for s in settings]
    top_k = torch.tensor(ks, device=probs.device)[:, None]
    top_p = probs.new_tensor([1 if s.top_p is None else s.top_p for s in settings])[:, None]
    for width in (min(max(_NUM_CANDIDATES, *ks), vocab_size), vocab_size):
        best = probs.topk(width).values
        running = best.cumsum(-1)
        mass = torch.where(top_k > 0, running.gather(1, (top_k - 1).clamp_min(0)), 1)
        last = (running < top_p * mass).sum(-1, keepdim=True)
        if (last < width).all():
            break
    return best.gather(1, last.clamp_max(width - 1))
