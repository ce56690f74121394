"""Draws tokens at a temperature, within top-k, top-p and min-p."""

import random

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from foveal.engine.sampling.logits_processor import Row
from foveal.kernels.transfer import upload
from foveal.protocol.sampling import Sampling

_NUM_CANDIDATES = 256  # nearly always enough to hold a nucleus, and far quicker than a sort


class TopKTopPSampler:
    """Draws a token for each row of one batch, whose settings it keeps on the device."""

    def __init__(self, params: list[Sampling], vocab_size: int, device: torch.device) -> None:
        temperatures = [p.temperature for p in params]
        min_ps = [p.min_p or 0 for p in params]
        top_ps = [1 if p.top_p is None else p.top_p for p in params]
        top_ks = [min(max(p.top_k or 0, 0), vocab_size) for p in params]
        truncated = [i for i in range(len(params)) if top_ks[i] or top_ps[i] < 1]

        floats = upload(np.array([temperatures, min_ps, top_ps], np.float32), device)[..., None]
        self._temperature, self._min_p, top_p = floats
        self._truncated = upload(np.array(truncated, np.int64), device)
        self._top_k = upload(np.array(top_ks)[truncated], device)[:, None]
        self._top_p = top_p[self._truncated]
        self._num_candidates = min(max(_NUM_CANDIDATES, *top_ks), vocab_size)
        self._candidates_suffice = all(top_ks[i] for i in truncated)
        self._generator = np.random.default_rng()

    def sample(self, scores: Tensor, rows: list[Row]) -> Tensor:
        probs = (scores / self._temperature).softmax(-1)
        floors = probs.amax(-1, keepdim=True) * self._min_p
        truncated = self._truncated
        if len(truncated):
            floors[truncated] = floors[truncated].maximum(self._find_floors(probs[truncated]))
        totals = probs.masked_fill_(probs < floors, 0).cumsum(-1, dtype=torch.float64)
        targets = upload(self._uniforms(rows), scores.device)[:, None] * totals[:, -1:]
        return torch.searchsorted(totals, targets, right=True)[:, 0].clamp_max(scores.shape[1] - 1)

    def _uniforms(self, rows: list[Row]) -> NDArray[np.float64]:
        """Returns a random number for each row. A seeded one depends on seed and position alone."""
        uniforms = self._generator.random(len(rows))
        for i, row in enumerate(rows):
            seed = row.sequence.request.seed
            if seed is not None:
                uniforms[i] = random.Random(f"{seed} {row.num_outputs}").random()
        return uniforms

    def _find_floors(self, probs: Tensor) -> Tensor:
        """Returns, for each row, the smallest probability that survives top-k and then top-p."""
        # On a GPU, learning whether the candidates were enough would mean waiting for it.
        if self._candidates_suffice or probs.is_cpu:
            best, last = self._truncate(probs, self._num_candidates)
            if self._candidates_suffice or (last < self._num_candidates).all():
                return best.gather(1, last.clamp_max(self._num_candidates - 1))
        vocab_size = probs.shape[1]
        best, last = self._truncate(probs, vocab_size)
        return best.gather(1, last.clamp_max(vocab_size - 1))

    def _truncate(self, probs: Tensor, width: int) -> tuple[Tensor, Tensor]:
        """Returns the `width` largest probabilities, and the index of the last that is kept."""
        best = probs.topk(width).values
        totals = best.cumsum(-1)
        kept_by_k = totals.gather(1, (self._top_k - 1).clamp_min(0))
        mass = torch.where(self._top_k > 0, kept_by_k, 1)
        return best, (totals < self._top_p * mass).sum(-1, keepdim=True)
