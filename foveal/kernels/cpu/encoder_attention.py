"""Attention within whole segments, as two matrix products with an online softmax between them.

Both products are transposed: 64 queries are the outputs, and the keys and then the values'
dimensions are the rows. So the softmax never sums across a vector, and heads of any size fit.
"""

from typing import Any

import numpy as np

from foveal.kernels.cpu.simd import (
    LANES,
    as_element,
    helper,
    kernel,
    larger,
    load,
    scratch,
    softmax_weight,
    span,
    splat,
    store,
    transpose,
)
from foveal.kernels.cpu.tile import HEIGHT, PANELS, WIDTH, Panels, Rows, multiply, store_inputs

_KEYS_AT_ONCE = 132


@helper
def _round_up(dim: int) -> int:
    return -(-dim // LANES) * LANES


@helper
def _fill(matrix: Any, value: float) -> None:
    for at in range(0, matrix.size, LANES):
        store(matrix, at, splat(value))


@helper
def _convert(source: Any, target: Any, count: int, factor: float = 1.0) -> None:
    for i in range(count):
        target[i] = as_element(target, source[i] * np.float32(factor))


@kernel()
def lay_out(
    keys: Any,
    values: Any,
    start_loc: Any,
    blocks: Any,
    places: Any,
    laid_keys: Any,
    laid_values: Any,
    task_id: int,
    num_tasks: int,
) -> None:
    """Writes keys as [heads, tokens, dim] and values as [heads, dim, tokens].

    A segment begins at its entry in `places`. Those are even, as is the padded dim, because
    bfloat16 is multiplied in pairs.
    """
    num_heads, dim = keys.shape[1:]
    rows = scratch((WIDTH, _round_up(dim)), np.float32)
    columns = scratch((_round_up(dim), WIDTH), np.float32)
    for block in range(*span(len(blocks), task_id, num_tasks)):
        segment, offset = blocks[block, 0], blocks[block, 1]
        first, place = start_loc[segment] + offset, places[segment] + offset
        count = min(WIDTH, start_loc[segment + 1] - first)
        for head in range(num_heads):
            for i in range(count):
                laid_keys[head, place + i, -1] = 0
                _convert(keys[first + i, head], laid_keys[head, place + i], dim)
                _convert(values[first + i, head], rows[i], dim)
            rows[count : count + 1] = 0  # an odd last token's partner
            transpose(rows, columns)
            for d in range(dim):
                _convert(columns[d], laid_values[head, d, place:], count + count % 2)


@helper
def _weigh(scores: Any, count: int, state: Any, weighted: Any, weights: Any) -> None:
    """Turns scores into `weights`, and fades what earlier keys have added if the peak rises."""
    _fill(scores[count], -np.inf)  # for an odd last key's partner
    is_rough = weights.itemsize == 2
    a, b, c, d = load(state, 0), load(state, 16), load(state, 32), load(state, 48)
    for at in range(0, count * WIDTH, WIDTH):
        a, b = larger(a, load(scores, at)), larger(b, load(scores, at + 16))
        c, d = larger(c, load(scores, at + 32)), larger(d, load(scores, at + 48))
    for p, peaks in enumerate((a, b, c, d)):
        at, panel = p * LANES, weights[p]
        fade = softmax_weight(load(state, at) - peaks, False)
        total = load(state, WIDTH + at) * fade
        for key in range(0, count, 2):
            first = softmax_weight(load(scores, key * WIDTH + at) - peaks, is_rough)
            second = softmax_weight(load(scores, (key + 1) * WIDTH + at) - peaks, is_rough)
            store_inputs(panel, key * LANES, first, second)
            total = total + (first + second)
        store(state, at, peaks)
        store(state, WIDTH + at, total)
        for row in range(at, weighted.size, WIDTH):
            store(weighted, row, load(weighted, row) * fade)


@kernel()
def attend(
    queries: Any,
    query_start_loc: Any,
    blocks: Any,
    keys: Any,
    values: Any,
    key_start_loc: Any,
    places: Any,
    scale: float,
    out: Any,
    task_id: int,
    num_tasks: int,
) -> None:
    """`blocks` lists each 64 queries' segment, and the first of them within it."""
    dim, depth, per_word = queries.shape[2], keys.shape[2], 4 // keys.itemsize
    scores = scratch((max(_KEYS_AT_ONCE, _round_up(dim)) + HEIGHT, WIDTH), np.float32)
    weighted = scratch((_round_up(dim) + HEIGHT, WIDTH), np.float32)
    rows, state = scratch((WIDTH, _round_up(dim)), np.float32), scratch((2, WIDTH), np.float32)
    laid = scratch((PANELS, depth // per_word, LANES * per_word), keys.dtype)
    weights = scratch((PANELS, _KEYS_AT_ONCE // per_word, LANES * per_word), keys.dtype)
    for item in range(*span(len(keys) * len(blocks), task_id, num_tasks)):
        head, block = divmod(item, len(blocks))
        segment = blocks[block, 0]
        first = query_start_loc[segment] + blocks[block, 1]
        num_queries = min(WIDTH, query_start_loc[segment + 1] - first)
        _fill(rows, 0.0)
        for i in range(num_queries):
            _convert(queries[first + i, head], rows[i], dim, scale / np.log(2))
        transpose(rows, scores)
        for p in range(PANELS):
            for d in range(0, depth, 2):
                at = d * WIDTH + p * LANES
                store_inputs(laid[p], d * LANES, load(scores, at), load(scores, at + WIDTH))

        state[0], state[1] = -1e30, 0
        _fill(weighted, 0.0)
        low = places[segment]
        high = low + key_start_loc[segment + 1] - key_start_loc[segment]
        _scan(keys[head], values[head], low, high, laid, scores, weights, state, weighted)
        for p in range(0, WIDTH, LANES):
            factor = splat(1.0) / load(state, WIDTH + p)
            for row in range(p, dim * WIDTH, WIDTH):
                store(weighted, row, load(weighted, row) * factor)
        transpose(weighted, rows)
        for i in range(num_queries):
            _convert(rows[i], out[first + i, head], dim)


@helper
def _scan(
    keys: Any,
    values: Any,
    low: int,
    high: int,
    queries: Any,
    scores: Any,
    weights: Any,
    state: Any,
    weighted: Any,
) -> None:
    """`state` holds each query's highest score, and then the total of its weights."""
    key_rows, value_rows = Rows(keys, state, state), Rows(values, state, state)
    laid, dims = Panels(queries, state, state, state, 0, 0, 1, 0), (0, keys.shape[1])
    for start in range(low, high, _KEYS_AT_ONCE):
        stop = min(start + _KEYS_AT_ONCE, high)
        for key in range(start, stop, HEIGHT):
            multiply(HEIGHT, scores[key - start :], False, key_rows, (key, stop), laid, dims)
        _weigh(scores, stop - start, state, weighted, weights)
        panels, tokens = (
            Panels(weights, state, state, state, 0, 0, 1, start),
            (start, stop + stop % 2),
        )
        for d in range(0, len(values), HEIGHT):
            multiply(HEIGHT, weighted[d:], True, value_rows, (d, len(values)), panels, tokens)
