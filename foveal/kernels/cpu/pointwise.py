"""Norms and activations, each in one pass over memory."""

from typing import Any

import numpy as np
from numba import prange

from foveal.kernels.cpu.simd import LANES, exp, helper, kernel, lane_sum, load, splat, store


@kernel()
def add_norm(stream: Any, update: Any, weight: Any, eps: float, out: Any) -> None:
    """An `update` with no rows adds nothing. The width must be a multiple of LANES."""
    width = stream.shape[1]
    for row in range(0, stream.size, width):
        squares = splat(0.0)
        for i in range(row, row + width, LANES):
            x = load(stream, i)
            if len(update):
                x = x + load(update, i)
                store(stream, i, x)
            squares = squares + x * x
        factor = 1 / np.sqrt(lane_sum(squares) / width + eps)
        for i in range(0, width, LANES):
            store(out, row + i, load(stream, row + i) * factor * load(weight, i))


@kernel(parallel=True)
def layer_norm(x: Any, weight: Any, bias: Any, eps: float, out: Any) -> None:
    width = x.shape[1]
    for row in prange(x.shape[0]):
        start, sums, squares = row * width, splat(0.0), splat(0.0)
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


@helper
def _gelu(x: Any) -> Any:
    # (1 + tanh(u)) / 2 is the sigmoid of 2u.
    return x / (1.0 + exp(x * (-1.5957691216057308 - 0.07135481627260025 * x * x)))


@kernel(parallel=True)
def gelu(x: Any) -> None:
    for i in prange(x.size // LANES):
        store(x, i * LANES, _gelu(load(x, i * LANES)))


@kernel()
def gate(gate_and_up: Any, is_silu: bool, out: Any) -> None:
    width = out.shape[1]
    for row in range(0, out.size, width):
        for i in range(0, width, LANES):
            x = load(gate_and_up, 2 * row + i)
            active = x / (1.0 + exp(0.0 - x)) if is_silu else _gelu(x)
            store(out, row + i, active * load(gate_and_up, 2 * row + width + i))
