"""Packs a step's chunks into flat tensors."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from foveal.engine.scheduler import Chunk
from foveal.kernels.reference import Paging
from foveal.prompt import BLOCK_SIZE, Indices


@dataclass(frozen=True)
class Batch:
    token_ids: Tensor  # [tokens]
    indices: Tensor  # [tokens] each one's place in its sequence
    positions: Tensor  # [axes, tokens] for RoPE, which need not follow those places
    paging: Paging
    last_rows: Tensor  # the tokens whose logits are wanted


def pack(chunks: list[Chunk], device: torch.device) -> Batch:
    lengths = [chunk.stop - chunk.start for chunk in chunks]
    query_starts = np.cumsum([0, *lengths])
    indices = np.concatenate([np.arange(chunk.start, chunk.stop) for chunk in chunks])
    tables = np.zeros((len(chunks), max(len(c.sequence.blocks) for c in chunks)), np.int64)
    for table, chunk in zip(tables, chunks, strict=True):
        table[: len(chunk.sequence.blocks)] = chunk.sequence.blocks
    owners = np.repeat(np.arange(len(chunks)), lengths)
    positions = [c.sequence.prompt.positions_between(c.start, c.stop) for c in chunks]
    num_axes = max(map(len, positions))

    def tensor(values: object) -> Tensor:
        return torch.from_numpy(np.asarray(values, np.int64)).to(device)

    paging = Paging(
        slots=tensor(tables[owners, indices // BLOCK_SIZE] * BLOCK_SIZE + indices % BLOCK_SIZE),
        key_starts=tensor(np.zeros_like(indices)),
        key_ends=tensor(np.concatenate([_key_ends(chunk) for chunk in chunks])),
        query_starts=tensor(query_starts),
        block_tables=tensor(tables),
        max_query_len=max(lengths),
        states=tensor([chunk.states for chunk in chunks]) if chunks[0].states else None,
    )
    return Batch(
        token_ids=tensor([t for c in chunks for t in c.sequence.token_ids[c.start : c.stop]]),
        indices=tensor(indices),
        positions=tensor(np.hstack([p.repeat(num_axes // len(p), 0) for p in positions])),
        paging=paging,
        last_rows=tensor(query_starts[1:][[chunk.samples for chunk in chunks]] - 1),
    )


def _key_ends(chunk: Chunk) -> Indices:
    ends = np.arange(chunk.start, chunk.stop) + 1
    for tile in chunk.tiles:
        if tile.sees_both_ways:
            ends[tile.slots[tile.rows(chunk.start, chunk.stop)] - chunk.start] = tile.slots[-1] + 1
    return ends
