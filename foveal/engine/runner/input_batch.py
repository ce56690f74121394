"""Packs a step's scheduled requests into the flat tensors that a model takes."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from foveal.config.cache import BLOCK_SIZE
from foveal.engine.scheduling.outputs import ScheduledRequest
from foveal.kernels.reference import AttentionMetadata
from foveal.models.interfaces import InputBatch
from foveal.utils.lru import LruCache


def build_batch(
    requests: list[ScheduledRequest], encoder_cache: LruCache[Tensor], device: torch.device
) -> InputBatch:
    """Builds a step's batch. It uses lists, as NumPy is slower on CPU caches gone cold."""
    indices: list[int] = []
    token_ids, slots, key_ends, query_start_loc, logits_indices = [], [], [], [0], []
    tables = np.zeros((len(requests), max(len(r.sequence.blocks) for r in requests)), np.int64)
    for i, request in enumerate(requests):
        blocks, span = request.sequence.blocks, range(request.start, request.stop)
        tables[i, : len(blocks)] = blocks
        token_ids += request.sequence.token_ids[request.start : request.stop]
        indices += span
        slots += [blocks[index // BLOCK_SIZE] * BLOCK_SIZE + index % BLOCK_SIZE for index in span]
        key_ends += _key_ends(request)
        query_start_loc.append(len(indices))
        logits_indices += [len(indices) - 1] * request.samples

    on_cpu = device.type == "cpu"

    def tensor(values: object) -> Tensor:
        host = torch.from_numpy(np.asarray(values, np.int64))
        return host if on_cpu else host.to(device)

    states = [request.state_indices for request in requests]
    metadata = AttentionMetadata(
        slot_mapping=tensor(slots),
        key_starts=tensor([0] * len(slots)),
        key_ends=tensor(key_ends),
        query_start_loc=tensor(query_start_loc),
        block_tables=tensor(tables),
        max_query_len=max(request.stop - request.start for request in requests),
        state_indices=tensor(states) if states[0] else None,
    )
    positions = _positions(requests)
    batch = InputBatch(
        token_ids=tensor(token_ids),
        token_indices=tensor(indices),
        positions=tensor(positions),
        max_position=max(positions[0]),
        metadata=metadata,
        logits_indices=tensor(logits_indices),
    )
    return _with_images(batch, requests, encoder_cache)


def dummy_batch(query_lens: list[int], table_width: int, device: torch.device) -> InputBatch:
    """Returns a batch of padding, whose tokens write to no cache and read only its first slot."""
    num_seqs, num_tokens = len(query_lens), sum(query_lens)

    def full(value: int, *shape: int) -> Tensor:
        return torch.full(shape, value, dtype=torch.int64, device=device)

    query_start_loc = torch.tensor([0, *query_lens], device=device).cumsum(0)
    metadata = AttentionMetadata(
        slot_mapping=full(-1, num_tokens),
        key_starts=full(0, num_tokens),
        key_ends=full(1, num_tokens),
        query_start_loc=query_start_loc,
        block_tables=full(0, num_seqs, table_width),
        max_query_len=max(query_lens),
        state_indices=full(-1, num_seqs, 2),
    )
    zeros = full(0, num_tokens)
    return InputBatch(zeros, zeros, zeros[None], 0, metadata, query_start_loc[1:] - 1)


def _key_ends(request: ScheduledRequest) -> list[int]:
    """A token attends up to itself, or to the end of its tile if that is bidirectional."""
    ends = list(range(request.start + 1, request.stop + 1))
    for tile in request.tiles:
        if tile.is_bidirectional:
            for index in tile.mm_positions[tile.rows(request.start, request.stop)]:
                ends[index - request.start] = int(tile.mm_positions[-1]) + 1
    return ends


def _positions(requests: list[ScheduledRequest]) -> list[list[int]]:
    """Returns [axes][tokens]. A text prompt's one axis is repeated to match the others' axes."""
    each = [r.sequence.prompt.positions_between(r.start, r.stop) for r in requests]
    axes = range(max(map(len, each)))
    return [[position for own in each for position in own[axis % len(own)]] for axis in axes]


def _with_images(
    batch: InputBatch, requests: list[ScheduledRequest], encoder_cache: LruCache[Tensor]
) -> InputBatch:
    """Adds the rows that hold placeholders, and their embeddings."""
    first_row, rows, embeds = 0, [], []
    for request in requests:
        for tile in request.tiles:
            span = tile.rows(request.start, request.stop)
            rows.append(torch.from_numpy(tile.mm_positions[span] - request.start + first_row))
            embeds.append(encoder_cache[tile.key][span])
        first_row += request.stop - request.start
    if not rows:
        return batch
    image_rows = torch.cat(rows).to(batch.token_ids.device)
    return replace(batch, image_rows=image_rows, image_embeds=torch.cat(embeds))
