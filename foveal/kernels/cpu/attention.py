"""Paged attention that reads the blocks where they lie.

A block holds as many tokens as a vector has lanes, and is stored ready for `add_outer`:

    keys    [kv_heads, blocks, head_dim, token]
    values  [kv_heads, head_dim / 16, blocks, token, 16]

So a sequence's blocks, which tend to be neighbours, are read as one stream.
The heads that share a KV head are rows of one product, so they read its blocks once.
"""

from typing import NamedTuple

import numpy as np

from foveal.kernels.cpu.simd import (
    LANES,
    Array,
    Vector,
    add_outer,
    as_element,
    helper,
    kernel,
    lane_max,
    lane_sum,
    larger,
    load,
    prefetch,
    scratch,
    softmax_weight,
    span,
    splat,
    store,
    store_sums,
    zero_sums,
)
from foveal.kernels.cpu.tile import MAX_SUMS

_ROWS_PER_ITEM = 48
_COLUMNS = MAX_SUMS // 6  # the vectors that six rows are multiplied by at once
_THREE_ROWS = 3 * _COLUMNS


class _Item(NamedTuple):
    """A unit of work: some rows of one sequence and KV head, over one part of the keys.

    Row i is token i // group, and the (i % group)-th of the heads that share the KV head.
    """

    seq: int
    kv_head: int
    first_row: int
    num_rows: int
    part: int


class _Buffers(NamedTuple):
    """A task's working space, with a row for each of an item's."""

    queries: Array  # scaled
    scores: Array  # and then their weights
    weighted: Array  # the sum of the values, times those weights
    totals: Array  # of the weights


@helper
def _six_offsets(first: int, last: int, stride: int) -> tuple[int, ...]:
    """Returns the offsets of six rows, repeating the last row for any beyond it."""
    return (
        first * stride,
        min(first + 1, last) * stride,
        min(first + 2, last) * stride,
        min(first + 3, last) * stride,
        min(first + 4, last) * stride,
        min(first + 5, last) * stride,
    )


@helper
def _write(
    keys: Array,
    values: Array,
    slot: int,
    key: Array,
    value: Array,
    key_scale: float,
    value_scale: float,
) -> None:
    """Writes one head's key and value to a slot of the cache."""
    block = slot // LANES
    offset = slot % LANES
    key_factor = np.float32(1 / key_scale)
    value_factor = np.float32(1 / value_scale)
    for d in range(len(key)):
        keys[block, d, offset] = as_element(keys, key[d] * key_factor)
    for strip in range(len(values)):
        source = value[strip * LANES : (strip + 1) * LANES]
        target = values[strip, block, offset]
        for d in range(len(source)):
            target[d] = as_element(values, source[d] * value_factor)


@helper
def _rotate_head(source: Array, cos: Array, sin: Array, target: Array) -> None:
    """Applies RoPE to one head. `target` may be `source`."""
    n = len(cos)
    num_whole = n - n % LANES
    for d in range(0, num_whole, LANES):
        firsts = load(source, d)
        seconds = load(source, n + d)
        store(target, d, firsts * load(cos, d) - seconds * load(sin, d))
        store(target, n + d, seconds * load(cos, d) + firsts * load(sin, d))
    for d in range(num_whole, n):
        first = source[d]
        second = source[n + d]
        target[d] = first * cos[d] - second * sin[d]
        target[n + d] = second * cos[d] + first * sin[d]


@kernel()
def rotate_and_cache(
    qkv: Array,
    cos: Array,
    sin: Array,
    keys: Array,
    values: Array,
    key_scale: float,
    value_scale: float,
    slot_mapping: Array,
    queries: Array,
    task_id: int,
    num_tasks: int,
) -> None:
    num_heads = queries.shape[1]
    num_kv_heads = len(keys)
    n = cos.shape[1]
    key = np.empty(qkv.shape[2], np.float32)
    for t in range(*span(len(qkv), task_id, num_tasks)):
        for h in range(num_heads + num_kv_heads):
            source = qkv[t, h]
            turned = queries[t, h] if h < num_heads else key
            _rotate_head(source, cos[t], sin[t], turned)
            for d in range(2 * n, len(source)):
                turned[d] = source[d]
            if h >= num_heads and slot_mapping[t] >= 0:
                kv_head = h - num_heads
                value = qkv[t, h + num_kv_heads]
                _write(
                    keys[kv_head],
                    values[kv_head],
                    slot_mapping[t],
                    key,
                    value,
                    key_scale,
                    value_scale,
                )


@kernel()
def rotate(x: Array, cos: Array, sin: Array, num_heads: int, task_id: int, num_tasks: int) -> None:
    for t in range(*span(len(x), task_id, num_tasks)):
        for h in range(num_heads):
            _rotate_head(x[t, h], cos[t], sin[t], x[t, h])


@helper
def _some_blocks(blocks: Array, first: int, size: int) -> tuple[int, ...]:
    """Returns the offsets of `_COLUMNS` blocks, repeating the last for any beyond it."""
    last = len(blocks) - 1
    return (
        blocks[min(first, last)] * size,
        blocks[min(first + 1, last)] * size,
        blocks[min(first + 2, last)] * size,
        blocks[min(first + 3, last)] * size,
    )[:_COLUMNS]


@helper
def _score(
    q: Array, num_rows: int, keys: Array, blocks: Array, scores: Array, zeros: tuple[Vector, ...]
) -> None:
    """Computes the scores of queries against blocks of keys, with a sum for each of `zeros`."""
    dim = keys.shape[1]
    height = len(zeros) // _COLUMNS
    for i in range(0, len(blocks), _COLUMNS):
        here = _some_blocks(blocks, i, dim * LANES)
        ahead = _some_blocks(blocks, i + _COLUMNS, dim * LANES)
        for row in range(0, num_rows, height):
            rows = _six_offsets(row, num_rows - 1, dim)
            sums = zeros
            for d in range(dim):
                prefetch(keys, ahead, d * LANES)
                sums = add_outer(sums, q, rows, d, keys, here, d * LANES)
            store_sums(scores, row * scores.shape[1] + i * LANES, sums, here)


@helper
def _exponentiate(row: Array, start: int, end: int, length: int) -> tuple[float, float]:
    """Turns scores into weights, zero outside start:end, and returns their maximum and sum."""
    # The mask is assigned and not added, because a block's unwritten slots may hold NaNs.
    for i in range(min(start, length)):
        row[i] = -np.inf
    for i in range(max(end, 0), length):
        row[i] = -np.inf
    # Both start finite, so that a row with no keys in this range gives zeros and not NaNs.
    peaks = splat(-1e30)
    total = splat(1e-30)
    for i in range(0, length, LANES):
        peaks = larger(peaks, load(row, i))
    peak = lane_max(peaks)
    for i in range(0, length, LANES):
        weights = softmax_weight(load(row, i) - peak, False)
        store(row, i, weights)
        total = total + weights
    return peak, lane_sum(total)


@helper
def _sum_values(
    weights: Array,
    num_rows: int,
    length: int,
    values: Array,
    blocks: Array,
    weighted: Array,
    zeros: tuple[Vector, ...],
) -> None:
    """Multiplies the weights by the blocks' values, with a sum for each of `zeros`."""
    num_strips = len(values)
    size = LANES * LANES
    height = len(zeros) // _COLUMNS
    for strip in range(0, num_strips, _COLUMNS):
        strips = _six_offsets(strip, num_strips - 1, values.shape[1] * size)[:_COLUMNS]
        for row in range(0, num_rows, height):
            rows = _six_offsets(row, num_rows - 1, weights.shape[1])
            sums = zeros
            for i in range(len(blocks)):
                here = blocks[i] * size
                ahead = blocks[min(i + 2, len(blocks) - 1)] * size
                for t in range(min(LANES, length - i * LANES)):
                    prefetch(values, strips, ahead + t * LANES)
                    at = i * LANES + t
                    sums = add_outer(sums, weights, rows, at, values, strips, here + t * LANES)
            store_sums(weighted, row * weighted.shape[1] + strip * LANES, sums, strips)


@helper
def _attend_rows(
    item: _Item,
    buffers: _Buffers,
    queries: Array,
    keys: Array,
    values: Array,
    key_starts: Array,
    key_ends: Array,
    block_tables: Array,
    scale: float,
    value_scale: float,
    parts: Array,
    log_totals: Array,
) -> None:
    """Computes one item's attention: the scores, their softmax, and the sum of the values."""
    seq, head, first, num_rows, part = item
    q, scores, weighted, totals = buffers
    dim = queries.shape[2]
    group = queries.shape[1] // len(keys)
    low = 1 << 62
    high = 0
    for r in range(num_rows):
        t = (first + r) // group
        h = head * group + (first + r) % group
        low = min(low, key_starts[t] // LANES * LANES)
        high = max(high, key_ends[t])
        for d in range(dim):
            q[r, d] = queries[t, h, d] * np.float32(scale / np.log(2))
    size = -((low - high) // (LANES * len(parts))) * LANES
    part_start = low + part * size
    part_end = low + (part + 1) * size
    low = min(part_start, high)
    high = min(part_end, high)
    blocks = block_tables[seq, low // LANES : low // LANES - (low - high) // LANES]

    three = zero_sums(_THREE_ROWS)
    if num_rows <= 3:
        _score(q, num_rows, keys[head], blocks, scores, three)
    else:
        _score(q, num_rows, keys[head], blocks, scores, three + three)
    for r in range(num_rows):
        t = (first + r) // group
        h = head * group + (first + r) % group
        start = key_starts[t] - low
        end = key_ends[t] - low
        peak, totals[r] = _exponentiate(scores[r], start, end, len(blocks) * LANES)
        log_totals[part, t, h] = peak * np.log(2) + np.log(totals[r])
    if num_rows <= 3:
        _sum_values(scores, num_rows, high - low, values[head], blocks, weighted, three)
    else:
        _sum_values(scores, num_rows, high - low, values[head], blocks, weighted, three + three)
    for r in range(num_rows):
        t = (first + r) // group
        h = head * group + (first + r) % group
        factor = np.float32(value_scale) / totals[r]
        for d in range(dim):
            parts[part, t, h, d] = weighted[r, d] * factor


@kernel()
def paged_attention(
    queries: Array,
    keys: Array,
    values: Array,
    key_starts: Array,
    key_ends: Array,
    query_start_loc: Array,
    block_tables: Array,
    scale: float,
    value_scale: float,
    parts: Array,
    log_totals: Array,
    task_id: int,
    num_tasks: int,
) -> None:
    """Attends over `len(parts)` ranges of the keys, which `join_parts` combines if several.

    A task takes every `num_tasks`-th item, so that long and short rows are spread evenly.
    """
    group = queries.shape[1] // len(keys)
    count = 0
    max_keys = (block_tables.shape[1] + _COLUMNS + 1) * LANES
    buffers = _Buffers(
        queries=np.empty((_ROWS_PER_ITEM, queries.shape[2]), np.float32),
        scores=scratch((_ROWS_PER_ITEM, max_keys), np.float32),
        weighted=scratch((_ROWS_PER_ITEM, (values.shape[1] + _COLUMNS) * LANES), np.float32),
        totals=np.empty(_ROWS_PER_ITEM, np.float32),
    )
    for seq in range(len(block_tables)):
        stop = query_start_loc[seq + 1] * group
        for head in range(len(keys)):
            for first in range(query_start_loc[seq] * group, stop, _ROWS_PER_ITEM):
                for part in range(len(parts)):
                    if count % num_tasks == task_id:
                        num_rows = min(_ROWS_PER_ITEM, stop - first)
                        _attend_rows(
                            _Item(seq, head, first, num_rows, part),
                            buffers,
                            queries,
                            keys,
                            values,
                            key_starts,
                            key_ends,
                            block_tables,
                            scale,
                            value_scale,
                            parts,
                            log_totals,
                        )
                    count += 1


@kernel()
def join_parts(parts: Array, log_totals: Array, out: Array) -> None:
    """Averages the parts' results, each by its share of the softmax's total."""
    for t in range(out.shape[0]):
        for h in range(out.shape[1]):
            peak = log_totals[:, t, h].max()
            total = np.float32(0)
            out[t, h] = 0
            for part in range(len(parts)):
                weight = np.exp(log_totals[part, t, h] - peak)
                total += weight
                for d in range(out.shape[2]):
                    out[t, h, d] += weight * parts[part, t, h, d]
            for d in range(out.shape[2]):
                out[t, h, d] /= total
