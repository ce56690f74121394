"""Packs a step's indices into one tensor, so that one copy takes them to a GPU or another rank."""

from array import array
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import count
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from foveal.config.cache import BLOCK_SIZE
from foveal.engine.scheduling.outputs import ScheduledRequest
from foveal.engine.scheduling.sequence import Sequence
from foveal.kernels.reference import AttentionMetadata
from foveal.kernels.segments import Segments
from foveal.kernels.transfer import upload
from foveal.models.interfaces import InputBatch
from foveal.protocol.prompt import Indices
from foveal.utils.lru import LruCache


class Sampled(NamedTuple):
    """The tokens of the step before, which are still on the device."""

    results: Tensor  # the sampler's
    sequences: list[Sequence]  # one for each of its rows


NUM_SIZES = 2 * 14  # of the columns that `pack_batch` joins, and of the gaps after them
_GAP = np.zeros(1, np.int64)


class PackedBatch(NamedTuple):
    values: Tensor  # the columns, end to end
    sizes: list[int]  # of each column, and of the gap after it
    query_lens: list[int]
    max_position: int
    image_embeds: Tensor | None

    def unpack(self) -> InputBatch:
        parts = self.values.split_with_sizes(self.sizes)[::2]
        ids, indices, positions, slots, starts, ends, start_loc, tables, states, *rest = parts
        window_slots, window_tables, image_rows = rest[:3]
        metadata = AttentionMetadata(
            *(slots, starts, ends, Segments(self.query_lens, start_loc)),
            block_tables=tables.view(len(self.query_lens), -1),
            state_indices=states.view(-1, 2) if len(states) else None,
            window_slot_mapping=window_slots if len(window_slots) else None,
            window_block_tables=window_tables.view(len(self.query_lens), -1)
            if len(window_slots)
            else None,
        )
        return InputBatch(
            *(ids, indices, positions.view(-1, len(ids)), self.max_position, metadata),
            image_rows=None if self.image_embeds is None else image_rows,
            image_embeds=self.image_embeds,
        )


def pack_batch(
    requests: list[ScheduledRequest],
    encoder_cache: LruCache[Tensor],
    sampled: Sampled | None,
    device: torch.device,
    token_ids: list[int] | None = None,
) -> PackedBatch:
    """`token_ids` replaces the sequences' own tokens, in a step that only decodes."""
    if any(map(attrgetter("draft"), requests)):
        return _pack_drafts(requests, encoder_cache, device)
    sequences = [request.sequence for request in requests]
    states = [r.state_indices for r in requests] if requests[0].state_indices else ()
    query_lens = [request.stop - request.start for request in requests]
    indices = np.fromiter([request.start for request in requests], np.int64)
    shifts = np.fromiter([sequence.position_shift for sequence in sequences], np.int64)
    start_loc = np.arange(len(requests) + 1)
    owners = start_loc[:-1]
    if not (is_decode := sum(query_lens) == len(requests)):
        owners, start_loc = owners.repeat(query_lens), np.cumsum([0, *query_lens])
        indices = np.arange(len(owners)) + (indices - start_loc[:-1])[owners]
        shifts = shifts[owners]
    slots, tables = _page([sequence.blocks for sequence in sequences], owners, indices)
    window_paging: tuple[Any, Any] = (), ()
    if sequences[0].window_blocks:
        window_paging = _page([sequence.window_blocks for sequence in sequences], owners, indices)
    rows = _Rows((indices + shifts)[None], indices + 1)

    zeros = np.zeros(len(indices), np.int64)
    ids: Indices | list[int]
    # In most steps, the sequences of the step before each compute the token that it sampled.
    is_same_batch = sampled is not None and sampled.sequences == sequences
    if is_steady := is_same_batch and is_decode and all(map(attrgetter("samples"), requests)):
        ids = zeros
    elif token_ids:
        ids = token_ids
    else:
        ids = rows.token_ids
        sources = dict(zip(sampled.sequences, count())) if sampled else {}
        for request in requests:
            rows.add(request, sources, encoder_cache)

    values, sizes = _join(
        [
            *(ids, indices, rows.positions, slots, zeros, rows.key_ends, start_loc, tables, states),
            *(*window_paging, rows.image_rows, rows.pending_rows, rows.sampled_rows),
        ],
        device,
    )
    if sampled and is_steady:
        values[: len(indices)] = sampled.results[:, 0]
    elif sampled and rows.pending_rows:
        uploaded_ids, *_, pending_rows, sampled_rows = values.split_with_sizes(sizes)[::2]
        uploaded_ids[pending_rows] = sampled.results[sampled_rows, 0].long()
    embeds = torch.cat(rows.image_embeds) if rows.image_rows else None
    return PackedBatch(values, sizes, query_lens, int(rows.positions[0].max()), embeds)


def _pack_drafts(
    requests: list[ScheduledRequest], encoder_cache: LruCache[Tensor], device: torch.device
) -> PackedBatch:
    """Makes each draft token a sequence of its own with the same blocks, so that graphs fit."""
    rows, token_ids = [], []
    for request in requests:
        sequence, start, draft = request.sequence, request.start, request.draft
        token_ids += [sequence.token_ids[start], *draft]
        rows += [
            ScheduledRequest(sequence, start + i, start + i + 1, True)
            for i in range(1 + len(draft))
        ]
    return pack_batch(rows, encoder_cache, None, device, token_ids)


def dummy_batch(query_lens: list[int], table_width: int, device: torch.device) -> InputBatch:
    """Returns a batch of padding, whose tokens write to no cache and read only its first slot."""
    num_seqs, num_tokens = len(query_lens), sum(query_lens)

    def full(value: int, *shape: int) -> Tensor:
        return torch.full(shape, value, dtype=torch.int64, device=device)

    metadata = AttentionMetadata(
        slot_mapping=full(-1, num_tokens),
        key_starts=full(0, num_tokens),
        key_ends=full(1, num_tokens),
        queries=Segments.of(query_lens, device),
        block_tables=full(0, num_seqs, table_width),
        state_indices=full(-1, num_seqs, 2),
        window_slot_mapping=full(-1, num_tokens),
        window_block_tables=full(0, num_seqs, table_width),
    )
    zeros = full(0, num_tokens)
    return InputBatch(zeros, zeros, zeros[None], 0, metadata)


@dataclass
class _Rows:
    """Collects the rows' tokens, and what a prompt's images change about them."""

    positions: Indices  # [axes, rows]
    key_ends: Indices
    token_ids: list[int] = field(default_factory=list)
    pending_rows: list[int] = field(default_factory=list)  # whose tokens are still on the device
    sampled_rows: list[int] = field(default_factory=list)  # and where in `Sampled` those are
    image_rows: list[int] = field(default_factory=list)
    image_embeds: list[Tensor] = field(default_factory=list)

    def add(
        self,
        request: ScheduledRequest,
        sampled_rows: Mapping[Sequence, int],
        encoder_cache: LruCache[Tensor],
    ) -> None:
        sequence, start, stop = request.sequence, request.start, request.stop
        first_row = len(self.token_ids)
        self.token_ids += sequence.token_ids[start:stop]
        if stop > len(sequence.token_ids):
            self.pending_rows.append(len(self.token_ids))
            self.sampled_rows.append(sampled_rows[sequence])
            self.token_ids.append(0)
        if start >= sequence.num_prompt_tokens:
            return
        positions = sequence.prompt.positions_between(start, stop)
        if len(positions) > len(self.positions):  # text has the same position on every axis
            self.positions = self.positions.repeat(len(positions), 0)
        self.positions[:, first_row : first_row + stop - start] = positions
        for tile in request.tiles:
            part = tile.rows(start, stop)
            rows = tile.mm_positions[part] - start + first_row
            self.image_rows += rows.tolist()
            self.image_embeds.append(encoder_cache[tile.key][part])
            if tile.is_bidirectional:  # its tokens attend up to its end, not only to themselves
                self.key_ends[rows] = tile.mm_positions[-1] + 1


def _page(blocks: "list[array[int]]", owners: Indices, indices: Indices) -> tuple[Indices, Indices]:
    """Returns each token's slot, and the sequences' blocks as one table."""
    rows = [own.tobytes() for own in blocks]
    width = max(map(len, rows))
    padded = b"".join([row.ljust(width, b"\0") for row in rows])
    tables = np.frombuffer(padded, np.int64).reshape(len(rows), -1)
    return tables[owners, indices // BLOCK_SIZE] * BLOCK_SIZE + indices % BLOCK_SIZE, tables


def _join(columns: list[Any], device: torch.device) -> tuple[Tensor, list[int]]:
    """Starts each column at a multiple of 16 bytes, or Triton would compile its kernels again."""
    parts: list[Indices] = []
    sizes: list[int] = []
    for column in columns:
        size = 0
        if len(column):
            size = (values := np.asarray(column, np.int64)).size
            parts += (values, _GAP) if size % 2 else (values,)
        sizes += size, size % 2
    return upload(np.concatenate(parts, None), device), sizes
