"""A mixture of experts: routing, and the sum of the experts' results.

No size here depends on the routing, so the launches can be captured in a graph.
"""

from __future__ import annotations

import triton
import triton.language as tl


@triton.jit
def choose_experts(
    logits: tl.tensor,
    scales: tl.tensor,
    weights: tl.tensor,
    choices: tl.tensor,
    EXPERTS: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    experts = tl.arange(0, PADDED_EXPERTS)
    real = experts < EXPERTS
    scores = tl.load(logits + token * EXPERTS + experts, real, 0.0).to(tl.float32)
    # Real experts outrank padding and those already taken, even if their logits are not finite.
    left = tl.where(real, tl.where(scores > -1e30, scores, -1e30), float("-inf"))
    peak = tl.max(left)
    ranks = tl.full([PADDED_EXPERTS], TOP_K, tl.int32)
    for rank in range(TOP_K):
        is_best = experts == tl.argmax(left, 0)
        ranks = tl.where(is_best, rank, ranks)
        left = tl.where(is_best, float("-inf"), left)
    is_chosen = ranks < TOP_K
    shares = tl.where(is_chosen, tl.exp(scores - peak), 0.0)
    shares *= tl.load(scales + experts, real, 0.0) / tl.sum(shares)
    tl.store(weights + token * TOP_K + ranks, shares, is_chosen)
    tl.store(choices + token * TOP_K + ranks, experts, is_chosen)


@triton.jit(do_not_specialize=["num_rows"])
def sort_rows(
    choices: tl.tensor, num_rows: int, order: tl.tensor, offsets: tl.tensor, ROWS: tl.constexpr
) -> None:
    """Lists one expert's rows. The program after the last expert's only writes the end."""
    expert = tl.program_id(0)
    steps = tl.arange(0, ROWS)
    at = 0
    for first in range(0, num_rows, ROWS):
        chosen = tl.load(choices + first + steps, first + steps < num_rows, expert)
        at += tl.sum((chosen < expert).to(tl.int32))
    tl.store(offsets + expert, at)
    for first in range(0, num_rows, ROWS):
        is_chosen = tl.load(choices + first + steps, first + steps < num_rows, -1) == expert
        tl.store(order + at + tl.cumsum(is_chosen.to(tl.int32), 0) - 1, first + steps, is_chosen)
        at += tl.sum(is_chosen.to(tl.int32))


@triton.jit
def combine(
    outputs: tl.tensor,
    weights: tl.tensor,
    shared: tl.tensor,
    gates: tl.tensor,
    out: tl.tensor,
    TOP_K: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside = columns < WIDTH
    total = tl.zeros([COLUMNS], tl.float32)
    for j in tl.static_range(TOP_K):
        row = tl.load(outputs + (token * TOP_K + j) * WIDTH + columns, inside, 0.0)
        total += row.to(tl.float32) * tl.load(weights + token * TOP_K + j)
    if shared is not None:
        gate = tl.sigmoid(tl.load(gates + token).to(tl.float32))
        total += tl.load(shared + token * WIDTH + columns, inside, 0.0).to(tl.float32) * gate
    tl.store(out + token * WIDTH + columns, total, inside)
