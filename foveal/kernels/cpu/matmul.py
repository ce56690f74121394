"""Matrix products on weights packed in panels of sixteen outputs: [panels, inputs, 16].

Every output is summed in the same order whatever the number of rows, so a token's result does
not depend on what it was batched with.
"""

from typing import Any

from foveal.kernels.cpu.simd import LANES, add_outer, helper, kernel, load, prefetch, span, store

PANELS_PER_GROUP = 4
_ROWS_PER_ITEM = 96


@helper
def _one_row(x: Any, weights: Any, bias: Any, out: Any, row: int, panels: Any) -> None:
    """Multiplies one row by four panels.

    The CPU prefetches four sequential reads better than we do.
    """
    depth, size, (a, b, c, d) = x.shape[1], x.shape[1] * LANES, panels
    starts = (a * size, b * size, c * size, d * size)
    sums = (load(bias, a * 16), load(bias, b * 16), load(bias, c * 16), load(bias, d * 16))
    for k in range(depth):
        sums = add_outer(sums, x, (row * depth,), k, weights, starts, k * LANES)
    for i in range(4):
        if panels[i] * LANES < out.shape[1]:
            store(out, row * out.shape[1] + panels[i] * LANES, sums[i])


@helper
def _two_rows(x: Any, weights: Any, bias: Any, out: Any, row: int, panels: Any) -> None:
    depth, size = x.shape[1], x.shape[1] * LANES
    rows, starts = (row * depth, (row + 1) * depth), (panels[0] * size, panels[1] * size)
    left, right = load(bias, panels[0] * LANES), load(bias, panels[1] * LANES)
    sums = (left, right, left, right)
    for k in range(depth):
        sums = add_outer(sums, x, rows, k, weights, starts, k * LANES)
    for i in range(4):
        if panels[i % 2] * LANES < out.shape[1]:
            store(out, (row + i // 2) * out.shape[1] + panels[i % 2] * LANES, sums[i])


@helper
def six_offsets(first: int, last: int, stride: int) -> tuple[int, ...]:
    """Returns the offsets of six rows, repeating the last row for any beyond it."""
    return (
        first * stride,
        min(first + 1, last) * stride,
        min(first + 2, last) * stride,
        min(first + 3, last) * stride,
        min(first + 4, last) * stride,
        min(first + 5, last) * stride,
    )


@helper
def _six_rows(x: Any, weights: Any, bias: Any, out: Any, row: int, panel: int) -> None:
    """Multiplies six rows by one panel, with sums in twelve of AVX2's sixteen registers."""
    depth, size, last = x.shape[1], x.shape[1] * LANES, x.shape[0] - 1
    rows, start = six_offsets(row, last, depth), load(bias, panel * LANES)
    sums = (start, start, start, start, start, start)
    for k in range(depth):
        prefetch(weights, (panel + 1) * size + k * LANES)
        sums = add_outer(sums, x, rows, k, weights, (panel * size,), k * LANES)
    targets = six_offsets(row, last, out.shape[1])
    for i in range(6):
        store(out, targets[i] + panel * LANES, sums[i])


@helper
def count_items(x: Any, weights: Any) -> int:
    return -(-len(x) // _ROWS_PER_ITEM) * (len(weights) // PANELS_PER_GROUP)


@helper
def run_item(x: Any, weights: Any, bias: Any, out: Any, item: int) -> tuple[int, int, Any]:
    """Multiplies a band of rows, which stays in L2, by a group of panels that each stay in L1.

    Returns where the band starts and stops, and the panels.
    """
    num_rows, num_groups = x.shape[0], weights.shape[0] // PANELS_PER_GROUP
    num_bands = (num_rows + _ROWS_PER_ITEM - 1) // _ROWS_PER_ITEM
    band, group = item // num_groups, item % num_groups
    # One or two rows are bound by memory, so each of the four reads continues in the next item.
    first, gap = (group, num_groups) if num_rows <= 2 else (group * PANELS_PER_GROUP, 1)
    panels = (first, first + gap, first + 2 * gap, first + 3 * gap)
    # Bands are multiples of six and nearly equal, so that the threads finish together.
    start = (num_rows * band // num_bands + 5) // 6 * 6
    stop = min((num_rows * (band + 1) // num_bands + 5) // 6 * 6, num_rows)
    spare = (stop - start) % 6
    for panel in panels:
        for row in range(start, stop - 2 if panel * LANES < out.shape[1] else start, 6):
            _six_rows(x, weights, bias, out, row, panel)
    if spare == 1:
        _one_row(x, weights, bias, out, stop - 1, panels)
    elif spare == 2:
        _two_rows(x, weights, bias, out, stop - 2, panels[:2])
        _two_rows(x, weights, bias, out, stop - 2, panels[2:])
    return start, stop, panels


@kernel()
def matmul(x: Any, weights: Any, bias: Any, out: Any, task_id: int, num_tasks: int) -> None:
    """Computes out = x @ weights + bias, with weights padded to groups and `out` to panels."""
    for item in range(*span(count_items(x, weights), task_id, num_tasks)):
        run_item(x, weights, bias, out, item)
