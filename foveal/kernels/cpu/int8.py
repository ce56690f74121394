"""Matrix products on int8 weights, each output with its own scale.

Activations are rounded to 16 bits, not 8. Without VNNI that product is as quick, and it leaves room
for their outliers, which 8 bits would have to be rotated to survive.
"""

from typing import Any

import numpy as np

from foveal.kernels.cpu.matmul import count_items, run_item
from foveal.kernels.cpu.simd import (
    LANES,
    from_integers,
    helper,
    kernel,
    lane_max,
    lane_sum,
    larger,
    load,
    span,
    splat,
    store,
)

_MAX_TOTAL = 16_000_000  # of a row's magnitudes, so that 127 times it cannot overflow a sum


@helper
def _round_row(x: Any, out: Any) -> Any:
    """Rounds a row to 16 bits, and returns its scale, which is NaN if any value is."""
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


@kernel()
def round_rows(x: Any, rounded: Any, row_scales: Any, task_id: int, num_tasks: int) -> None:
    """Rounds each row. A spare last column of `rounded` is left unset, as its weights are zero."""
    for row in range(*span(len(x), task_id, num_tasks)):
        row_scales[row] = _round_row(x[row], rounded[row])


@kernel()
def matmul(
    pairs: Any,
    row_scales: Any,
    weights: Any,
    scales: Any,
    bias: Any,
    zeros: Any,
    out: Any,
    task_id: int,
    num_tasks: int,
) -> None:
    """Multiplies rounded rows by int8 weights, [panels, inputs / 2, 16].

    Each element of `pairs` and of `weights` holds the values of two adjacent inputs.
    """
    for item in range(*span(count_items(pairs, weights), task_id, num_tasks)):
        run_scaled_item((pairs, row_scales), (weights, scales), bias, zeros, out, item)


@helper
def run_scaled_item(rows: Any, weight: Any, bias: Any, zeros: Any, out: Any, item: int) -> None:
    """`rows` and `weight` are each their integers and their scales."""
    (pairs, row_scales), (weights, scales) = rows, weight
    start, stop, panels = run_item(pairs, weights, zeros, out, item)
    for panel in panels:
        column = panel * LANES
        for line in range(start, stop if column < out.shape[1] else start):
            at = line * out.shape[1] + column
            sums = from_integers(load(out, at)) * row_scales[line]
            store(out, at, sums * load(scales, column) + load(bias, column))
