"""Attention within whole segments, as two matrix products with an online softmax between them.

Both products are transposed: 64 queries are the outputs, and the keys and then the values'
dimensions are the rows. So the softmax never sums across a vector, and heads of any size fit.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from foveal.kernels.cpu import onednn
from foveal.kernels.cpu.dispatch import Run
from foveal.kernels.cpu.products import Product
from foveal.kernels.cpu.simd import (
    LANES,
    Array,
    aligned_empty,
    as_element,
    helper,
    kernel,
    larger,
    load,
    round_up,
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
from foveal.kernels.segments import Segments

_KEYS_AT_ONCE = 132  # whole register tiles
_KEYS_FOR_ONEDNN = 128


class _Work(NamedTuple):
    """The scratch memory of one block of queries."""

    queries: Array  # as four panels
    scores: Array  # [keys, queries]
    weights: Array  # the scores' softmax, as four panels
    state: Array  # each query's highest score, and then the total of its weights
    weighted: Array  # [dim, queries] the sum of the values so far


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

    A segment begins at its entry in `places`. Zeros fill it up to the next, and fill the keys up
    to their padded dim, because bfloat16 is multiplied several inputs at a time.
    """
    num_heads, dim = keys.shape[1:]
    rows = scratch((WIDTH, round_up(dim, LANES)), np.float32)
    columns = scratch((round_up(dim, LANES), WIDTH), np.float32)
    for block in range(*span(len(blocks), task_id, num_tasks)):
        segment = blocks[block, 0]
        offset = blocks[block, 1]
        first = start_loc[segment] + offset
        place = places[segment] + offset
        count = min(WIDTH, start_loc[segment + 1] - first)
        padded = min(WIDTH, places[segment + 1] - place)
        for head in range(num_heads):
            laid_keys[head, place : place + count, dim:] = 0
            laid_keys[head, place + count : place + padded] = 0
            for i in range(count):
                _convert(keys[first + i, head], laid_keys[head, place + i], dim)
                _convert(values[first + i, head], rows[i], dim)
            rows[count:padded] = 0
            transpose(rows, columns)
            for d in range(dim):
                _convert(columns[d], laid_values[head, d, place:], padded)


@helper
def _place(block: Array, panel: int, index: int, is_for_onednn: bool) -> int:
    """Returns the offset of an even input in a block of four panels, which oneDNN interleaves."""
    if is_for_onednn:
        return index * WIDTH + 2 * panel * LANES
    return int(panel * block[0].size + index * LANES)


@helper
def _weigh(
    scores: Array, count: int, state: Array, weighted: Array, weights: Array, is_for_onednn: bool
) -> None:
    """Turns scores into `weights`, and fades what earlier keys have added if the peak rises."""
    padded = round_up(count, onednn.DEPTH_MULTIPLE if is_for_onednn else 2)
    _fill(scores[count:padded], -np.inf)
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
        fade = softmax_weight(load(state, at) - peaks, False)
        total = load(state, WIDTH + at) * fade
        for key in range(0, padded, 2):
            first = softmax_weight(load(scores, key * WIDTH + at) - peaks, is_rough)
            second = softmax_weight(load(scores, (key + 1) * WIDTH + at) - peaks, is_rough)
            store_inputs(weights, _place(weights, p, key, is_for_onednn), first, second)
            total = total + (first + second)
        store(state, at, peaks)
        store(state, WIDTH + at, total)
        for row in range(at, weighted.size, WIDTH):
            store(weighted, row, load(weighted, row) * fade)


@kernel()
def attend(
    functions: Array,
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

    `blocks` lists each one's segment, and its first query within that. The products are oneDNN's
    if there are `functions`.
    """
    dim = queries.shape[2]
    depth = keys.shape[2]
    padded_dim = round_up(depth, LANES)
    is_for_onednn = len(functions) > 0
    per_word = 4 // keys.itemsize
    scores = scratch((max(_KEYS_AT_ONCE, padded_dim) + HEIGHT, WIDTH), np.float32)
    weighted = scratch((padded_dim + HEIGHT, WIDTH), np.float32)
    rows = scratch((WIDTH, padded_dim), np.float32)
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
                place = _place(laid, p, d, is_for_onednn)
                store_inputs(laid, place, load(scores, at), load(scores, at + WIDTH))

        state[0] = -1e30
        state[1] = 0
        _fill(weighted, 0.0)
        low = places[segment]
        high = low + key_start_loc[segment + 1] - key_start_loc[segment]
        work = _Work(laid, scores, weights, state, weighted)
        if is_for_onednn:
            _scan_on_onednn(functions, keys[head], values[head], low, high, work)
        else:
            _scan(keys[head], values[head, :dim], low, high, work)
        for p in range(0, WIDTH, LANES):
            factor = splat(1.0) / load(state, WIDTH + p)
            for row in range(p, dim * WIDTH, WIDTH):
                store(weighted, row, load(weighted, row) * factor)
        transpose(weighted, rows)
        for i in range(num_queries):
            _convert(rows[i], out[first + i, head], dim)
    if is_for_onednn:
        onednn.release(functions)


@helper
def _scan(keys: Array, values: Array, low: int, high: int, work: _Work) -> None:
    """Adds the values `low` to `high` to `work.weighted`, each times its key's weight."""
    queries, scores, weights, state, weighted = work
    unused = state
    key_rows = Rows(keys, unused, unused)
    value_rows = Rows(values, unused, unused)
    laid = dense_panels(queries, 0)
    dims = (0, keys.shape[1])
    for start in range(low, high, _KEYS_AT_ONCE):
        stop = min(start + _KEYS_AT_ONCE, high)
        for key in range(start, stop, HEIGHT):
            multiply(HEIGHT, scores[key - start :], False, key_rows, (key, stop), laid, dims)
        _weigh(scores, stop - start, state, weighted, weights, False)
        panels = dense_panels(weights, start)
        tokens = (start, stop + stop % 2)
        for d in range(0, len(values), HEIGHT):
            multiply(HEIGHT, weighted[d:], True, value_rows, (d, len(values)), panels, tokens)


@helper
def _scan_on_onednn(
    functions: Array, keys: Array, values: Array, low: int, high: int, work: _Work
) -> None:
    """Does what `_scan` does."""
    queries, scores, weights, state, weighted = work
    for start in range(low, high, _KEYS_FOR_ONEDNN):
        count = min(_KEYS_FOR_ONEDNN, high - start)
        padded = round_up(count, onednn.DEPTH_MULTIPLE)
        onednn.multiply(functions, scores, False, keys[start:], padded, queries, keys.shape[1])
        _weigh(scores, count, state, weighted, weights, True)
        onednn.multiply(functions, weighted, True, values[:, start:], len(values), weights, padded)


def run(
    run_kernel: Run,
    product: Product,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    query_segments: Segments,
    key_segments: Segments,
    scale: float,
) -> Tensor:
    """Computes `Kernels.encoder_attention` with this kind of product."""
    num_heads, dim = keys.shape[1:]
    multiple = onednn.DEPTH_MULTIPLE if product.is_onednn else 2
    key_start_loc = key_segments.start_loc.numpy()
    padded_lengths = [round_up(length, multiple) for length in key_segments.lengths]
    places = np.cumsum([0, *padded_lengths])
    num_places = sum(padded_lengths)
    dtype = np.float32 if product is Product.FLOAT32 else np.int16
    laid_keys = aligned_empty((num_heads, num_places, round_up(dim, multiple)), dtype)
    # oneDNN compiles a function for each length of row, so there are few lengths. Rows that are
    # exactly a power of two apart would evict each other from the cache.
    row_length = 2 ** (num_places - 1).bit_length() + onednn.DEPTH_MULTIPLE
    laid_values = aligned_empty((num_heads, round_up(dim, onednn.ROW_MULTIPLE), row_length), dtype)
    out = torch.empty(queries.shape, dtype=torch.float32)
    run_kernel(
        lay_out,
        keys.contiguous().numpy(),
        values.contiguous().numpy(),
        key_start_loc,
        key_segments.blocks(WIDTH).numpy(),
        places,
        laid_keys,
        laid_values,
        num_rows=len(keys),
        with_next=True,
    )
    run_kernel(
        attend,
        onednn.find_functions() if product.is_onednn else onednn.NOT_USED,
        queries.contiguous().numpy(),
        query_segments.start_loc.numpy(),
        query_segments.blocks(WIDTH).numpy(),
        laid_keys,
        laid_values,
        key_start_loc,
        places,
        scale,
        out.numpy(),
        num_rows=len(queries),
    )
    return out
