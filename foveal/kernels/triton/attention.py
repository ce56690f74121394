"""Paged attention with an online softmax. The cache is [slots, kv_heads, head_dim].

The heads that share a KV head are rows of one product, so they read its blocks once. `decode`
takes the sequences with one new token. `prefill` takes the others, a listed block of rows to each
program. `encoder` is the same over keys that are not paged.

Indices are loaded as int64, since a large cache has more than 2**31 elements.
"""

from __future__ import annotations

import triton
import triton.language as tl

from foveal.kernels.triton.formats import convert

_SEQS_AT_ONCE = tl.constexpr(128)
_PARTS_AT_ONCE = tl.constexpr(16)


@triton.jit
def _weigh(
    scores: tl.tensor, scale: float, seen: tl.tensor, peak: tl.tensor, total: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Returns some keys' weights, how much the earlier ones fade, and the new peak and total."""
    scores = tl.where(seen, scores * (scale * 1.4426950408889634), float("-inf"))
    new_peak = tl.maximum(peak, tl.max(scores, 1))
    weights = tl.exp2(scores - new_peak[:, None])
    fade = tl.exp2(peak - new_peak)
    return weights, fade[:, None], new_peak, total * fade + tl.sum(weights, 1)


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
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PAGE: tl.constexpr,
    KEYS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Attends over keys `low` to `high - 1`. Also returns log2 of each row's total weight."""
    if keys.dtype.element_ty.primitive_bitwidth == 8 and q.dtype == tl.bfloat16:
        # fp8 widens to float16 in a fifth of the instructions, so the queries are scaled to fit it.
        size = tl.maximum(tl.max(tl.abs(q.to(tl.float32))), 1e-30)
        q = (q / size).to(tl.float16)
        scale *= size
    dims = tl.arange(0, q.shape[1])[None, :]
    # Finite, so that a row that has seen no key yet gives zeros and not NaN.
    peak = tl.full([q.shape[0]], -1e30, tl.float32)
    total = tl.zeros([q.shape[0]], tl.float32)
    weighted = tl.zeros(q.shape, tl.float32)
    for first in range(low, high, KEYS):
        index = first + tl.arange(0, KEYS)
        real = index < high  # the slots beyond may hold anything
        slots = tl.load(table + index // PAGE, real, 0) * PAGE + index % PAGE
        at = slots[:, None] * (KV_HEADS * DIM) + dims
        inside = real[:, None] & (dims < DIM)
        k = convert(tl.load(keys + at, inside, 0.0), q.dtype)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee")
        seen = real[None, :] & (index[None, :] >= starts) & (index[None, :] < ends)
        weights, fade, peak, total = _weigh(scores, scale, seen, peak, total)
        v = convert(tl.load(values + at, inside, 0.0), q.dtype)
        weighted = tl.dot(weights.to(v.dtype), v, weighted * fade, input_precision="ieee")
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
    weighted, _ = _scan(q, k, v, table, starts, ends, low, high, scale, KV_HEADS, DIM, PAGE, KEYS)
    tl.store(out + at, weighted * value_scale, (wanted < num_rows) & (dims < DIM))


@triton.jit
def _count_keys(
    key_starts: tl.tensor,
    key_ends: tl.tensor,
    query_start_loc: tl.tensor,
    seqs: tl.tensor,
    num_seqs: int,
) -> tl.tensor:
    """Returns how many keys each of `seqs` attends to, or zero unless it has one new token."""
    real = seqs < num_seqs
    tokens = tl.load(query_start_loc + seqs, real, 0)
    decodes = tl.load(query_start_loc + seqs + 1, real, 0) - tokens == 1
    return tl.load(key_ends + tokens, decodes, 0) - tl.load(key_starts + tokens, decodes, 0)


@triton.jit
def _find_part(
    key_starts: tl.tensor,
    key_ends: tl.tensor,
    query_start_loc: tl.tensor,
    num_seqs: int,
    KEYS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns this program's sequence, that one's first part, and the most keys in a part.

    Every sequence has a part, and the spare ones go to the longest. The lengths are read here, so
    that a graph's fixed grid suits any of them.
    """
    lanes = tl.arange(0, _SEQS_AT_ONCE)
    num_keys = tl.zeros([], tl.int64)
    for first in range(0, num_seqs, _SEQS_AT_ONCE):
        num_keys += tl.sum(
            _count_keys(key_starts, key_ends, query_start_loc, first + lanes, num_seqs)
        )
    num_spare = tl.num_programs(0) - num_seqs
    part_size = tl.maximum(tl.cdiv(num_keys, num_spare), KEYS).to(tl.int32)

    seq = 0
    first_part = 0
    num_parts = 0
    for first in range(0, num_seqs, _SEQS_AT_ONCE):
        lengths = _count_keys(key_starts, key_ends, query_start_loc, first + lanes, num_seqs)
        counts = tl.maximum(tl.cdiv(lengths.to(tl.int32), part_size), 1)
        is_earlier = num_parts + tl.cumsum(counts, 0) <= tl.program_id(0)
        seq += tl.sum(is_earlier.to(tl.int32))
        first_part += tl.sum(tl.where(is_earlier, counts, 0))
        num_parts += tl.sum(counts)
    return seq, first_part, part_size


@triton.jit(do_not_specialize=["table_width", "num_seqs"])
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
    num_seqs: int,
    partial: tl.tensor,
    log_totals: tl.tensor,
    part_spans: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    PAGE: tl.constexpr,
    KEYS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Attends over one part of one sequence's keys, and writes to `partial` [parts, heads, dim].

    `part_spans` [sequences, 2] gets each one's first part, and how many it has.
    """
    part = tl.program_id(0)
    kv_head = tl.program_id(1)
    seq, first_part, part_size = _find_part(key_starts, key_ends, query_start_loc, num_seqs, KEYS)
    if seq >= num_seqs:
        return
    token = tl.load(query_start_loc + seq)
    if tl.load(query_start_loc + seq + 1) - token != 1:
        return
    start = tl.load(key_starts + token).to(tl.int32)
    end = tl.load(key_ends + token).to(tl.int32)
    num_parts = tl.maximum(tl.cdiv(end - start, part_size), 1)
    if part == first_part and kv_head == 0:
        tl.store(part_spans + 2 * seq, first_part)
        tl.store(part_spans + 2 * seq + 1, num_parts)
    size = tl.cdiv(end - start, num_parts * KEYS) * KEYS
    low = start + (part - first_part) * size
    high = tl.minimum(low + size, end)

    rows = tl.arange(0, ROWS)
    dims = tl.arange(0, PADDED_DIM)[None, :]
    heads = kv_head * GROUP + rows
    inside = (rows[:, None] < GROUP) & (dims < DIM)
    q = tl.load(queries + (token * KV_HEADS * GROUP + heads[:, None]) * DIM + dims, inside, 0.0)
    k = keys + kv_head * DIM
    v = values + kv_head * DIM
    table = block_tables + seq * table_width
    weighted, logs = _scan(q, k, v, table, start, end, low, high, scale, KV_HEADS, DIM, PAGE, KEYS)
    places = part * KV_HEADS * GROUP + heads
    tl.store(partial + places[:, None] * DIM + dims, weighted * value_scale, inside)
    tl.store(log_totals + places, logs, rows < GROUP)


@triton.jit
def join_parts(
    partial: tl.tensor,
    log_totals: tl.tensor,
    part_spans: tl.tensor,
    query_start_loc: tl.tensor,
    out: tl.tensor,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
) -> None:
    """Averages the parts that `decode` has written for one head, each by its total weight."""
    seq = tl.program_id(0)
    head = tl.program_id(1)
    num_heads = tl.num_programs(1)
    token = tl.load(query_start_loc + seq)
    if tl.load(query_start_loc + seq + 1) - token != 1:
        return
    first_part = tl.load(part_spans + 2 * seq)
    stop = first_part + tl.load(part_spans + 2 * seq + 1)
    dims = tl.arange(0, PADDED_DIM)
    peak = tl.full([], float("-inf"), tl.float32)
    total = tl.zeros([], tl.float32)
    weighted = tl.zeros([PADDED_DIM], tl.float32)
    for first in range(first_part, stop, _PARTS_AT_ONCE):
        parts = first + tl.arange(0, _PARTS_AT_ONCE)
        places = parts * num_heads + head
        logs = tl.load(log_totals + places, parts < stop, float("-inf"))
        inside = (parts < stop)[:, None] & (dims < DIM)[None, :]
        means = tl.load(partial + places[:, None] * DIM + dims[None, :], inside, 0.0)
        new_peak = tl.maximum(peak, tl.max(logs))
        weights = tl.exp2(logs - new_peak)
        fade = tl.exp2(peak - new_peak)
        weighted = weighted * fade + tl.sum(means * weights[:, None], 0)
        total = total * fade + tl.sum(weights)
        peak = new_peak
    tl.store(out + (token * num_heads + head) * DIM + dims, weighted / total, dims < DIM)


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
    TAIL: tl.constexpr,
    KEYS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Attends one block of one head's queries. The strides are those between tokens.

    A block's sides are powers of two, so a head is its first PADDED_DIM dimensions and then TAIL.
    """
    block = blocks + 2 * tl.program_id(0)
    head = tl.program_id(1)
    segment = tl.load(block)
    tokens = tl.load(query_start_loc + segment) + tl.load(block + 1) + tl.arange(0, ROWS)[:, None]
    is_query = tokens < tl.load(query_start_loc + segment + 1)
    query_rows = queries + tokens * query_stride + head * DIM
    dims = tl.arange(0, PADDED_DIM)[None, :]
    q = tl.load(query_rows + dims, is_query & (dims < DIM), 0.0)
    peak = tl.full([ROWS], -1e30, tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    weighted = tl.zeros(q.shape, tl.float32)
    if TAIL:
        tail_dims = PADDED_DIM + tl.arange(0, TAIL)[None, :]
        q_tail = tl.load(query_rows + tail_dims, is_query & (tail_dims < DIM), 0.0)
        weighted_tail = tl.zeros(q_tail.shape, tl.float32)

    low = tl.load(key_start_loc + segment).to(tl.int32)
    high = tl.load(key_start_loc + segment + 1).to(tl.int32)
    for first in range(low, high, KEYS):
        index = first + tl.arange(0, KEYS)
        is_key = (index < high)[:, None]
        key_rows = keys + index.to(tl.int64)[:, None] * key_stride + head * DIM
        value_rows = values + index.to(tl.int64)[:, None] * value_stride + head * DIM
        k = tl.load(key_rows + dims, is_key & (dims < DIM), 0.0)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee")
        if TAIL:
            k_tail = tl.load(key_rows + tail_dims, is_key & (tail_dims < DIM), 0.0)
            scores = tl.dot(q_tail, tl.trans(k_tail), scores, input_precision="ieee")
        weights, fade, peak, total = _weigh(scores, scale, (index < high)[None, :], peak, total)
        weights = weights.to(q.dtype)
        v = tl.load(value_rows + dims, is_key & (dims < DIM), 0.0)
        weighted = tl.dot(weights, v, weighted * fade, input_precision="ieee")
        if TAIL:
            v_tail = tl.load(value_rows + tail_dims, is_key & (tail_dims < DIM), 0.0)
            weighted_tail = tl.dot(weights, v_tail, weighted_tail * fade, input_precision="ieee")

    out_rows = out + (tokens * tl.num_programs(1) + head) * DIM
    tl.store(out_rows + dims, weighted / total[:, None], is_query & (dims < DIM))
    if TAIL:
        tl.store(out_rows + tail_dims, weighted_tail / total[:, None], is_query & (tail_dims < DIM))
