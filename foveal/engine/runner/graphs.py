"""Replays recorded decode steps, which saves the Python between one kernel and the next."""

from bisect import bisect_left
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from foveal.engine.messages import Capacity
from foveal.engine.runner.input_batch import Batch
from foveal.errors import ConfigError, brief
from foveal.kernels.reference import AttentionMetadata
from foveal.kernels.selection import make_metadata
from foveal.models.decoder import Decoder, Views
from foveal.models.layers.attention import View
from foveal.protocol.prompt import BLOCK_SIZE


class DecodeGraphs:
    """A graph reads fixed buffers, so a batch is copied in and padded up to a recorded size."""

    def __init__(self, decoder: Decoder, sizes: list[int], max_model_len: int) -> None:
        self._decoder, self._sizes, most = decoder, sizes, sizes[-1]
        device = decoder.kernels.device
        zeros = partial(torch.zeros, dtype=torch.int64, device=device)
        self._states = zeros(most, 2) - 1
        self._paging = AttentionMetadata(
            slot_mapping=zeros(most) - 1,
            key_starts=zeros(most),
            key_ends=zeros(most),
            query_start_loc=torch.arange(most + 1, device=device),
            block_tables=zeros(most, -(-max_model_len // BLOCK_SIZE)),
            max_query_len=1,
        )
        ids = zeros(most)
        self._stream = decoder.embed(ids)
        self._views = decoder.views(self._stream, Batch(ids, ids, ids[None], 0, self._paging, ids))
        self._shape: tuple[int, ...] = ()
        self._targets: list[Tensor] = []
        # A GPU would hold each graph's logits, and a ragged vocabulary needs a copy by torch.
        self._has_head = device.type == "cpu" and decoder.shape.vocab_size % 16 == 0
        # Largest first, so that the others fit in its memory.
        self._replays = {n: decoder.kernels.capture(partial(self._step, n)) for n in sizes[::-1]}

    def covers(self, metadata: AttentionMetadata) -> bool:
        return metadata.max_query_len == 1 and len(metadata.slot_mapping) <= self._sizes[-1]

    def __call__(self, stream: Tensor, views: Views) -> Tensor:
        """Each row's logits."""
        n, fixed = len(stream), self._paging
        size = self._sizes[bisect_left(self._sizes, n)]
        metadata = next(iter(views.values())).metadata
        sources = _inputs(stream, views, metadata.state_indices)
        shape = (len(sources), *metadata.block_tables.shape)
        if shape != self._shape:  # slicing takes longer than copying, and a shape lasts a while
            buffers = _inputs(self._stream, self._views, self._states)
            pairs = zip(buffers, sources, strict=False)
            self._targets = [own[tuple(map(slice, source.shape))] for own, source in pairs]
            self._shape = shape
        for target, source in zip(self._targets, sources, strict=True):
            target.copy_(source)
        if n < size:  # padding rows write no slot and see no key
            self._stream[n:], fixed.slot_mapping[n:], fixed.key_ends[n:], self._states[n:] = (
                0,
                -1,
                0,
                -1,
            )
            for view in self._views.values():
                view.metadata.key_starts[n:] = 0
        result = self._replays[size]() if n == size else self._replays[size]()[:n]
        return result if self._has_head else self._decoder.head(result)

    def _step(self, n: int) -> Tensor:
        def first_rows(view: View) -> View:
            p = view.metadata
            keys, tables = (p.key_starts[:n], p.key_ends[:n]), p.block_tables[:n]
            metadata = AttentionMetadata(
                p.slot_mapping[:n], *keys, p.query_start_loc[: n + 1], tables, 1, self._states[:n]
            )
            return View(view.cos[:n], view.sin[:n], metadata)

        views = {kind: first_rows(view) for kind, view in self._views.items()}
        hidden = self._decoder(self._stream[:n], views)
        return self._decoder.head(hidden) if self._has_head else hidden


def _inputs(stream: Tensor, views: Views, states: Tensor | None) -> list[Tensor]:
    own = [part for v in views.values() for part in (v.cos, v.sin, v.metadata.key_starts)]
    metadata = next(iter(views.values())).metadata
    shared = [stream, metadata.slot_mapping, metadata.key_ends, metadata.block_tables]
    return own + shared + ([] if states is None else [states])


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
    indices = torch.arange(size, device=decoder.kernels.device)
    metadata = make_metadata([(i, 1) for i in range(size)], [[0]] * size, indices.device)
    metadata = replace(metadata, state_indices=torch.stack([indices * 0 - 1, indices], 1))
    batch = Batch(
        indices + decoder.shape.vocab_size // 3, indices, indices[None] + 1, size, metadata, indices
    )
    stream = decoder.embed(batch.token_ids)
    views = decoder.views(stream, batch)
    return torch.equal(graphs(stream.clone(), views), decoder.head(decoder(stream, views)))
