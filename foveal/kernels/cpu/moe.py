"""A mixture of experts: routing, and products that read only the experts that have rows.

The rows are gathered in the order of their experts, so each expert has an ordinary product.
"""

from typing import Any

import numpy as np

from foveal.kernels.cpu.int8 import run_scaled_item
from foveal.kernels.cpu.matmul import count_items, run_item
from foveal.kernels.cpu.simd import helper, kernel, span


@kernel()
def route(logits: Any, scales: Any, weights: Any, order: Any, offsets: Any) -> None:
    top_k, experts = weights.shape[1], np.empty(len(order), np.int64)
    counts = np.zeros(len(scales), np.int64)
    for token in range(len(logits)):
        row, is_taken = logits[token], np.zeros(len(scales), np.bool_)
        for j in range(top_k):
            best = -1  # some expert is taken even if every logit is NaN
            for expert in range(len(scales)):
                if not is_taken[expert] and (best < 0 or row[expert] > row[best]):
                    best = expert
            is_taken[best], experts[token * top_k + j] = True, best
            counts[best] += 1
            weights[token, j] = np.exp(row[best] - row[experts[token * top_k]])
        total = weights[token].sum()
        for j in range(top_k):
            weights[token, j] *= scales[experts[token * top_k + j]] / total
    offsets[0] = 0
    for expert in range(len(scales)):
        offsets[expert + 1] = offsets[expert] + counts[expert]
    for i in range(len(order)):
        order[offsets[experts[i] + 1] - counts[experts[i]]] = i
        counts[experts[i]] -= 1


@kernel()
def gather(x: Any, order: Any, out: Any, task_id: int, num_tasks: int) -> None:
    repeats = len(order) // len(x)
    for i in range(*span(len(order), task_id, num_tasks)):
        _copy(x[order[i] // repeats], out[i])


@kernel()
def scatter(rows: Any, order: Any, out: Any, task_id: int, num_tasks: int) -> None:
    """Undoes the sorting, and drops the columns that pad `rows`."""
    for i in range(*span(len(order), task_id, num_tasks)):
        _copy(rows[i], out[order[i]])


@helper
def _copy(source: Any, target: Any) -> None:
    for i in range(len(target)):
        target[i] = source[i]


@helper
def _task_items(x: Any, offsets: Any, weights: Any, task_id: int, num_tasks: int) -> Any:
    """Returns the start and stop of a task's items, among those of all the experts."""
    total = 0
    for expert in range(len(weights)):
        total += count_items(x[offsets[expert] : offsets[expert + 1]], weights[expert])
    return span(total, task_id, num_tasks)


@kernel()
def matmul(
    x: Any, offsets: Any, weights: Any, zeros: Any, out: Any, task_id: int, num_tasks: int
) -> None:
    start, stop = _task_items(x, offsets, weights, task_id, num_tasks)
    for expert in range(len(weights)):
        low, high = offsets[expert], offsets[expert + 1]
        count = count_items(x[low:high], weights[expert])
        for item in range(max(start, 0), min(stop, count)):
            run_item(x[low:high], weights[expert], zeros, out[low:high], item)
        start, stop = start - count, stop - count


@kernel()
def int8_matmul(
    pairs: Any,
    row_scales: Any,
    offsets: Any,
    weights: Any,
    scales: Any,
    zeros: Any,
    out: Any,
    task_id: int,
    num_tasks: int,
) -> None:
    start, stop = _task_items(pairs, offsets, weights, task_id, num_tasks)
    for expert in range(len(weights)):
        low, high = offsets[expert], offsets[expert + 1]
        rows, own = (pairs[low:high], row_scales[low:high]), (weights[expert], scales[expert])
        count = count_items(rows[0], weights[expert])
        for item in range(max(start, 0), min(stop, count)):
            run_scaled_item(rows, own, zeros, zeros, out[low:high], item)
        start, stop = start - count, stop - count


@kernel()
def combine(outputs: Any, weights: Any, shared: Any, gates: Any, out: Any) -> None:
    """An empty `shared` adds nothing."""
    top_k = weights.shape[1]
    for token in range(len(out)):
        total = out[token]
        total[:] = 0
        for j in range(top_k):
            _add_scaled(total, outputs[token * top_k + j], weights[token, j])
        if len(shared):
            _add_scaled(total, shared[token], np.float32(1 / (1 + np.exp(-gates[token, 0]))))


@helper
def _add_scaled(total: Any, row: Any, factor: Any) -> None:
    for i in range(len(total)):
        total[i] += row[i] * factor
