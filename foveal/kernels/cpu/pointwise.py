"""Norms and activations, each in one pass over memory."""

import numpy as np

from foveal.kernels.cpu.simd import (
    LANES,
    Array,
    exp,
    gelu_tanh,
    kernel,
    lane_sum,
    load,
    span,
    splat,
    store,
)


@kernel()
def fused_add_rms_norm(
    residual: Array,
    hidden_states: Array,
    weight: Array,
    eps: float,
    out: Array,
    task_id: int,
    num_tasks: int,
) -> None:
    """Adds and normalises. Empty `hidden_states` add nothing. The width is a multiple of LANES."""
    width = out.shape[1]
    start, stop = span(len(out), task_id, num_tasks)
    for row in range(start * width, stop * width, width):
        squares = splat(0.0)
        for i in range(row, row + width, LANES):
            x = load(residual, i)
            if len(hidden_states):
                x = x + load(hidden_states, i)
                store(residual, i, x)
            squares = squares + x * x
        factor = 1 / np.sqrt(lane_sum(squares) / width + eps)
        for i in range(0, width, LANES):
            store(out, row + i, load(residual, row + i) * factor * load(weight, i))


@kernel()
def rms_norm_heads(x: Array, weights: Array, eps: float, task_id: int, num_tasks: int) -> None:
    num_heads, dim = x.shape[1:]
    for token in range(*span(len(x), task_id, num_tasks)):
        for head in range(len(weights)):
            start = (token * num_heads + head) * dim
            squares = splat(0.0)
            for i in range(start, start + dim, LANES):
                squares = squares + load(x, i) * load(x, i)
            factor = 1 / np.sqrt(lane_sum(squares) / dim + eps)
            for i in range(0, dim, LANES):
                store(x, start + i, load(x, start + i) * factor * load(weights, head * dim + i))


@kernel()
def layer_norm(
    x: Array, weight: Array, bias: Array, eps: float, out: Array, task_id: int, num_tasks: int
) -> None:
    width = x.shape[1]
    for row in range(*span(len(x), task_id, num_tasks)):
        start = row * width
        sums = splat(0.0)
        squares = splat(0.0)
        for i in range(0, width, LANES):
            sums = sums + load(x, start + i)
        mean = lane_sum(sums) / width
        for i in range(0, width, LANES):
            centred = load(x, start + i) - mean
            squares = squares + centred * centred
        factor = 1 / np.sqrt(lane_sum(squares) / width + eps)
        for i in range(0, width, LANES):
            scaled = (load(x, start + i) - mean) * factor
            store(out, start + i, scaled * load(weight, i) + load(bias, i))


@kernel()
def gelu(x: Array, task_id: int, num_tasks: int) -> None:
    for i in range(*span(x.size // LANES, task_id, num_tasks)):
        store(x, i * LANES, gelu_tanh(load(x, i * LANES)))


@kernel()
def act_and_mul(
    gate_and_up: Array, is_silu: bool, out: Array, task_id: int, num_tasks: int
) -> None:
    width = out.shape[1]
    start, stop = span(len(out), task_id, num_tasks)
    for row in range(start * width, stop * width, width):
        for i in range(0, width, LANES):
            x = load(gate_and_up, 2 * row + i)
            active = x / (1.0 + exp(0.0 - x)) if is_silu else gelu_tanh(x)
            store(out, row + i, active * load(gate_and_up, 2 * row + width + i))


@kernel()
def apply_gates(x: Array, gates: Array, is_silu: bool, is_gelu: bool) -> None:
    for i in range(0, x.size, LANES):
        opening = load(gates, i)
        if is_gelu:
            store(x, i, load(x, i) * gelu_tanh(opening))
        else:
            damped = load(x, i) / (1.0 + exp(0.0 - opening))
            store(x, i, damped * opening if is_silu else damped)


@kernel()
def add_and_scale(residual: Array, hidden_states: Array, scale: float) -> None:
    for i in range(0, residual.size, LANES):
        store(residual, i, (load(residual, i) + load(hidden_states, i)) * scale)


@kernel()
def soft_cap(x: Array, cap: float) -> None:
    for i in range(0, x.size, LANES):
        store(x, i, 2 * cap / (1.0 + exp(load(x, i) * (-2 / cap))) - cap)
