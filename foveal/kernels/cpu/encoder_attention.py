"""Attention within whole segments, as two matrix products with an online softmax between them.

Both products are transposed: 64 queries are the outputs, and the keys and then the values'
dimensions are the rows. So the softmax never sums across a vector, and heads of any size fit.
"""

import numpy as np

from foveal.kernels.cpu.simd import (
    LANES,
    Array,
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
from foveal.kernels.cpu.tile import (
    HEIGHT,
    PANELS,
    WIDTH,
    Rows,
    dense_panels,
    multiply,
    store_inputs,
)

_KEYS_AT_ONCE = 132


@helper
def _round_up(dim: int) -> int:
    return -(-dim // LANES) * LANES


@helper
def _fill(matrix: Array, value: float) -> None:
    for at in range(0, matrix.size, LANES):
        store(matrix, at, splat(value))


@helper
def _convert(source: Array, target: Array, count: int, factor: float = 1.0) -> None:
    for i in range(count):
        target[i] = as_element(target, source[i] * np.float32(factor))


@kernel()
def lay_out(
    keys: Array,
    values: Array,
    start_loc: Array,
    blocks: Array,
    places: Array,
    laid_keys: Array,
    laid_values: Array,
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
        segment = blocks[block, 0]
        offset = blocks[block, 1]
        first = start_loc[segment] + offset
        place = places[segment] + offset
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
def _weigh(scores: Array, count: int, state: Array, weighted: Array, weights: Array) -> None:
    """Turns scores into `weights`, and fades what earlier keys have added if the peak rises."""
    _fill(scores[count], -np.inf)  # for an odd last key's partner
    is_rough = weights.itemsize == 2
    a = load(state, 0)
    b = load(state, 16)
    c = load(state, 32)
    d = load(state, 48)
    for at in range(0, count * WIDTH, WIDTH):
        a = larger(a, load(scores, at))
        b = larger(b, load(scores, at + 16))
        c = larger(c, load(scores, at + 32))
        d = larger(d, load(scores, at + 48))
    for p, peaks in enumerate((a, b, c, d)):
        at = p * LANES
        panel = weights[p]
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
    queries: Array,
    query_start_loc: Array,
    blocks: Array,
    keys: Array,
    values: Array,
    key_start_loc: Array,
    places: Array,
    scale: float,
    out: Array,
    task_id: int,
    num_tasks: int,
) -> None:
    """Attends blocks of 64 queries over the keys and values that `lay_out` has written.

    `blocks` lists each one's segment, and its first query within that.
    """
    dim = queries.shape[2]
    depth = keys.shape[2]
    per_word = 4 // keys.itemsize
    scores = scratch((max(_KEYS_AT_ONCE, _round_up(dim)) + HEIGHT, WIDTH), np.float32)
    weighted = scratch((_round_up(dim) + HEIGHT, WIDTH), np.float32)
    rows = scratch((WIDTH, _round_up(dim)), np.float32)
    state = scratch((2, WIDTH), np.float32)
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

        state[0] = -1e30
        state[1] = 0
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
    keys: Array,
    values: Array,
    low: int,
    high: int,
    queries: Array,
    scores: Array,
    weights: Array,
    state: Array,
    weighted: Array,
) -> None:
    """Adds the values `low` to `high` to `weighted`, each times its key's weight.

    `state` holds each query's highest score, and then the total of its weights.
    """
    unused = state
    key_rows = Rows(keys, unused, unused)
    value_rows = Rows(values, unused, unused)
    laid = dense_panels(queries, 0)
    dims = (0, keys.shape[1])
    for start in range(low, high, _KEYS_AT_ONCE):
        stop = min(start + _KEYS_AT_ONCE, high)
        for key in range(start, stop, HEIGHT):
            multiply(HEIGHT, scores[key - start :], False, key_rows, (key, stop), laid, dims)
        _weigh(scores, stop - start, state, weighted, weights)
        panels = dense_panels(weights, start)
        tokens = (start, stop + stop % 2)
        for d in range(0, len(values), HEIGHT):
            multiply(HEIGHT, weighted[d:], True, value_rows, (d, len(values)), panels, tokens)
