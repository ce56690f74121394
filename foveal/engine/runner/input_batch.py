"""Packs a step's chunks into flat tensors."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from foveal.engine.scheduling.scheduler import ScheduledRequest
from foveal.kernels.reference import AttentionMetadata
from foveal.protocol.prompt import BLOCK_SIZE


@dataclass(frozen=True)
class Batch:
    token_ids: Tensor  # [tokens]
    indices: Tensor  # [tokens] each one's place in its sequence
    positions: Tensor  # [axes, tokens] for RoPE, which need not follow those places
    last_position: int  # on the first axis
    metadata: AttentionMetadata
    last_rows: Tensor  # the tokens whose logits are wanted


def pack(chunks: list[ScheduledRequest], device: torch.device) -> Batch:
    """Mostly in plain lists. A decode step has left the caches cold, and NumPy's code is large."""
    indices: list[int] = []
    token_ids, slots, key_ends, query_start_loc, last_rows = [], [], [], [0], []
    tables = np.zeros((len(chunks), max(len(c.sequence.blocks) for c in chunks)), np.int64)
    for i, chunk in enumerate(chunks):
        blocks, own = chunk.sequence.blocks, range(chunk.start, chunk.stop)
        tables[i, : len(blocks)] = blocks
        token_ids += chunk.sequence.token_ids[chunk.start : chunk.stop]
        indices += own
        slots += [blocks[index // BLOCK_SIZE] * BLOCK_SIZE + index % BLOCK_SIZE for index in own]
        key_ends += _key_ends(chunk)
        query_start_loc.append(len(indices))
        last_rows += [len(indices) - 1] * chunk.samples

    is_local = device.type == "cpu"

    def tensor(values: object) -> Tensor:
        made = torch.from_numpy(np.asarray(values, np.int64))
        return made if is_local else made.to(device)

    metadata = AttentionMetadata(
        slot_mapping=tensor(slots),
        key_starts=tensor([0] * len(slots)),
        key_ends=tensor(key_ends),
        query_start_loc=tensor(query_start_loc),
        block_tables=tensor(tables),
        max_query_len=max(chunk.stop - chunk.start for chunk in chunks),
        state_indices=tensor([chunk.states for chunk in chunks]) if chunks[0].states else None,
    )
    positions = _positions(chunks)
    ids = tensor(token_ids), tensor(indices), tensor(positions)
    return Batch(*ids, max(positions[0]), metadata, tensor(last_rows))


def _key_ends(chunk: ScheduledRequest) -> list[int]:
    ends = list(range(chunk.start + 1, chunk.stop + 1))
    for tile in chunk.tiles:
        if tile.is_bidirectional:
            for slot in tile.mm_positions[tile.rows(chunk.start, chunk.stop)]:
                ends[slot - chunk.start] = int(tile.mm_positions[-1]) + 1
    return ends


def _positions(chunks: list[ScheduledRequest]) -> list[list[int]]:
    """Text has one axis, which stands for as many as the batch's images have."""
    each = [chunk.sequence.prompt.positions_between(chunk.start, chunk.stop) for chunk in chunks]
    axes = range(max(map(len, each)))
    return [[position for own in each for position in own[axis % len(own)]] for axis in axes]
