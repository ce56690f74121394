"""Gated DeltaNet's convolution and recurrence.

A head's state is stored in strips of sixteen values, [value_dim / 16, key_dim, 16], so that a strip
that has just been read is still in L1 when it is updated.
"""

import numpy as np

from foveal.kernels.cpu.simd import (
    LANES,
    Array,
    Vector,
    exp,
    helper,
    kernel,
    load,
    span,
    splat,
    store,
)


@helper
def _earlier(
    x: Array, conv_state: Array, first: int, source: int, token: int, column: int
) -> Vector:
    """Loads sixteen channels of a token, from `conv_state` if the token precedes its chunk."""
    if token >= first:
        return load(x, token * x.shape[1] + column)
    if source < 0:
        return splat(0.0)
    row = (source + 1) * conv_state.shape[1] + token - first
    return load(conv_state, row * x.shape[1] + column)


@kernel()
def causal_conv1d(
    x: Array,
    conv_weight: Array,
    conv_state: Array,
    query_start_loc: Array,
    state_indices: Array,
    out: Array,
) -> None:
    num_kept = conv_state.shape[1]
    width = x.shape[1]
    for seq in range(len(state_indices)):
        first = query_start_loc[seq]
        stop = query_start_loc[seq + 1]
        source = state_indices[seq, 0]
        target = state_indices[seq, 1]
        for t in range(first, stop):
            for c in range(0, width, LANES):
                total = splat(0.0)
                for tap in range(num_kept + 1):
                    value = _earlier(x, conv_state, first, source, t - num_kept + tap, c)
                    total = total + value * load(conv_weight, tap * width + c)
                store(out, t * width + c, total / (1.0 + exp(0.0 - total)))
        if target < 0:
            continue
        for row in range(num_kept):
            for c in range(0, width, LANES):
                value = _earlier(x, conv_state, first, source, stop - num_kept + row, c)
                store(conv_state, (target * num_kept + row) * width + c, value)


@helper
def _dot(row: Array, first: int, second: int, length: int) -> np.float32:
    total = np.float32(0)
    for i in range(length):
        total += row[first + i] * row[second + i]
    return total


@helper
def _update(
    row: Array,
    head: int,
    decay: np.float32,
    beta: np.float32,
    recurrent_state: Array,
    old: int,
    new: int,
    out: Array,
) -> None:
    """Applies one token to one head, reading its state at offset `old` and writing it at `new`."""
    num_heads, key_dim, value_dim = recurrent_state.shape[1:]
    keys_width = (len(row) - num_heads * value_dim) // 2
    q = head * keys_width // (num_heads * key_dim) * key_dim
    k = keys_width + q
    v = 2 * keys_width + head * value_dim
    q_scale = np.float32(1 / np.sqrt((_dot(row, q, q, key_dim) + 1e-6) * key_dim))
    k_scale = np.float32(1 / np.sqrt(_dot(row, k, k, key_dim) + 1e-6))
    overlap = _dot(row, q, k, key_dim)
    for column in range(0, value_dim, LANES):
        strip = column * key_dim
        recalled = splat(0.0)
        found = splat(0.0)
        for i in range(key_dim):
            state = load(recurrent_state, old + strip + i * LANES)
            recalled = recalled + state * row[k + i]
            found = found + state * row[q + i]
        change = (load(row, v + column) - recalled * (decay * k_scale)) * (beta * k_scale)
        for i in range(key_dim):
            state = load(recurrent_state, old + strip + i * LANES)
            store(recurrent_state, new + strip + i * LANES, state * decay + change * row[k + i])
        store(out, head * value_dim + column, (found * decay + change * overlap) * q_scale)


@helper
def _follow_head(
    qkv: Array,
    gates: Array,
    rates: Array,
    recurrent_state: Array,
    start: int,
    stop: int,
    state_indices: Array,
    head: int,
    out: Array,
) -> None:
    """Applies a sequence's tokens `start` to `stop` to one head, in order."""
    num_heads = recurrent_state.shape[1]
    size = recurrent_state.shape[2] * recurrent_state.shape[3]
    old = (state_indices[0] * num_heads + head) * size
    new = (state_indices[1] * num_heads + head) * size
    if state_indices[0] < 0:
        old = new
        for i in range(0, size, LANES):
            store(recurrent_state, new + i, splat(0.0))
    for t in range(start, stop):
        beta = np.float32(1 / (1 + np.exp(-gates[t, head])))
        step = np.float64(gates[t, num_heads + head] + rates[1, head])
        softplus = max(step, 0.0) + np.log1p(np.exp(-abs(step)))
        decay = np.float32(np.exp(-rates[0, head] * softplus))
        _update(qkv[t], head, decay, beta, recurrent_state, old, new, out[t])
        old = new


@helper
def _continues(state_indices: Array, seq: int) -> bool:
    """Says whether a sequence reads the state that the one before it writes, as a draft's does."""
    if not 0 < seq < len(state_indices):
        return False
    return bool(0 <= state_indices[seq, 0] == state_indices[seq - 1, 1])


@kernel()
def gated_delta_rule(
    qkv: Array,
    gates: Array,
    rates: Array,
    recurrent_state: Array,
    query_start_loc: Array,
    state_indices: Array,
    out: Array,
    task_id: int,
    num_tasks: int,
) -> None:
    for item in range(*span(len(state_indices) * recurrent_state.shape[1], task_id, num_tasks)):
        # Heads vary slowest, so that a long chunk is divided evenly among the threads.
        head, seq = divmod(item, len(state_indices))
        # A sequence that continues another is left to the thread that has that one.
        is_mine = state_indices[seq, 1] >= 0 and not _continues(state_indices, seq)
        while is_mine:
            start = query_start_loc[seq]
            stop = query_start_loc[seq + 1]
            _follow_head(
                qkv, gates, rates, recurrent_state, start, stop, state_indices[seq], head, out
            )
            seq += 1
            is_mine = _continues(state_indices, seq)
