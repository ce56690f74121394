"""Norms, gates, and RoPE with the cache write. Arithmetic is float32."""

from __future__ import annotations

import triton
import triton.language as tl

from foveal.kernels.triton.formats import store_rounded


@triton.jit
def fused_add_rms_norm(
    residual: tl.tensor,
    hidden_states: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    eps: float,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    columns = tl.arange(0, PADDED)
    inside = columns < WIDTH
    at = tl.program_id(0).to(tl.int64) * WIDTH + columns
    x = tl.load(residual + at, inside, 0.0)
    if hidden_states is not None:
        x = (x.to(tl.float32) + tl.load(hidden_states + at, inside, 0.0).to(tl.float32)).to(x.dtype)
        tl.store(residual + at, x, inside)
    wide = x.to(tl.float32)
    # Rounded before the weight is applied, as transformers does.
    normed = (wide * tl.rsqrt(tl.sum(wide * wide) / WIDTH + eps)).to(x.dtype).to(tl.float32)
    tl.store(out + at, normed * tl.load(weight + columns, inside, 0.0).to(tl.float32), inside)


@triton.jit
def rms_norm_heads(
    x: tl.tensor,
    weights: tl.tensor,
    eps: float,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    head = tl.program_id(1)
    dims = tl.arange(0, PADDED)
    at = x + (tl.program_id(0).to(tl.int64) * HEADS + head) * DIM + dims
    inside = dims < DIM
    narrow = tl.load(at, inside, 0.0)
    wide = narrow.to(tl.float32)
    normed = (wide * tl.rsqrt(tl.sum(wide * wide) / DIM + eps)).to(narrow.dtype).to(tl.float32)
    tl.store(at, normed * tl.load(weights + head * DIM + dims, inside, 0.0), inside)


@triton.jit
def _sigmoid(x: tl.tensor) -> tl.tensor:
    return tl.sigmoid(tl.where(x < -80.0, -80.0, x))  # so that its exponential stays finite


@triton.jit
def _activate(x: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    if KIND == "sigmoid":
        activated = _sigmoid(x)
    elif KIND == "silu":
        activated = x * _sigmoid(x)
    else:  # GELU's (1 + tanh(u)) / 2 is the sigmoid of 2u.
        activated = x * _sigmoid(x * (1.5957691216057308 + 0.07135481627260025 * x * x))
    return activated


@triton.jit
def apply_gates(
    x: tl.tensor,
    gates: tl.tensor,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    GATING: tl.constexpr,
) -> None:
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    at = tl.program_id(0).to(tl.int64) * WIDTH + columns
    inside = columns < WIDTH
    opening = tl.load(gates + at, inside, 0.0).to(tl.float32)
    values = tl.load(x + at, inside, 0.0).to(tl.float32)
    tl.store(x + at, values * _activate(opening, GATING), inside)


@triton.jit
def add_and_scale(
    residual: tl.tensor,
    hidden_states: tl.tensor,
    scale: float,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    at = tl.program_id(0).to(tl.int64) * WIDTH + columns
    inside = columns < WIDTH
    x = tl.load(residual + at, inside, 0.0)
    added = tl.load(hidden_states + at, inside, 0.0)
    tl.store(residual + at, (x.to(tl.float32) + added.to(tl.float32)) * scale, inside)


@triton.jit
def act_and_mul(
    gate_and_up: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * WIDTH
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside = columns < WIDTH
    x = tl.load(gate_and_up + 2 * row + columns, inside, 0.0).to(tl.float32)
    up = tl.load(gate_and_up + 2 * row + WIDTH + columns, inside, 0.0).to(tl.float32)
    tl.store(out + row + columns, _activate(x, ACTIVATION) * up, inside)


@triton.jit
def _rotate(
    heads: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    dims: tl.tensor,
    DIM: tl.constexpr,
    PAIRS: tl.constexpr,
) -> tl.tensor:
    """Loads heads [rows, 1], and turns them by one token's angles."""
    turns = dims < 2 * PAIRS
    is_first = dims < PAIRS
    x = tl.load(heads + dims, dims < DIM, 0.0).to(tl.float32)
    partner_dims = tl.where(is_first, dims + PAIRS, dims - PAIRS)
    partner = tl.load(heads + partner_dims, turns, 0.0).to(tl.float32)
    c = tl.load(cos + dims % PAIRS, turns, 1.0).to(tl.float32)
    s = tl.load(sin + dims % PAIRS, turns, 0.0).to(tl.float32)
    return x * c + tl.where(is_first, -partner, partner) * s


@triton.jit(do_not_specialize=["num_heads"], do_not_specialize_on_alignment=["cos", "sin"])
def rotate(
    x: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    num_heads: int,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PAIRS: tl.constexpr,
    PADDED_PAIRS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Turns some heads of one token in place. A thread reads and writes both halves of a pair."""
    token = tl.program_id(0).to(tl.int64)
    heads = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]
    pairs = tl.arange(0, PADDED_PAIRS)[None, :]
    inside = (heads < num_heads) & (pairs < PAIRS)
    at = x + (token * HEADS + heads) * DIM + pairs
    first = tl.load(at, inside, 0.0).to(tl.float32)
    second = tl.load(at + PAIRS, inside, 0.0).to(tl.float32)
    c = tl.load(cos + token * PAIRS + pairs, pairs < PAIRS, 0.0).to(tl.float32)
    s = tl.load(sin + token * PAIRS + pairs, pairs < PAIRS, 0.0).to(tl.float32)
    tl.store(at, first * c - second * s, inside)
    tl.store(at + PAIRS, second * c + first * s, inside)


@triton.jit(do_not_specialize_on_alignment=["cos", "sin"])
def rotate_and_cache(
    qkv: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    slot_mapping: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    key_scale: float,
    value_scale: float,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    PAIRS: tl.constexpr,
    PADDED_ROWS: tl.constexpr,
    PADDED_DIM: tl.constexpr,
) -> None:
    """Handles one token and one KV head. The rows are that head's queries, and then its key."""
    token = tl.program_id(0).to(tl.int64)
    kv_head = tl.program_id(1)
    rows = tl.arange(0, PADDED_ROWS)[:, None]
    dims = tl.arange(0, PADDED_DIM)[None, :]
    heads = tl.where(rows < GROUP, kv_head * GROUP + rows, KV_HEADS * GROUP + kv_head)
    source = qkv + token * (GROUP + 2) * KV_HEADS * DIM
    inside = dims < DIM
    turned = _rotate(
        source + heads * DIM, cos + token * PAIRS, sin + token * PAIRS, dims, DIM, PAIRS
    )
    tl.store(
        queries + (token * KV_HEADS * GROUP + heads) * DIM + dims, turned, inside & (rows < GROUP)
    )

    slot = tl.load(slot_mapping + token)
    target = (slot * KV_HEADS + kv_head) * DIM + dims
    written = inside & (slot >= 0)
    store_rounded(keys + target + 0 * rows, turned / key_scale, written & (rows == GROUP))
    value = tl.load(source + ((GROUP + 1) * KV_HEADS + kv_head) * DIM + dims, inside, 0.0)
    store_rounded(values + target, value.to(tl.float32) / value_scale, written)
