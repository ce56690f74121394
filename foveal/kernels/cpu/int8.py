"""Matrix products on int8 weights, each output with its own scale.

Activations are rounded to 16 bits, not 8. Without VNNI that product is as quick, and it leaves room
for their outliers, which 8 bits would have to be rotated to survive.
"""

from typing import Any

import numpy as np
from numba import prange

from foveal.kernels.cpu.matmul import count_tasks, run_task
from foveal.kernels.cpu.simd import (
    LANES,
    from_integers,
    helper,
    kernel,
    lane_max,
    lane_sum,
    larger,
    load,
    splat,
    store,
)

_MAX_TOTAL = 16_000_000  # of a row's magnitudes, so that 127 times it cannot overflow a sum
_FEW_ROWS = 16


@helper
def _round_row(x: Any, out: Any) -> Any:
    """Returns the scale, which is NaN if any value is."""
    peaks, totals, whole = splat(1e-30), splat(0.0), len(x) - len(x) % LANES
    for i in range(0, whole, LANES):
        sizes = larger(load(x, i), 0.0 - load(x, i))
        peaks, totals = larger(peaks, sizes), totals + sizes
    peak, total = lane_max(peaks), lane_sum(totals)
    for i in range(whole, len(x)):
        peak, total = max(peak, abs(x[i])), total + abs(x[i])
    scale = np.float32(max(peak / 32767, total / _MAX_TOTAL) + 0 * total)
    factor = np.float32(1) / scale
    for i in range(len(x)):
        out[i] = np.int32(np.rint(x[i] * factor))
    return scale


@kernel(parallel=True)
def matmul(x: Any, weights: Any, scales: Any, bias: Any, zeros: Any, out: Any) -> None:
    """`weights` is [panels, inputs / 2, 16], with two inputs' bytes in each element."""
    pairs, row_scales = np.empty((len(x), weights.shape[1]), np.int32), np.empty(len(x), np.float32)
    rounded = pairs.view(np.int16)  # a spare last column may hold anything: its weights are zero
    if len(x) < _FEW_ROWS:
        for row in range(len(x)):
            row_scales[row] = _round_row(x[row], rounded[row])
    else:
        for row in prange(len(x)):
            row_scales[row] = _round_row(x[row], rounded[row])

    for task in prange(count_tasks(x, weights)):
        start, stop, panels = run_task(pairs, weights, zeros, out, np.int64(task))
        for panel in panels:
            column = panel * LANES
            for line in range(start, stop if column < out.shape[1] else start):
                at = line * out.shape[1] + column
                sums = from_integers(load(out, at)) * row_scales[line]
                store(out, at, sums * load(scales, column) + load(bias, column))
