"""Replays decode steps as CUDA graphs, which saves launching each kernel from Python."""

from bisect import bisect_left
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from foveal.engine.decoder import Decoder
from foveal.engine.messages import Capacity
from foveal.kernels.reference import Paging
from foveal.prompt import BLOCK_SIZE

Step = Callable[[], Tensor]


def graph_sizes(max_num_seqs: int) -> list[int]:
    small = [size for size in (1, 2, 4, 8) if size < max_num_seqs]
    return [*small, *range(16, max_num_seqs, 16), max_num_seqs]


def cuda_recorder() -> Callable[[Step], Step]:
    """Records steps into graphs that share one memory pool, as only one runs at a time."""
    pool = torch.cuda.graph_pool_handle()

    def record(step: Step) -> Step:
        step()  # compiling and allocating workspaces cannot be recorded
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool):
            output = step()

        def replay() -> Tensor:
            graph.replay()
            return output

        return replay

    return record


class DecodeGraphs:
    """A graph reads fixed buffers, so a batch is copied in and padded up to a recorded size."""

    def __init__(
        self, decoder: Decoder, capacity: Capacity, record: Callable[[Step], Step]
    ) -> None:
        self._sizes = graph_sizes(capacity.max_num_seqs)
        most = self._sizes[-1]
        zeros = partial(torch.zeros, dtype=torch.int64, device=decoder.kernels.device)
        self._stream = decoder.embed(zeros(most))
        self._cos, self._sin = decoder.angles(self._stream, zeros(most))
        self._slots, self._starts, self._ends = zeros(most) - 1, zeros(most), zeros(most)
        self._tables = zeros(most, -(-capacity.max_model_len // BLOCK_SIZE))
        rows = torch.arange(most + 1, device=decoder.kernels.device)

        def step(n: int) -> Tensor:
            paging = Paging(
                self._slots[:n],
                self._starts[:n],
                self._ends[:n],
                rows[: n + 1],
                self._tables[:n],
                1,
            )
            return decoder(self._stream[:n].clone(), self._cos[:n], self._sin[:n], paging)

        # Largest first, so that the others fit in its memory.
        self._replays = {n: record(partial(step, n)) for n in reversed(self._sizes)}
        self._rows = rows  # a graph holds addresses, not references

    def __call__(self, stream: Tensor, cos: Tensor, sin: Tensor, paging: Paging) -> Tensor:
        n = len(stream)
        self._stream[:n], self._cos[:n], self._sin[:n] = stream, cos, sin
        self._slots[:n] = paging.slots
        self._starts[:n], self._ends[:n] = paging.key_starts, paging.key_ends
        self._tables[:n, : paging.block_tables.shape[1]] = paging.block_tables
        # Padding rows write no slot and see no key.
        self._slots[n:], self._starts[n:], self._ends[n:] = -1, 0, 0
        return self._replays[self._sizes[bisect_left(self._sizes, n)]]()[:n]
