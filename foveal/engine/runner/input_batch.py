"""Fills a step's columns from its scheduled requests."""

from array import array
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from foveal.config.cache import BLOCK_SIZE, CacheKind
from foveal.engine.runner.columns import CACHE_COLUMNS, PackedBatch
from foveal.engine.scheduling.outputs import ScheduledRequest
from foveal.engine.scheduling.sequence import Sequence
from foveal.protocol.prompt import Indices
from foveal.utils.lru import LruCache

Columns = dict[str, Indices]


class SampledTokens(NamedTuple):
    """The tokens of the step before, which are still on the device."""

    token_ids: Tensor
    sequences: list[Sequence]  # one for each of them


def pack_batch(
    requests: list[ScheduledRequest],
    encoder_cache: LruCache[Tensor],
    sampled: SampledTokens | None,
    device: torch.device,
) -> PackedBatch:
    chunks = _split_drafts(requests)
    query_lens = [chunk.stop - chunk.start for chunk in chunks]
    columns = _place_tokens(chunks, query_lens)

    if sampled and _follows_on(requests, sampled):  # as most steps on a GPU do
        columns = {"token_ids": np.zeros(len(requests), np.int64)} | columns
        batch = PackedBatch.of(columns, query_lens, None, device)
        batch.values[: len(requests)] = sampled.token_ids
        return batch

    columns |= _list_tokens(requests, sampled)
    image_embeds = _add_prompts(chunks, columns, encoder_cache)
    batch = PackedBatch.of(columns, query_lens, image_embeds, device)
    if sampled and "pending_rows" in columns:
        on_device = batch.split()
        token_ids = sampled.token_ids[on_device["sampled_rows"]].long()
        on_device["token_ids"][on_device["pending_rows"]] = token_ids
    return batch


def pack_drafter_batch(
    requests: list[ScheduledRequest], offset: int, device: torch.device
) -> PackedBatch:
    """Places one token of each request, `offset` after its last. The caller supplies their ids."""
    chunks = [
        ScheduledRequest(request.sequence, request.start + offset, request.stop + offset, True)
        for request in requests
    ]
    query_lens = [1] * len(chunks)
    columns = {"token_ids": np.zeros(len(chunks), np.int64)} | _place_tokens(chunks, query_lens)
    return PackedBatch.of(columns, query_lens, None, device)


def _split_drafts(requests: list[ScheduledRequest]) -> list[ScheduledRequest]:
    """Makes each draft token a chunk of its own with the same blocks, so that decode graphs fit."""
    if not any(request.draft for request in requests):
        return requests
    return [
        ScheduledRequest(request.sequence, index, index + 1, samples=True)
        for request in requests
        for index in range(request.start, request.stop + len(request.draft))
    ]


def _follows_on(requests: list[ScheduledRequest], sampled: SampledTokens) -> bool:
    """Says whether a step computes just the tokens that the step before has sampled."""
    is_same_batch = sampled.sequences == [request.sequence for request in requests]
    return is_same_batch and all(r.start == len(r.sequence.token_ids) for r in requests)


def _place_tokens(chunks: list[ScheduledRequest], query_lens: list[int]) -> Columns:
    """Returns the columns that say where each token is, as if all of them were text."""
    sequences = [chunk.sequence for chunk in chunks]
    indices = np.array([chunk.start for chunk in chunks], np.int64)
    shifts = np.array([sequence.position_shift for sequence in sequences], np.int64)
    start_loc = np.arange(len(chunks) + 1)
    owners = start_loc[:-1]  # each token's chunk
    if sum(query_lens) > len(chunks):
        owners = owners.repeat(query_lens)
        start_loc = np.cumsum([0, *query_lens])
        indices = np.arange(len(owners)) + (indices - start_loc[:-1])[owners]
        shifts = shifts[owners]

    columns = {
        "query_start_loc": start_loc,
        "token_indices": indices,
        "positions": (indices + shifts)[None],
        "key_starts": np.zeros(len(indices), np.int64),
        "key_ends": indices + 1,
    }
    if any(sequence.placed_lora for sequence in sequences):
        slots = [sequence.placed_lora.slot if sequence.placed_lora else 0 for sequence in sequences]
        columns["lora_slots"] = np.array(slots, np.int64)[owners]
    for kind in sequences[0].block_tables:
        tables_name, slots_name = CACHE_COLUMNS[kind]
        tables = _stack([sequence.block_tables[kind] for sequence in sequences])
        if kind is CacheKind.RECURRENT and tables.shape[1] > 2:
            tables = _pair_states(tables, chunks)
        columns[tables_name] = tables
        if slots_name:
            blocks = tables[owners, indices // BLOCK_SIZE]
            columns[slots_name] = blocks * BLOCK_SIZE + indices % BLOCK_SIZE
    return columns


def _stack(tables: "list[array[int]]") -> Indices:
    rows = [table.tobytes() for table in tables]
    width = max(map(len, rows))
    padded = b"".join([row.ljust(width, b"\0") for row in rows])
    return np.frombuffer(padded, np.int64).reshape(len(rows), -1)


def _pair_states(tables: Indices, chunks: list[ScheduledRequest]) -> Indices:
    """Gives each draft token the state of the token before it to read, and its own to write."""
    depths = np.array([chunk.start - chunk.sequence.num_computed for chunk in chunks])
    return np.take_along_axis(tables, np.stack([depths, depths + 1], 1), 1)


def _list_tokens(requests: list[ScheduledRequest], sampled: SampledTokens | None) -> Columns:
    """Returns the token ids. Any `pending_rows` have yet to be copied from the `sampled_rows`."""
    sources = {sequence: i for i, sequence in enumerate(sampled.sequences)} if sampled else {}
    token_ids: list[int] = []
    pending_rows = []
    sampled_rows = []
    for request in requests:
        sequence = request.sequence
        token_ids += sequence.token_ids[request.start : request.stop]
        if request.stop > len(sequence.token_ids):
            pending_rows.append(len(token_ids))
            sampled_rows.append(sources[sequence])
            token_ids.append(0)
        token_ids += request.draft

    columns = {"token_ids": np.array(token_ids, np.int64)}
    if pending_rows:
        columns["pending_rows"] = np.array(pending_rows, np.int64)
        columns["sampled_rows"] = np.array(sampled_rows, np.int64)
    return columns


def _add_prompts(
    chunks: list[ScheduledRequest], columns: Columns, encoder_cache: LruCache[Tensor]
) -> Tensor | None:
    """Changes the columns for what the prompts' images do, and returns the images' embeddings."""
    image_rows = []
    image_embeds = []
    for chunk, first_row in zip(chunks, columns["query_start_loc"].tolist(), strict=False):
        if chunk.start >= chunk.sequence.num_prompt_tokens:
            continue
        positions = chunk.sequence.prompt.positions_between(chunk.start, chunk.stop)
        if len(positions) > len(columns["positions"]):  # text has the same position on every axis
            columns["positions"] = columns["positions"].repeat(len(positions), 0)
        columns["positions"][:, first_row : first_row + chunk.stop - chunk.start] = positions
        for tile in chunk.tiles:
            part = tile.rows(chunk.start, chunk.stop)
            rows = tile.mm_positions[part] - chunk.start + first_row
            if len(rows):
                image_rows.append(rows)
                image_embeds.append(encoder_cache[tile.key][part])
            if tile.is_bidirectional:  # its tokens attend up to its end, not only to themselves
                columns["key_ends"][rows] = tile.mm_positions[-1] + 1
    if not image_rows:
        return None
    columns["image_rows"] = np.concatenate(image_rows).astype(np.int64)
    return torch.cat(image_embeds)
