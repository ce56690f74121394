"""Paged attention with an online softmax. The cache is [slots, kv_heads, head_dim].

The heads that share a KV head are rows of one product, so they read its blocks once. `decode`
takes the sequences with one new token. `prefill` takes the others, a listed block of rows to each
program. `encoder` is the same over keys that are not paged.
Indices are loaded as int64, since a large cache has more than 2**31 elements.
"""

from __future__ import annotations

import triton
import triton.language as tl

from foveal.kernels.triton.formats import load_as


@triton.jit
def _scan(
    q: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    table: tl.tensor,
    starts: tl.tensor,
    ends: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    scale: float,
    key_stride: int,
    value_stride: int,
    DIM: tl.constexpr,
    PAGE: tl.constexpr,
    KEYS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Attends over keys `low` to `high - 1`. Also returns log2 of each row's total weight."""
    dims = tl.arange(0, q.shape[1])[None, :]
    # Finite, so that a row that has seen no key yet gives zeros and not NaN.
    peak = tl.full([q.shape[0]], -1e30, tl.float32)
    total = tl.zeros([q.shape[0]], tl.float32)
    weighted = tl.zeros(q.shape, tl.float32)
    for first in range(low, high, KEYS):
        index = first + tl.arange(0, KEYS)
        real = index < high  # the slots beyond may hold anything
        if table is None:
            slots = index.to(tl.int64)
        else:
            slots = tl.load(table + index // PAGE, real, 0) * PAGE + index % PAGE
        inside = real[:, None] & (dims < DIM)
        k = load_as(keys + slots[:, None] * key_stride + dims, inside, q.dtype)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * (scale * 1.4426950408889634)
        seen = real[None, :]
        if starts is not None:
            seen = seen & (index[None, :] >= starts) & (index[None, :] < ends)
        scores = tl.where(seen, scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights = tl.exp2(scores - new_peak[:, None])
        fade = tl.exp2(peak - new_peak)
        v = load_as(values + slots[:, None] * value_stride + dims, inside, q.dtype)
        weighted = tl.dot(weights.to(v.dtype), v, weighted * fade[:, None], input_precision="ieee")
        total = total * fade + tl.sum(weights, 1)
        peak = new_peak
    total = tl.maximum(total, 1e-30)
    return weighted / total[:, None], peak + tl.log2(total)


@triton.jit(do_not_specialize=["table_width"])
def prefill(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    key_starts: tl.tensor,
    key_ends: tl.tensor,
    query_start_loc: tl.tensor,
    block_tables: tl.tensor,
    table_width: int,
    scale: float,
    value_scale: float,
    blocks: tl.tensor,
    out: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    PAGE: tl.constexpr,
    KEYS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    # A prompt's last blocks have the most keys, so they start first.
    block = blocks + 2 * (tl.num_programs(0) - 1 - tl.program_id(0))
    kv_head = tl.program_id(1)
    seq = tl.load(block)
    first_row = tl.load(block + 1).to(tl.int32)
    first_token = tl.load(query_start_loc + seq)
    num_rows = (tl.load(query_start_loc + seq + 1) - first_token).to(tl.int32) * GROUP
    # Rows past the end repeat the last one, and are not stored.
    wanted = first_row + tl.arange(0, ROWS)[:, None]
    rows = tl.minimum(wanted, num_rows - 1)
    dims = tl.arange(0, PADDED_DIM)[None, :]
    tokens = first_token + rows // GROUP
    at = ((tokens * KV_HEADS + kv_head) * GROUP + rows % GROUP) * DIM + dims
    starts = tl.load(key_starts + tokens).to(tl.int32)
    ends = tl.load(key_ends + tokens).to(tl.int32)
    q = tl.load(queries + at, dims < DIM, 0.0)
    table = block_tables + seq * table_width
    k = keys + kv_head * DIM
    v = values + kv_head * DIM
    low = tl.min(starts)
    high = tl.max(ends)
    stride: tl.constexpr = KV_HEADS * DIM
    weighted, _ = _scan(
        q, k, v, table, starts, ends, low, high, scale, stride, stride, DIM, PAGE, KEYS
    )
    tl.store(out + at, weighted * value_scale, (wanted < num_rows) & (dims < DIM))


@triton.jit(do_not_specialize=["table_width"])
def decode(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    key_starts: tl.tensor,
    key_ends: tl.tensor,
    query_start_loc: tl.tensor,
    block_tables: tl.tensor,
    table_width: int,
    scale: float,
    value_scale: float,
    partial: tl.tensor,
    log_totals: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    PAGE: tl.constexpr,
    KEYS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    seq = tl.program_id(0)
    kv_head = tl.program_id(1)
    split = tl.program_id(2)
    token = tl.load(query_start_loc + seq)
    num_splits = tl.num_programs(2)
    if tl.load(query_start_loc + seq + 1) - token != 1:
        return
    start = tl.load(key_starts + token).to(tl.int32)
    end = tl.load(key_ends + token).to(tl.int32)
    split_size = tl.cdiv(end - start, num_splits * KEYS) * KEYS
    low = start + split * split_size
    high = tl.minimum(low + split_size, end)

    rows = tl.arange(0, ROWS)
    dims = tl.arange(0, PADDED_DIM)[None, :]
    heads = kv_head * GROUP + rows
    inside = (rows[:, None] < GROUP) & (dims < DIM)
    q = tl.load(queries + (token * KV_HEADS * GROUP + heads[:, None]) * DIM + dims, inside, 0.0)
    k = keys + kv_head * DIM
    v = values + kv_head * DIM
    table = block_tables + seq * table_width
    stride: tl.constexpr = KV_HEADS * DIM
    weighted, logs = _scan(
        q, k, v, table, start, end, low, high, scale, stride, stride, DIM, PAGE, KEYS
    )
    places = (seq * KV_HEADS * GROUP + heads) * num_splits + split
    tl.store(partial + places[:, None] * DIM + dims, weighted * value_scale, inside)
    tl.store(log_totals + places, logs, rows < GROUP)


@triton.jit(do_not_specialize=["num_splits"])
def join_splits(
    partial: tl.tensor,
    log_totals: tl.tensor,
    query_start_loc: tl.tensor,
    out: tl.tensor,
    num_splits: int,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
) -> None:
    seq = tl.program_id(0)
    head = tl.program_id(1)
    num_heads = tl.num_programs(1)
    token = tl.load(query_start_loc + seq)
    if tl.load(query_start_loc + seq + 1) - token != 1:
        return
    splits = tl.arange(0, MAX_SPLITS)
    dims = tl.arange(0, PADDED_DIM)
    places = (seq * num_heads + head) * num_splits + splits
    real = splits < num_splits
    logs = tl.load(log_totals + places, real, float("-inf"))
    weights = tl.exp2(logs - tl.max(logs))
    inside = real[:, None] & (dims[None, :] < DIM)
    parts = tl.load(partial + places[:, None] * DIM + dims[None, :], inside, 0.0)
    weighted = tl.sum(parts * weights[:, None], 0) / tl.sum(weights)
    tl.store(out + (token * num_heads + head) * DIM + dims, weighted, dims < DIM)


@triton.jit
def encoder(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    query_stride: int,
    key_stride: int,
    value_stride: int,
    query_start_loc: tl.tensor,
    key_start_loc: tl.tensor,
    scale: float,
    blocks: tl.tensor,
    out: tl.tensor,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    KEYS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Attends one block of one head's queries. The strides are those between tokens."""
    block = blocks + 2 * tl.program_id(0)
    head = tl.program_id(1)
    segment = tl.load(block)
    dims = tl.arange(0, PADDED_DIM)[None, :]
    tokens = tl.load(query_start_loc + segment) + tl.load(block + 1) + tl.arange(0, ROWS)[:, None]
    inside = (tokens < tl.load(query_start_loc + segment + 1)) & (dims < DIM)
    q = tl.load(queries + tokens * query_stride + head * DIM + dims, inside, 0.0)
    low = tl.load(key_start_loc + segment).to(tl.int32)
    high = tl.load(key_start_loc + segment + 1).to(tl.int32)
    k = keys + head * DIM
    v = values + head * DIM
    weighted, _ = _scan(
        q, k, v, None, None, None, low, high, scale, key_stride, value_stride, DIM, 1, KEYS
    )
    tl.store(out + (tokens * tl.num_programs(1) + head) * DIM + dims, weighted, inside)
