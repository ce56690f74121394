"""Draws tokens at a temperature, within top-k, top-p and min-p."""

import random

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from foveal.engine.scheduling.sequence import Sequence
from foveal.kernels.transfer import upload
from foveal.protocol.sampling import Sampling

_NUM_CANDIDATES = 256  # nearly always enough to hold a nucleus, and far quicker than a sort


class Draws:
    """Holds the settings of one batch's rows on the device, for as long as that batch lasts."""

    def __init__(self, settings: list[Sampling], vocab_size: int, device: torch.device) -> None:
        top_ks = [min(max(s.top_k or 0, 0), vocab_size) for s in settings]
        top_ps = [1 if s.top_p is None else s.top_p for s in settings]
        truncated = [i for i, (k, p) in enumerate(zip(top_ks, top_ps, strict=True)) if k or p < 1]
        columns = [[s.temperature for s in settings], [s.min_p or 0 for s in settings], top_ps]
        floats = upload(np.array(columns, np.float32), device)[..., None]
        self._temperature, self._min_p, top_p = floats
        self._truncated = upload(np.array(truncated, np.int64), device)
        self._top_k = upload(np.array(top_ks)[truncated], device)[:, None]
        self._top_p = top_p[self._truncated]
        self._num_candidates = min(max(_NUM_CANDIDATES, *top_ks), vocab_size)
        self._candidates_suffice = all(top_ks[i] for i in truncated)
        self._generator = np.random.default_rng()

    def draw(self, logits: Tensor, sequences: list[Sequence]) -> Tensor:
        probs = (logits / self._temperature).softmax(-1)
        floors = probs.amax(-1, keepdim=True) * self._min_p
        if len(rows := self._truncated):
            floors[rows] = floors[rows].maximum(self._smallest_kept_probability(probs[rows]))
        totals = probs.masked_fill_(probs < floors, 0).cumsum(-1, dtype=torch.float64)
        targets = upload(self._uniforms(sequences), logits.device)[:, None] * totals[:, -1:]
        return torch.searchsorted(totals, targets, right=True)[:, 0].clamp_max(logits.shape[1] - 1)

    def _uniforms(self, sequences: list[Sequence]) -> NDArray[np.float64]:
        """A seeded draw depends only on the seed and the position, whatever the batch is."""
        uniforms = self._generator.random(len(sequences))
        for i, sequence in enumerate(sequences):
            if (seed := sequence.request.seed) is not None:
                uniforms[i] = random.Random(f"{seed} {sequence.num_outputs}").random()
        return uniforms

    def _smallest_kept_probability(self, probs: Tensor) -> Tensor:
        """Returns, for each row, the smallest probability that survives top-k and then top-p."""
        widths = [self._num_candidates, probs.shape[1]]
        if self._candidates_suffice:
            del widths[1]
        elif not probs.is_cpu:  # learning whether they were enough would mean waiting for the GPU
            del widths[0]
        for width in widths:
            best = probs.topk(width).values
            running = best.cumsum(-1)
            kept_by_k = running.gather(1, (self._top_k - 1).clamp_min(0))
            mass = torch.where(self._top_k > 0, kept_by_k, 1)
            last = (running < self._top_p * mass).sum(-1, keepdim=True)
            if width == widths[-1] or (last < width).all():
                break
        return best.gather(1, last.clamp_max(width - 1))
