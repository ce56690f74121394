"""Packs a step's chunks into flat tensors."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from foveal.engine.scheduler import Chunk
from foveal.kernels.reference import Paging
from foveal.prompt import BLOCK_SIZE


@dataclass(frozen=True)
class Batch:
    token_ids: Tensor  # [tokens]
    positions: Tensor  # [tokens] for RoPE, which need not follow a token's place in the cache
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

    def tensor(values: object) -> Tensor:
        return torch.from_numpy(np.asarray(values, np.int64)).to(device)

    paging = Paging(
        slots=tensor(tables[owners, indices // BLOCK_SIZE] * BLOCK_SIZE + indices % BLOCK_SIZE),
        key_starts=tensor(np.zeros_like(indices)),
        key_ends=tensor(indices + 1),
        query_starts=tensor(query_starts),
        block_tables=tensor(tables),
        max_query_len=max(lengths),
    )
    return Batch(
        token_ids=tensor([t for c in chunks for t in c.sequence.token_ids[c.start : c.stop]]),
        positions=tensor(indices),
        paging=paging,
        last_rows=tensor(query_starts[1:][[chunk.samples for chunk in chunks]] - 1),
    )
