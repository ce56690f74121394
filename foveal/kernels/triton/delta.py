"""Gated DeltaNet's convolution and recurrence. A program walks one sequence's tokens in order."""

from __future__ import annotations

import triton
import triton.language as tl


@triton.jit
def _earlier(
    chunk: tl.tensor,
    conv_state: tl.tensor,
    source: tl.tensor,
    rows: tl.tensor,
    inside: tl.tensor,
    WIDTH: tl.constexpr,
    KEPT: tl.constexpr,
) -> tl.tensor:
    """Loads some rows of a chunk. Negative rows precede it, and come from `conv_state`."""
    new = tl.load(chunk + rows * WIDTH, inside & (rows >= 0), 0.0)
    is_kept = inside & (rows < 0) & (source >= 0)
    old = tl.load(conv_state + ((source + 1) * KEPT + rows) * WIDTH, is_kept, 0.0)
    return new.to(tl.float32) + old.to(tl.float32)


@triton.jit
def causal_conv1d(
    x: tl.tensor,
    conv_weight: tl.tensor,
    conv_state: tl.tensor,
    query_start_loc: tl.tensor,
    state_indices: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    KEPT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    seq, columns = tl.program_id(0), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    first = tl.load(query_start_loc + seq)
    length = (tl.load(query_start_loc + seq + 1) - first).to(tl.int32)
    source, target = tl.load(state_indices + 2 * seq), tl.load(state_indices + 2 * seq + 1)
    chunk, kept, real = x + first * WIDTH + columns, conv_state + columns, columns < WIDTH
    steps = tl.arange(0, ROWS)[:, None]
    for start in range(0, length, ROWS):
        rows = start + steps
        inside, total = real & (rows < length), tl.zeros([ROWS, COLUMNS], tl.float32)
        for tap in tl.static_range(KEPT + 1):
            values = _earlier(chunk, kept, source, rows - KEPT + tap, inside, WIDTH, KEPT)
            total += values * tl.load(conv_weight + tap * WIDTH + columns, real, 0.0)
        tl.store(out + (first + rows) * WIDTH + columns, total * tl.sigmoid(total), inside)
    is_written = real & (steps < KEPT) & (target >= 0)
    last = _earlier(chunk, kept, source, length - KEPT + steps, is_written, WIDTH, KEPT)
    tl.store(kept + (target * KEPT + steps) * WIDTH, last, is_written)


@triton.jit
def gated_delta_rule(
    qkv: tl.tensor,
    gates: tl.tensor,
    rates: tl.tensor,
    recurrent_state: tl.tensor,
    query_start_loc: tl.tensor,
    state_indices: tl.tensor,
    out: tl.tensor,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    PADDED_KEY_DIM: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Updates some columns of one head's state, which stay in registers from token to token."""
    seq, head = tl.program_id(0), tl.program_id(1)
    dims, columns = tl.arange(0, PADDED_KEY_DIM), tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
    is_key, is_value = dims < KEY_DIM, columns < VALUE_DIM
    source, target = tl.load(state_indices + 2 * seq), tl.load(state_indices + 2 * seq + 1)
    cells = recurrent_state + (head * KEY_DIM + dims[:, None]) * VALUE_DIM + columns[None, :]
    inside, size = is_key[:, None] & is_value[None, :], HEADS * KEY_DIM * VALUE_DIM
    state = tl.load(cells + source * size, inside & (source >= 0), 0.0)
    rate, bias = tl.load(rates + head), tl.load(rates + HEADS + head)
    keys_width, q_at = KEY_HEADS * KEY_DIM, head // (HEADS // KEY_HEADS) * KEY_DIM + dims

    for t in range(tl.load(query_start_loc + seq), tl.load(query_start_loc + seq + 1)):
        row = qkv + t * (2 * keys_width + HEADS * VALUE_DIM)
        q = tl.load(row + q_at, is_key, 0.0).to(tl.float32)
        k = tl.load(row + keys_width + q_at, is_key, 0.0).to(tl.float32)
        v = tl.load(row + 2 * keys_width + head * VALUE_DIM + columns, is_value, 0.0).to(tl.float32)
        q, k = q * tl.rsqrt((tl.sum(q * q) + 1e-6) * KEY_DIM), k * tl.rsqrt(tl.sum(k * k) + 1e-6)
        beta = tl.sigmoid(tl.load(gates + t * 2 * HEADS + head).to(tl.float32))
        step = tl.load(gates + (t * 2 + 1) * HEADS + head).to(tl.float32) + bias
        state *= tl.exp(-rate * (tl.maximum(step, 0.0) + tl.log(1 + tl.exp(-tl.abs(step)))))
        state += k[:, None] * ((v - tl.sum(state * k[:, None], 0)) * beta)[None, :]
        found = tl.sum(state * q[:, None], 0)
        tl.store(out + (t * HEADS + head) * VALUE_DIM + columns, found, is_value)
    tl.store(cells + target * size, state, inside & (target >= 0))
