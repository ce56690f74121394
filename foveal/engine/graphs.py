"""Replays recorded decode steps, which saves the Python between one kernel and the next."""

from bisect import bisect_left
from functools import partial

import torch
from torch import Tensor

from foveal.engine.decoder import Decoder
from foveal.engine.messages import Capacity
from foveal.errors import ConfigError, brief
from foveal.kernels.reference import Paging
from foveal.kernels.selection import make_paging
from foveal.prompt import BLOCK_SIZE


class DecodeGraphs:
    """A graph reads fixed buffers, so a batch is copied in and padded up to a recorded size."""

    def __init__(self, decoder: Decoder, sizes: list[int], max_model_len: int) -> None:
        self._decoder, self._sizes, most = decoder, sizes, sizes[-1]
        zeros = partial(torch.zeros, dtype=torch.int64, device=decoder.kernels.device)
        self._stream = decoder.embed(zeros(most))
        self._cos, self._sin = decoder.angles(self._stream, zeros(most))
        self._slots, self._starts, self._ends = zeros(most) - 1, zeros(most), zeros(most)
        self._tables = zeros(most, -(-max_model_len // BLOCK_SIZE))
        self._rows = torch.arange(most + 1, device=decoder.kernels.device)
        # Largest first, so that the others fit in its memory.
        self._replays = {n: decoder.kernels.record(partial(self._step, n)) for n in sizes[::-1]}

    def covers(self, paging: Paging) -> bool:
        return paging.max_query_len == 1 and len(paging.slots) <= self._sizes[-1]

    def __call__(self, stream: Tensor, cos: Tensor, sin: Tensor, paging: Paging) -> Tensor:
        n = len(stream)
        size = self._sizes[bisect_left(self._sizes, n)]
        self._stream[:n], self._cos[:n], self._sin[:n] = stream, cos, sin
        self._slots[:n] = paging.slots
        self._starts[:n], self._ends[:n] = paging.key_starts, paging.key_ends
        self._tables[:n, : paging.block_tables.shape[1]] = paging.block_tables
        if n < size:  # padding rows write no slot and see no key
            self._stream[n:], self._slots[n:], self._starts[n:], self._ends[n:] = 0, -1, 0, 0
        return self._replays[size]()[:n]

    def _step(self, n: int) -> Tensor:
        keys = self._starts[:n], self._ends[:n]
        paging = Paging(self._slots[:n], *keys, self._rows[: n + 1], self._tables[:n], 1)
        return self._decoder(self._stream[:n], self._cos[:n], self._sin[:n], paging)


def record_graphs(decoder: Decoder, capacity: Capacity) -> DecodeGraphs | None:
    """None if the backend records nothing, or a replay is not the step: then decoding is eager."""
    sizes = decoder.kernels.graph_sizes(capacity.max_num_seqs)
    if not sizes:
        return None
    try:
        graphs = DecodeGraphs(decoder, sizes, capacity.max_model_len)
    except RuntimeError as error:
        raise ConfigError(
            f"Decode graphs could not be recorded ({brief(error)}); use --enforce-eager."
        ) from error
    # One row and two, since torch skips a copy of one row that it makes of more.
    return graphs if all(_replays_truly(graphs, decoder, n) for n in sizes[:2]) else None


def _replays_truly(graphs: DecodeGraphs, decoder: Decoder, size: int) -> bool:
    """On other tokens than were recorded, so that whatever a replay leaves out shows."""
    positions = torch.arange(1, size + 1, device=decoder.kernels.device)
    stream = decoder.embed(positions + decoder.shape.vocab_size // 3)
    paging = make_paging([(i, 1) for i in range(size)], [[0]] * size, positions.device)
    angles = decoder.angles(stream, positions)
    return torch.equal(*(run(stream.clone(), *angles, paging) for run in (graphs, decoder)))
