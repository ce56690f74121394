"""A mixture of experts' routing, and the sum of their results."""

import numpy as np

from foveal.kernels.cpu.simd import Array, helper, kernel


@kernel()
def route(logits: Array, scales: Array, weights: Array, order: Array, offsets: Array) -> None:
    """Chooses each token's experts and their weights, and sorts the choices by expert."""
    top_k = weights.shape[1]
    experts = np.empty(len(order), np.int64)
    counts = np.zeros(len(scales), np.int64)
    for token in range(len(logits)):
        row = logits[token]
        is_taken = np.zeros(len(scales), np.bool_)
        for j in range(top_k):
            best = -1  # some expert is taken even if every logit is NaN
            for expert in range(len(scales)):
                if not is_taken[expert] and (best < 0 or row[expert] > row[best]):
                    best = expert
            is_taken[best] = True
            experts[token * top_k + j] = best
            counts[best] += 1
            weights[token, j] = np.exp(row[best] - row[experts[token * top_k]])
        total = weights[token].sum()
        for j in range(top_k):
            weights[token, j] *= scales[experts[token * top_k + j]] / total
    offsets[0] = 0
    for expert in range(len(scales)):
        offsets[expert + 1] = offsets[expert] + counts[expert]
    for i in range(len(order)):
        order[offsets[experts[i] + 1] - counts[experts[i]]] = i
        counts[experts[i]] -= 1


@kernel()
def combine(outputs: Array, weights: Array, shared: Array, gates: Array, out: Array) -> None:
    """Sums each token's weighted rows, and its gated row of `shared` unless that is empty."""
    top_k = weights.shape[1]
    for token in range(len(out)):
        total = out[token]
        total[:] = 0
        for j in range(top_k):
            _add_scaled(total, outputs[token * top_k + j], weights[token, j])
        if len(shared):
            _add_scaled(total, shared[token], np.float32(1 / (1 + np.exp(-gates[token, 0]))))


@helper
def _add_scaled(total: Array, row: Array, factor: Array) -> None:
    for i in range(len(total)):
        total[i] += row[i] * factor
