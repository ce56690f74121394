import numba
import numpy as np
import pytest

from foveal.kernels.cpu.graph import Graph


@numba.njit
def gather(source, target, factor, is_reversed, task_id, num_tasks):
    """Each share reads what every share of the call before has written."""
    for i in range(task_id, len(target), num_tasks):
        target[i, 1] = factor * source[:, 1].sum() + (len(target) - i if is_reversed else i)


@numba.njit
def allocate(size, out):
    out[0] = np.ones(size).sum()


@pytest.mark.parametrize("num_threads", [1, 2, 7])
def test_a_call_begins_only_when_all_before_it_have_ended(num_threads):
    arrays = [np.zeros((50, 2)), np.zeros((50, 2))]
    graph = Graph(num_threads)
    for i in range(200):
        graph.add(gather, arrays[i % 2], arrays[1 - i % 2], 0.02, i % 3 == 0, num_tasks=1 + i % 9)
    for start in range(20):
        arrays[0][:] = expected = start
        for i in range(200):
            expected = 0.02 * np.sum(expected * np.ones(50))
            expected += 50 - np.arange(50) if i % 3 == 0 else np.arange(50)
        graph.replay()
        assert arrays[0][:, 1] == pytest.approx(expected)


def test_a_kernel_that_raises_is_not_passed_over():
    graph = Graph(2)
    graph.add(allocate, 2**57, np.zeros(1))
    with pytest.raises(MemoryError):
        graph.replay()


def test_an_array_with_gaps_is_refused():
    with pytest.raises(ValueError, match="contiguous"):
        Graph(1).add(allocate, 1, np.zeros(4)[::2])
