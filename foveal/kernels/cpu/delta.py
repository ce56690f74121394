"""Gated DeltaNet's convolution and recurrence.

A head's state is stored in strips of sixteen values, [value_dim / 16, key_dim, 16], so that a strip
that has just been read is still in L1 when it is updated.
"""

from typing import Any

import numpy as np

from foveal.kernels.cpu.simd import LANES, exp, helper, kernel, load, span, splat, store


@helper
def _earlier(x: Any, conv_state: Any, first: int, source: int, token: int, column: int) -> Any:
    """Loads sixteen channels of a token, from `conv_state` if the token precedes its chunk."""
    if token >= first:
        return load(x, token * x.shape[1] + column)
    if source < 0:
        return splat(0.0)
    return load(
        conv_state, ((source + 1) * conv_state.shape[1] + token - first) * x.shape[1] + column
    )


@kernel()
def causal_conv1d(
    x: Any, conv_weight: Any, conv_state: Any, query_start_loc: Any, state_indices: Any, out: Any
) -> None:
    num_kept, width = conv_state.shape[1], x.shape[1]
    for seq in range(len(state_indices)):
        first, stop = query_start_loc[seq], query_start_loc[seq + 1]
        source, target = state_indices[seq, 0], state_indices[seq, 1]
        for t in range(first, stop):
            for c in range(0, width, LANES):
                total = splat(0.0)
                for tap in range(num_kept + 1):
                    value = _earlier(x, conv_state, first, source, t - num_kept + tap, c)
                    total = total + value * load(conv_weight, tap * width + c)
                store(out, t * width + c, total / (1.0 + exp(0.0 - total)))
        for row in range(num_kept if target >= 0 else 0):
            for c in range(0, width, LANES):
                value = _earlier(x, conv_state, first, source, stop - num_kept + row, c)
                store(conv_state, (target * num_kept + row) * width + c, value)


@helper
def _dot(row: Any, first: int, second: int, length: int) -> Any:
    total = np.float32(0)
    for i in range(length):
        total += row[first + i] * row[second + i]
    return total


@helper
def _update(
    row: Any, head: int, decay: Any, beta: Any, recurrent_state: Any, old: int, new: int, out: Any
) -> None:
    """Applies one token to one head, reading its state at offset `old` and writing it at `new`."""
    num_heads, key_dim, value_dim = recurrent_state.shape[1:]
    keys_width = (len(row) - num_heads * value_dim) // 2
    q = head * keys_width // (num_heads * key_dim) * key_dim
    k, v = keys_width + q, 2 * keys_width + head * value_dim
    q_scale = np.float32(1 / np.sqrt((_dot(row, q, q, key_dim) + 1e-6) * key_dim))
    k_scale = np.float32(1 / np.sqrt(_dot(row, k, k, key_dim) + 1e-6))
    overlap = _dot(row, q, k, key_dim)
    for column in range(0, value_dim, LANES):
        strip, recalled, found = column * key_dim, splat(0.0), splat(0.0)
        for i in range(key_dim):
            state = load(recurrent_state, old + strip + i * LANES)
            recalled, found = recalled + state * row[k + i], found + state * row[q + i]
        change = (load(row, v + column) - recalled * (decay * k_scale)) * (beta * k_scale)
        for i in range(key_dim):
            state = load(recurrent_state, old + strip + i * LANES)
            store(recurrent_state, new + strip + i * LANES, state * decay + change * row[k + i])
        store(out, head * value_dim + column, (found * decay + change * overlap) * q_scale)


@helper
def _follow_head(
    qkv: Any,
    gates: Any,
    rates: Any,
    recurrent_state: Any,
    tokens: Any,
    state_indices: Any,
    head: int,
    out: Any,
) -> None:
    num_heads, size = recurrent_state.shape[1], recurrent_state.shape[2] * recurrent_state.shape[3]
    old, new = (
        (state_indices[0] * num_heads + head) * size,
        (state_indices[1] * num_heads + head) * size,
    )
    if state_indices[0] < 0:
        old = new
        for i in range(0, size, LANES):
            store(recurrent_state, new + i, splat(0.0))
    for t in range(tokens[0], tokens[1]):
        beta = np.float32(1 / (1 + np.exp(-gates[t, head])))
        step = np.float64(gates[t, num_heads + head] + rates[1, head])
        softplus = max(step, 0.0) + np.log1p(np.exp(-abs(step)))
        decay = np.float32(np.exp(-rates[0, head] * softplus))
        _update(qkv[t], head, decay, beta, recurrent_state, old, new, out[t])
        old = new


@kernel()
def gated_delta_rule(
    qkv: Any,
    gates: Any,
    rates: Any,
    recurrent_state: Any,
    query_start_loc: Any,
    state_indices: Any,
    out: Any,
    task_id: int,
    num_tasks: int,
) -> None:
    for item in range(*span(len(state_indices) * recurrent_state.shape[1], task_id, num_tasks)):
        # Heads vary slowest, so that a long chunk is divided evenly among the threads.
        head, seq = divmod(item, len(state_indices))
        if state_indices[seq, 1] >= 0:
            tokens = (query_start_loc[seq], query_start_loc[seq + 1])
            _follow_head(qkv, gates, rates, recurrent_state, tokens, state_indices[seq], head, out)
