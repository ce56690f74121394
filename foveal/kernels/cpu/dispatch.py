"""Runs compiled kernels on the threads, and captures a step's calls as a graph."""

from collections.abc import Callable

import numba
import torch
from torch import Tensor

from foveal.kernels.cpu.graph import Argument, Graph
from foveal.kernels.cpu.matmul import FEW_ROWS
from foveal.kernels.cpu.numba_internals import Kernel
from foveal.kernels.reference import Kernels, Step

Run = Callable[..., None]  # `NumbaKernels._run`

_TASKS_PER_THREAD = 16


class NumbaKernels(Kernels):
    """The base of the CPU backend: how it calls a kernel, whichever operation that computes."""

    def __init__(
        self,
        device: torch.device,
        dtype: torch.dtype,
        kv_cache_dtype: torch.dtype | None = None,
        is_approximate: bool = False,
    ) -> None:
        super().__init__(device, dtype, kv_cache_dtype, is_approximate)
        # Starting Numba's pool resets the OpenMP thread count that it shares with torch.
        torch_threads = torch.get_num_threads()
        self._num_threads = min(torch_threads, numba.config.NUMBA_NUM_THREADS)
        numba.set_num_threads(self._num_threads)
        torch.set_num_threads(torch_threads)
        self._graph: Graph | None = None  # the one being captured
        self._parts: list[Callable[[], object]] = []  # what a replay does before that graph
        self._waiting: Graph | None = None  # calls that run with the next one

    def graph_sizes(self, max_num_rows: int) -> list[int]:
        # In larger batches the arithmetic outweighs the Python, and padding costs time.
        return [size for size in (1, 2, 3, 4, 6, 8) if size <= max_num_rows]

    def capture(self, step: Step) -> Step:
        """Captures the compiled kernels' calls. A torch operation between them is not replayed."""
        self._graph = Graph(self._num_threads)
        self._parts = []
        try:
            output = step()
            parts = [*self._parts, self._graph.replay]
        finally:
            self._graph = None
            self._parts = []

        def replay() -> Tensor:
            for part in parts:
                part()
            return output

        return replay

    def run_captured(self, work: Callable[[], object]) -> None:
        """Ends the graph here, and begins another after the work."""
        work()
        if self._graph:
            self._parts += [self._graph.replay, work]
            self._graph = Graph(self._num_threads)

    def _run(
        self,
        kernel: Kernel,
        *args: Argument,
        num_rows: int = 0,
        is_light: bool = False,
        with_next: bool = False,
    ) -> None:
        """Runs a kernel, and adds it to any graph being captured.

        `num_rows` is for a kernel that takes tasks. One that `is_light` shares out only many rows.
        One that may run `with_next` waits for that call, so that the threads are woken once.
        """
        if num_rows > FEW_ROWS:
            num_tasks = self._num_threads * _TASKS_PER_THREAD
        elif is_light or not num_rows:
            num_tasks = 1
        else:  # memory is fastest with one long read for each thread
            num_tasks = self._num_threads
        if self._graph:
            self._graph.add(kernel, *args, num_tasks=num_tasks)

        if num_tasks == 1 and not self._waiting:
            if num_rows or is_light:
                kernel(*args, 0, 1)  # the first task of one
            else:
                kernel(*args)
            return
        calls = self._waiting or Graph(self._num_threads)
        self._waiting = None
        calls.add(kernel, *args, num_tasks=num_tasks)
        if with_next:
            self._waiting = calls
        else:
            calls.replay()
