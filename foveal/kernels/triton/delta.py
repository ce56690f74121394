"""Gated DeltaNet's convolution and recurrence.

`decode` takes the sequences with one new token. The others use the chunked form of Yang et al.,
"Gated Delta Networks" (2025), which turns the recurrence into matrix products: `prepare_chunks`
solves all the chunks at once, and `prefill` carries the state through them in order.
"""

from __future__ import annotations

import triton
import triton.language as tl


@triton.jit
def _continues(state_indices: tl.tensor, seq: tl.tensor, is_real: tl.tensor) -> tl.tensor:
    """Says whether a sequence reads the state that the one before it writes, as a draft's does."""
    has_previous = is_real & (seq > 0)
    source = tl.load(state_indices + 2 * seq, has_previous, -1)
    return (source >= 0) & (source == tl.load(state_indices + 2 * seq - 1, has_previous, -1))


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
    blocks: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    KEPT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    block = blocks + 2 * tl.program_id(0)
    seq = tl.load(block)
    start = tl.load(block + 1).to(tl.int32)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    # Sequences that continue one another are read as one chunk, which ends with this one.
    leader = seq
    while _continues(state_indices, leader, leader >= 0):
        leader -= 1
    first = tl.load(query_start_loc + leader)
    length = (tl.load(query_start_loc + seq + 1) - first).to(tl.int32)
    source = tl.load(state_indices + 2 * leader)
    target = tl.load(state_indices + 2 * seq + 1)
    chunk = x + first * WIDTH + columns
    kept = conv_state + columns
    real = columns < WIDTH
    steps = tl.arange(0, ROWS)[:, None]
    rows = (tl.load(query_start_loc + seq) - first).to(tl.int32) + start + steps
    inside = real & (rows < length)
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for tap in tl.static_range(KEPT + 1):
        values = _earlier(chunk, kept, source, rows - KEPT + tap, inside, WIDTH, KEPT)
        total += values * tl.load(conv_weight + tap * WIDTH + columns, real, 0.0)
    tl.store(out + (first + rows) * WIDTH + columns, total * tl.sigmoid(total), inside)
    # The state is written by the only block that reads it, so the two may be the same.
    is_written = real & (steps < KEPT) & (target >= 0) & (start == 0)
    last = _earlier(chunk, kept, source, length - KEPT + steps, is_written, WIDTH, KEPT)
    tl.store(kept + (target * KEPT + steps) * WIDTH, last, is_written)


@triton.jit
def _gates(
    gates: tl.tensor,
    rates: tl.tensor,
    tokens: tl.tensor,
    real: tl.tensor,
    head: tl.tensor,
    HEADS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Returns beta and the decay's logarithm. A token that is not real changes nothing."""
    b = tl.load(gates + tokens * 2 * HEADS + head, real, 0.0).to(tl.float32)
    a = tl.load(gates + (tokens * 2 + 1) * HEADS + head, real, 0.0).to(tl.float32)
    a += tl.load(rates + HEADS + head)
    softplus = tl.maximum(a, 0.0) + tl.log(1 + tl.exp(-tl.abs(a)))
    beta = tl.where(real, tl.sigmoid(b), 0.0)
    log_decay = tl.where(real, -tl.load(rates + head) * softplus, 0.0)
    return beta, log_decay


@triton.jit
def _queries_and_keys(
    rows: tl.tensor,
    real: tl.tensor,
    key_head: tl.tensor,
    KEY_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    PADDED_KEY_DIM: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Loads and normalises both, as [rows, PADDED_KEY_DIM] in float32."""
    dims = tl.arange(0, PADDED_KEY_DIM)[None, :]
    at = rows[:, None] + key_head * KEY_DIM + dims
    inside = real[:, None] & (dims < KEY_DIM)
    q = tl.load(at, inside, 0.0).to(tl.float32)
    k = tl.load(at + KEY_HEADS * KEY_DIM, inside, 0.0).to(tl.float32)
    q *= tl.rsqrt((tl.sum(q * q, 1) + 1e-6) * KEY_DIM)[:, None]
    return q, k * tl.rsqrt(tl.sum(k * k, 1) + 1e-6)[:, None]


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    return tl.dot(a.to(dtype), b.to(dtype), input_precision="ieee")


@triton.jit
def decode(
    qkv: tl.tensor,
    gates: tl.tensor,
    rates: tl.tensor,
    query_start_loc: tl.tensor,
    recurrent_state: tl.tensor,
    state_indices: tl.tensor,
    out: tl.tensor,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    PADDED_KEY_DIM: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Updates some columns of one head's state with one token, and with each draft after it."""
    leader = tl.program_id(0)
    head = tl.program_id(1)
    first_token = tl.load(query_start_loc + leader)
    is_decode = tl.load(query_start_loc + leader + 1) - first_token == 1
    if not is_decode or _continues(state_indices, leader, is_decode):
        return
    stop = leader + 1
    while _continues(state_indices, stop, stop < tl.num_programs(0)):
        stop += 1
    dims = tl.arange(0, PADDED_KEY_DIM)
    columns = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
    is_key = dims < KEY_DIM
    is_value = columns < VALUE_DIM
    cells = recurrent_state + (head * KEY_DIM + dims[:, None]) * VALUE_DIM + columns[None, :]
    inside = is_key[:, None] & is_value[None, :]
    size = HEADS * KEY_DIM * VALUE_DIM
    keys_width = KEY_HEADS * KEY_DIM
    q_at = head // (HEADS // KEY_HEADS) * KEY_DIM + dims
    source = tl.load(state_indices + 2 * leader)
    state = tl.load(cells + source * size, inside & (source >= 0), 0.0)

    for seq in range(leader, stop):
        token = first_token + seq - leader
        row = qkv + token * (2 * keys_width + HEADS * VALUE_DIM)
        q = tl.load(row + q_at, is_key, 0.0).to(tl.float32)
        k = tl.load(row + keys_width + q_at, is_key, 0.0).to(tl.float32)
        v = tl.load(row + 2 * keys_width + head * VALUE_DIM + columns, is_value, 0.0).to(tl.float32)
        q = q * tl.rsqrt((tl.sum(q * q) + 1e-6) * KEY_DIM)
        k = k * tl.rsqrt(tl.sum(k * k) + 1e-6)
        beta, log_decay = _gates(gates, rates, token, token >= 0, head, HEADS)
        state *= tl.exp(log_decay)
        state += k[:, None] * ((v - tl.sum(state * k[:, None], 0)) * beta)[None, :]
        found = tl.sum(state * q[:, None], 0)
        tl.store(out + (token * HEADS + head) * VALUE_DIM + columns, found, is_value)
        target = tl.load(state_indices + 2 * seq + 1)
        tl.store(cells + target * size, state, inside & (target >= 0))


@triton.jit
def prepare_chunks(
    qkv: tl.tensor,
    gates: tl.tensor,
    rates: tl.tensor,
    query_start_loc: tl.tensor,
    blocks: tl.tensor,
    solved: tl.tensor,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    PADDED_KEY_DIM: tl.constexpr,
    LEVELS: tl.constexpr,
) -> None:
    """Writes the two matrices of a chunk that do not depend on the state, a row for each token.

    With D[i, j] the decay from token j to token i, they are the inverse of I + tril(beta * K K.T *
    D, -1), which resolves each correction's effect on the later ones, and tril(Q K.T * D).
    """
    CHUNK: tl.constexpr = 1 << LEVELS
    block = blocks + 2 * tl.program_id(0)
    head = tl.program_id(1)
    steps = tl.arange(0, CHUNK)
    seq = tl.load(block)
    i = steps[:, None]
    j = steps[None, :]
    tokens = tl.load(query_start_loc + seq) + tl.load(block + 1) + steps
    real = tokens < tl.load(query_start_loc + seq + 1)
    dtype: tl.constexpr = qkv.dtype.element_ty
    rows = qkv + tokens * (2 * KEY_HEADS * KEY_DIM + HEADS * VALUE_DIM)
    key_head = head // (HEADS // KEY_HEADS)
    q, k = _queries_and_keys(rows, real, key_head, KEY_HEADS, KEY_DIM, PADDED_KEY_DIM)
    beta, log_decay = _gates(gates, rates, tokens, real, head, HEADS)
    log_decay = tl.cumsum(log_decay, 0)
    decays = tl.exp(tl.where(i >= j, log_decay[:, None] - log_decay[None, :], float("-inf")))
    at = solved + (tokens[:, None] * HEADS + head) * 2 * CHUNK + j
    tl.store(at + CHUNK, _dot(q, tl.trans(k), dtype) * decays, real[:, None])

    # Each level joins the inverses of pairs of diagonal blocks. A power series would take fewer
    # products, but its terms grow huge when keys repeat, as they do in an image's blank parts.
    lower = beta[:, None] * _dot(k, tl.trans(k), dtype) * decays
    inverse = tl.where(i == j, 1.0, 0.0)
    for level in range(LEVELS):
        joining = tl.where((i > j) & ((i ^ j) >> level == 1), lower, 0.0)
        inverse -= _dot(_dot(inverse, joining, tl.float32), inverse, tl.float32)
    tl.store(at, inverse, real[:, None])


@triton.jit
def prefill(
    qkv: tl.tensor,
    gates: tl.tensor,
    rates: tl.tensor,
    query_start_loc: tl.tensor,
    recurrent_state: tl.tensor,
    state_indices: tl.tensor,
    out: tl.tensor,
    sequences: tl.tensor,
    solved: tl.tensor,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    PADDED_KEY_DIM: tl.constexpr,
    COLUMNS: tl.constexpr,
    LEVELS: tl.constexpr,
) -> None:
    """Updates some columns of one head's state, which stay in registers from chunk to chunk."""
    CHUNK: tl.constexpr = 1 << LEVELS
    seq = tl.load(sequences + 2 * tl.program_id(0))
    head = tl.program_id(1)
    dims = tl.arange(0, PADDED_KEY_DIM)[:, None]
    steps = tl.arange(0, CHUNK)
    columns = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    source = tl.load(state_indices + 2 * seq)
    target = tl.load(state_indices + 2 * seq + 1)
    cells = recurrent_state + (head * KEY_DIM + dims) * VALUE_DIM + columns
    is_cell = (dims < KEY_DIM) & (columns < VALUE_DIM)
    size = HEADS * KEY_DIM * VALUE_DIM
    state = tl.load(cells + source * size, is_cell & (source >= 0), 0.0)
    keys_width = KEY_HEADS * KEY_DIM
    key_head = head // (HEADS // KEY_HEADS)
    end = tl.load(query_start_loc + seq + 1)
    dtype: tl.constexpr = qkv.dtype.element_ty

    for first in range(tl.load(query_start_loc + seq), end, CHUNK):
        tokens = steps.to(tl.int64) + first
        real = tokens < end
        rows = qkv + tokens * (2 * keys_width + HEADS * VALUE_DIM)
        inside = real[:, None] & (columns < VALUE_DIM)
        q, k = _queries_and_keys(rows, real, key_head, KEY_HEADS, KEY_DIM, PADDED_KEY_DIM)
        v = tl.load(rows[:, None] + 2 * keys_width + head * VALUE_DIM + columns, inside, 0.0)
        beta, log_decay = _gates(gates, rates, tokens, real, head, HEADS)
        total = tl.sum(log_decay)
        log_decay = tl.cumsum(log_decay, 0)[:, None]
        at = solved + (tokens[:, None] * HEADS + head) * 2 * CHUNK + steps[None, :]

        missing = beta[:, None] * (v.to(tl.float32) - tl.exp(log_decay) * _dot(k, state, dtype))
        corrections = _dot(tl.load(at, real[:, None], 0.0), missing, dtype)
        found = tl.exp(log_decay) * _dot(q, state, dtype)
        found += _dot(tl.load(at + CHUNK, real[:, None], 0.0), corrections, dtype)
        tl.store(out + (tokens[:, None] * HEADS + head) * VALUE_DIM + columns, found, inside)
        faded = corrections * tl.exp(total - log_decay)
        state = state * tl.exp(total) + _dot(tl.trans(k), faded, dtype)
    tl.store(cells + target * size, state, is_cell & (target >= 0))
