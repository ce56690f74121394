"""Adds each row's own LoRA adapter to a linear layer's result, in vLLM's two steps.

`shrink` multiplies by A and `expand` by B. The rows are not sorted by adapter: a program masks
those of other slots. So no launch depends on the batch's adapters, and graphs can capture them.
"""

from __future__ import annotations

from math import gcd

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv

from foveal.kernels.lora import LoraWeights
from foveal.kernels.triton.tiling import Tiling

_ROWS = 16
_RANKS = 16
_MAX_SPLITS = 8  # of A's inputs. Without them a decode step would have a handful of programs.


class TritonLora:
    """The AddLora of the CUDA backend."""

    def __init__(self, weights: LoraWeights, tiling: Tiling) -> None:
        self._weights = weights
        self._depth = tiling.block_depth
        self._columns = tiling.lora_columns
        lora_a = weights.lora_a
        if lora_a.device.type == "cuda":  # so that no request waits for the compiler
            out = lora_a.new_zeros(1, sum(weights.sizes))
            x = lora_a.new_zeros(1, lora_a.shape[3])
            self(out, x, slots=lora_a.new_zeros(1, dtype=torch.int64))

    def __call__(self, out: Tensor, x: Tensor, slots: Tensor) -> None:
        weights = self._weights
        num_slots, num_parts, max_rank, num_inputs = weights.lora_a.shape
        num_rows, num_outputs = out.shape
        num_splits = min(_MAX_SPLITS, cdiv(num_inputs, self._depth))
        shrunk = x.new_empty(num_rows, num_parts, num_splits, max_rank, dtype=torch.float32)
        common = {
            "shrunk": shrunk,
            "ranks": weights.ranks,
            "slots": slots,
            "num_rows": num_rows,
            "PARTS": num_parts,
            "SPLITS": num_splits,
            "MAX_RANK": max_rank,
            "ROWS": _ROWS,
            "RANKS": _RANKS,
            "num_stages": 2,
        }
        num_row_blocks = cdiv(num_rows, _ROWS)
        shrink[num_row_blocks, num_slots * num_parts, num_splits * cdiv(max_rank, _RANKS)](
            x, weights.lora_a, INPUTS=num_inputs, DEPTH=self._depth, **common
        )
        expand[num_row_blocks, num_parts, cdiv(max(weights.sizes), self._columns)](
            out,
            weights.lora_b,
            weights.offsets,
            SLOTS=num_slots,
            OUTPUTS=num_outputs,
            ALIGNMENT=gcd(16, *weights.sizes),
            COLUMNS=self._columns,
            **common,
        )


@triton.jit(do_not_specialize=["num_rows"])
def shrink(
    x: tl.tensor,
    lora_a: tl.tensor,
    shrunk: tl.tensor,
    ranks: tl.tensor,
    slots: tl.tensor,
    num_rows: int,
    INPUTS: tl.constexpr,
    PARTS: tl.constexpr,
    SPLITS: tl.constexpr,
    MAX_RANK: tl.constexpr,
    ROWS: tl.constexpr,
    RANKS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Multiplies a block's rows of one slot by some ranks of one part's A, over one split."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    matrix = tl.program_id(1).to(tl.int64)
    part = matrix % PARTS
    split = tl.program_id(2) % SPLITS
    first_rank = tl.program_id(2) // SPLITS * RANKS
    rank = tl.load(ranks + matrix)
    is_chosen = tl.load(slots + rows, rows < num_rows, 0) == matrix // PARTS + 1
    if first_rank >= rank or tl.max(is_chosen.to(tl.int32)) == 0:
        return
    r = first_rank + tl.arange(0, RANKS)
    total = tl.zeros([ROWS, RANKS], tl.float32)
    for start in range(split * DEPTH, INPUTS, SPLITS * DEPTH):
        inputs = start + tl.arange(0, DEPTH)
        is_input = inputs < INPUTS
        in_x = rows[:, None] * INPUTS + inputs[None, :]
        in_a = (matrix * MAX_RANK + r[None, :]) * INPUTS + inputs[:, None]
        left = tl.load(x + in_x, is_chosen[:, None] & is_input[None, :], 0.0)
        right = tl.load(lora_a + in_a, is_input[:, None] & (r < rank)[None, :], 0.0)
        total = tl.dot(left, right, total, input_precision="ieee")
    in_shrunk = ((rows[:, None] * PARTS + part) * SPLITS + split) * MAX_RANK + r[None, :]
    tl.store(shrunk + in_shrunk, total, is_chosen[:, None] & (r < rank)[None, :])


@triton.jit(do_not_specialize=["num_rows"])
def expand(
    out: tl.tensor,
    lora_b: tl.tensor,
    offsets: tl.tensor,
    shrunk: tl.tensor,
    ranks: tl.tensor,
    slots: tl.tensor,
    num_rows: int,
    SLOTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ALIGNMENT: tl.constexpr,
    PARTS: tl.constexpr,
    SPLITS: tl.constexpr,
    MAX_RANK: tl.constexpr,
    ROWS: tl.constexpr,
    RANKS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Adds the products with B to a block of one part's outputs, for each slot that it has."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    part = tl.program_id(1)
    start = tl.multiple_of(tl.load(offsets + part), ALIGNMENT) + tl.program_id(2) * COLUMNS
    stop = tl.multiple_of(tl.load(offsets + part + 1), ALIGNMENT)
    row_slots = tl.load(slots + rows, rows < num_rows, 0)
    if start >= stop or tl.max(row_slots) == 0:
        return
    columns = start + tl.arange(0, COLUMNS)
    is_column = columns < stop
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for index in range(SLOTS):
        is_chosen = row_slots == index + 1
        rank = tl.load(ranks + index * PARTS + part)
        if tl.max(is_chosen.to(tl.int32)) > 0:
            for first_rank in range(0, rank, RANKS):
                r = first_rank + tl.arange(0, RANKS)
                is_wanted = is_chosen[:, None] & (r < rank)[None, :]
                in_shrunk = (rows[:, None] * PARTS + part) * SPLITS * MAX_RANK + r[None, :]
                left = tl.zeros([ROWS, RANKS], tl.float32)
                for split in tl.static_range(SPLITS):
                    left += tl.load(shrunk + in_shrunk + split * MAX_RANK, is_wanted, 0.0)
                in_b = (index * MAX_RANK + r[:, None]).to(tl.int64) * OUTPUTS + columns[None, :]
                right = tl.load(lora_b + in_b, (r < rank)[:, None] & is_column[None, :], 0.0)
                product = tl.dot(left.to(right.dtype), right, input_precision="ieee")
                # A B that has overflowed would make NaN of the other rows' zeros.
                total += tl.where(is_chosen[:, None], product, 0.0)
    targets = out + rows[:, None] * OUTPUTS + columns[None, :]
    is_target = (row_slots > 0)[:, None] & is_column[None, :]
    tl.store(targets, tl.load(targets, is_target, 0.0).to(tl.float32) + total, is_target)
