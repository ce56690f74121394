"""Products with packed weights, and with experts. No size depends on the routing.

The weight is the left operand, which a tensor core takes from registers, where it is unpacked.
`weights.py` has the layout of its blocks and planes.
"""

from __future__ import annotations

import triton
import triton.language as tl

from foveal.kernels.triton.formats import convert, unpack


@triton.jit
def _load_words(
    values: tl.tensor,
    outputs: tl.tensor,
    k: tl.tensor,
    depth: int,
    DEPTH: tl.constexpr,
    PLANES: tl.constexpr,
) -> tl.tensor:
    """Returns the block of `outputs` that begins at input k, as it is stored."""
    per_element: tl.constexpr = 1 if PLANES == 1 else 2 * PLANES
    count: tl.constexpr = DEPTH // per_element
    first = (outputs * (depth // DEPTH) + k // DEPTH) * count
    return tl.load(values + first[:, None] + tl.arange(0, count)[None, :])


@triton.jit
def _load_for_groups(
    table: tl.tensor,
    outputs: tl.tensor,
    k: tl.tensor,
    num_groups: int,
    FIRST: tl.constexpr,
    WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
    STEP: tl.constexpr,
) -> tl.tensor:
    """Returns the scales or zeros of WIDTH inputs from k + FIRST. Each STEP of them share one."""
    rows = table + outputs * num_groups
    if GROUP == 0:
        found = tl.load(rows)[:, None]
    elif STEP >= WIDTH:  # planes that share a group then make the same load, which is made once
        group = (k + FIRST // STEP * STEP) // GROUP
        found = tl.load(rows + tl.minimum(group, num_groups - 1))[:, None]
    else:
        firsts = k + FIRST + tl.arange(0, WIDTH // STEP)[None, :] * STEP
        found = tl.load(rows[:, None] + tl.minimum(firsts // GROUP, num_groups - 1))
    return found


@triton.jit
def _spread(x: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Repeats each of the columns of `x`, so that they broadcast to WIDTH."""
    if x.shape[1] > 1:
        repeated = tl.broadcast_to(x[:, :, None], (x.shape[0], x.shape[1], WIDTH // x.shape[1]))
        x = tl.reshape(repeated, (x.shape[0], WIDTH))
    return x


@triton.jit
def _widen_plane(
    words: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    outputs: tl.tensor,
    k: tl.tensor,
    num_groups: int,
    PLANE: tl.constexpr,
    WIDTH: tl.constexpr,
    FORMAT: tl.constexpr,
    GROUP: tl.constexpr,
    STEP: tl.constexpr,
    dtype: tl.constexpr,
) -> tl.tensor:
    """Returns one plane of a block, [outputs, WIDTH], without its output scales."""
    first: tl.constexpr = PLANE * WIDTH
    if words.dtype.is_floating():
        weights = convert(words, dtype)
    elif zeros is None:
        weights = unpack(words, None, PLANE, FORMAT, dtype)
    else:
        zero = _load_for_groups(zeros, outputs, k, num_groups, first, WIDTH, GROUP, STEP)
        weights = unpack(words, _spread(zero, WIDTH), PLANE, FORMAT, dtype)
    if scales is not None:
        scale = _load_for_groups(scales, outputs, k, num_groups, first, WIDTH, GROUP, STEP)
        weights *= _spread(convert(scale, dtype), WIDTH)
    return weights


@triton.jit
def _find_rows(
    order: tl.tensor,
    offsets: tl.tensor,
    block: tl.tensor,
    EXPERTS: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    ROWS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns a block's expert, its rows, and which are real. Past the last, that is EXPERTS."""
    experts = tl.arange(0, PADDED_EXPERTS)
    starts = tl.load(offsets + experts, experts < EXPERTS, 0).to(tl.int32)
    stops = tl.load(offsets + experts + 1, experts < EXPERTS, 0).to(tl.int32)
    counts = tl.cdiv(stops - starts, ROWS)
    is_earlier = tl.cumsum(counts, 0) <= block
    expert = tl.minimum(tl.sum(is_earlier.to(tl.int32)), EXPERTS)
    first = tl.load(offsets + expert) + (block - tl.sum(tl.where(is_earlier, counts, 0))) * ROWS
    places = first + tl.arange(0, ROWS)
    real = places < tl.load(offsets + expert + 1, expert < EXPERTS, 0)
    return expert, tl.load(order + places, real, 0), real


@triton.jit(do_not_specialize=["num_groups", "num_rows", "repeats"])
def matmul(
    x: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    output_scales: tl.tensor,
    num_outputs: int,
    depth: int,
    num_groups: int,
    columns: tl.tensor,
    bias: tl.tensor,
    order: tl.tensor,
    offsets: tl.tensor,
    num_rows: int,
    repeats: int,
    width: int,
    out: tl.tensor,
    FORMAT: tl.constexpr,
    PLANES: tl.constexpr,
    GROUP: tl.constexpr,
    STEP: tl.constexpr,
    DEPTH: tl.constexpr,
    EXPERTS: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Multiplies a block of one expert's rows by some outputs' weights, for one split of `depth`.

    Blocks are numbered through the experts in order, and the grid has the most that there could
    be. A plain layer has no `order`. `out` is [splits, rows, outputs], and the first has the bias.
    """
    block = tl.program_id(1)
    split = tl.program_id(2)
    if order is None:
        expert = block * 0
        places = block * ROWS + tl.arange(0, ROWS)
        real = places < num_rows
        rows = tl.where(real, places, 0).to(tl.int64)
    else:
        expert, rows, real = _find_rows(order, offsets, block, EXPERTS, PADDED_EXPERTS, ROWS)
        if expert == EXPERTS:
            return

    # Rows and outputs past the end repeat real ones, and are not stored.
    wanted = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    outputs = expert.to(tl.int64) * num_outputs + tl.minimum(wanted, num_outputs - 1)
    sources = x + (rows // repeats * width)[None, :]
    WIDTH: tl.constexpr = DEPTH // PLANES
    dtype: tl.constexpr = x.dtype.element_ty
    split_size = tl.cdiv(depth // DEPTH, tl.num_programs(2)) * DEPTH
    total = tl.zeros([COLUMNS, ROWS], tl.float32)
    for k in range(split * split_size, tl.minimum((split + 1) * split_size, depth), DEPTH):
        words = _load_words(values, outputs, k, depth, DEPTH, PLANES)
        for plane in tl.static_range(PLANES):
            inputs = tl.multiple_of(k, DEPTH) + plane * WIDTH + tl.arange(0, WIDTH)[:, None]
            if columns is not None:
                inputs = tl.load(columns + expert * depth + inputs)
            weights = _widen_plane(
                words,
                scales,
                zeros,
                outputs,
                k,
                num_groups,
                plane,
                WIDTH,
                FORMAT,
                GROUP,
                STEP,
                dtype,
            )
            activations = tl.load(sources + inputs, inputs < width, 0.0)
            total = tl.dot(weights, activations, total, input_precision="ieee")
    if output_scales is not None:
        total *= tl.load(output_scales + outputs)[:, None]
    if bias is not None:
        total += tl.load(bias + outputs, split == 0, 0.0).to(tl.float32)[:, None]
    at = (split * num_rows + rows[None, :]) * num_outputs + wanted[:, None]
    tl.store(out + at, total, real[None, :] & (wanted < num_outputs)[:, None])


@triton.jit(do_not_specialize=["num_splits", "size"])
def add_splits(
    splits: tl.tensor, num_splits: int, size: int, out: tl.tensor, COLUMNS: tl.constexpr
) -> None:
    """Adds up [splits, size] in order, so that a result never depends on the programs' timing."""
    at = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros([COLUMNS], tl.float32)
    for split in range(num_splits):
        total += tl.load(splits + split * size + at, at < size, 0.0)
    tl.store(out + at, total, at < size)


@triton.jit(do_not_specialize=["num_groups"])
def dequantize(
    values: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    output_scales: tl.tensor,
    num_outputs: int,
    depth: int,
    num_groups: int,
    out: tl.tensor,
    FORMAT: tl.constexpr,
    PLANES: tl.constexpr,
    GROUP: tl.constexpr,
    STEP: tl.constexpr,
    DEPTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Writes one block of some outputs' weights to `out` [outputs, depth]."""
    k = tl.program_id(0) * DEPTH
    wanted = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    outputs = tl.minimum(wanted, num_outputs - 1).to(tl.int64)
    WIDTH: tl.constexpr = DEPTH // PLANES
    dtype: tl.constexpr = out.dtype.element_ty
    words = _load_words(values, outputs, k, depth, DEPTH, PLANES)
    for plane in tl.static_range(PLANES):
        weights = _widen_plane(
            words, scales, zeros, outputs, k, num_groups, plane, WIDTH, FORMAT, GROUP, STEP, dtype
        ).to(tl.float32)
        if output_scales is not None:
            weights *= tl.load(output_scales + outputs)[:, None]
        at = outputs[:, None] * depth + k + plane * WIDTH + tl.arange(0, WIDTH)[None, :]
        tl.store(out + at, weights, (wanted < num_outputs)[:, None])
