"""Products with packed weights, and with experts. No size depends on the routing."""

from __future__ import annotations

import triton
import triton.language as tl

from foveal.kernels.triton.formats import load_as, widen


@triton.jit
def _load_weight(
    values: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    outputs: tl.tensor,
    k: tl.tensor,
    FORMAT: tl.constexpr,
    INPUTS: tl.constexpr,
    GROUP: tl.constexpr,
    STEP: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """Returns DEPTH columns of `outputs` [n, 1]. Each STEP of them share a scale."""
    if FORMAT == "int4" or FORMAT == "fp4":
        pairs = k // 2 + tl.arange(0, DEPTH // 2)[None, :]
        packed = tl.load(values + outputs * (INPUTS // 2) + pairs, pairs < INPUTS // 2, 0)
        block = tl.interleave(packed & 15, packed >> 4)
    else:
        columns = k + tl.arange(0, DEPTH)[None, :]
        block = tl.load(values + outputs * INPUTS + columns, columns < INPUTS, 0)
    if FORMAT != "dense":
        firsts = k + tl.arange(0, DEPTH // STEP)[None, :] * STEP
        at = outputs * ((INPUTS + GROUP - 1) // GROUP) + firsts // GROUP
        steps = tl.reshape(widen(block, FORMAT), (outputs.shape[0], DEPTH // STEP, STEP))
        if zeros is not None:
            steps -= tl.load(zeros + at, firsts < INPUTS, 0).to(tl.float32)[:, :, None]
        steps *= load_as(scales + at, firsts < INPUTS, tl.float32)[:, :, None]
        block = tl.reshape(steps, (outputs.shape[0], DEPTH))
    return block


@triton.jit(do_not_specialize=["num_rows", "repeats"])
def matmul(
    x: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    output_scales: tl.tensor,
    columns: tl.tensor,
    bias: tl.tensor,
    order: tl.tensor,
    offsets: tl.tensor,
    num_rows: int,
    repeats: int,
    out: tl.tensor,
    FORMAT: tl.constexpr,
    EXPERTS: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
    STEP: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Multiplies a block of one expert's rows, WIDTH wide, by some outputs' INPUTS columns.

    Blocks are numbered through the experts in order, and the grid has the most that there could
    be. A plain layer has no `order`.
    """
    block = tl.program_id(1)
    if order is None:
        expert = block * 0
        places = block * ROWS + tl.arange(0, ROWS)
        real = places < num_rows
        rows = tl.where(real, places, 0).to(tl.int64)[:, None]
    else:
        experts = tl.arange(0, PADDED_EXPERTS)
        starts = tl.load(offsets + experts, experts < EXPERTS, 0).to(tl.int32)
        stops = tl.load(offsets + experts + 1, experts < EXPERTS, 0).to(tl.int32)
        counts = tl.cdiv(stops - starts, ROWS)
        is_earlier = tl.cumsum(counts, 0) <= block
        expert = tl.sum(is_earlier.to(tl.int32))
        if expert >= EXPERTS:
            return
        first = tl.load(offsets + expert) + (block - tl.sum(tl.where(is_earlier, counts, 0))) * ROWS
        places = first + tl.arange(0, ROWS)
        real = places < tl.load(offsets + expert + 1)
        rows = tl.load(order + places, real, 0)[:, None]

    # Rows and outputs past the end repeat real ones, and are not stored.
    wanted = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    outputs = expert.to(tl.int64) * OUTPUTS + wanted % OUTPUTS
    left = x + rows // repeats * WIDTH
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for k in range(0, INPUTS, DEPTH):
        inputs = k + tl.arange(0, DEPTH)[None, :]
        if columns is not None:
            inputs = tl.load(columns + expert * INPUTS + inputs, inputs < INPUTS, WIDTH)
        a = tl.load(left + inputs, inputs < WIDTH, 0.0)
        b = _load_weight(
            values, scales, zeros, outputs[:, None], k, FORMAT, INPUTS, GROUP, STEP, DEPTH
        )
        total = tl.dot(a, tl.trans(b.to(a.dtype)), total, input_precision="ieee")
    if output_scales is not None:
        total *= tl.load(output_scales + outputs)[None, :]
    if bias is not None:
        total += tl.load(bias + outputs).to(tl.float32)[None, :]
    tl.store(
        out + rows * OUTPUTS + wanted[None, :], total, real[:, None] & (wanted < OUTPUTS)[None, :]
    )
