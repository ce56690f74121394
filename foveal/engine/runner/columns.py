"""Names the integers that a step sends to its device, and packs them into one tensor.

One copy then takes them to a GPU, or to another rank. Packing, graphs and ranks all read COLUMNS.
"""

import math
from collections.abc import Mapping
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from foveal.config.cache import CacheKind
from foveal.kernels.reference import AttentionMetadata
from foveal.kernels.segments import Segments
from foveal.kernels.transfer import upload
from foveal.models.interfaces import InputBatch
from foveal.protocol.prompt import Indices

Dimension = Literal["tokens", "sequences", "blocks", "axes"] | int


class Column(NamedTuple):
    """One field of an InputBatch or of its AttentionMetadata, under the same name."""

    owner: type
    shape: tuple[Dimension, ...]
    # What a row holds that only pads a batch, so that it writes no cache and reads no key.
    # None if such a row is never read.
    padding: int | None


COLUMNS = {
    "token_ids": Column(InputBatch, ("tokens",), 0),
    "token_indices": Column(InputBatch, ("tokens",), 0),
    "positions": Column(InputBatch, ("axes", "tokens"), 0),
    "lora_slots": Column(InputBatch, ("tokens",), 0),
    "key_starts": Column(AttentionMetadata, ("tokens",), 0),
    "key_ends": Column(AttentionMetadata, ("tokens",), 0),
    "slot_mapping": Column(AttentionMetadata, ("tokens",), -1),
    "block_tables": Column(AttentionMetadata, ("sequences", "blocks"), None),
    "window_slot_mapping": Column(AttentionMetadata, ("tokens",), -1),
    "window_block_tables": Column(AttentionMetadata, ("sequences", "blocks"), None),
    "state_indices": Column(AttentionMetadata, ("sequences", 2), -1),
}
METADATA_COLUMNS = [name for name, column in COLUMNS.items() if column.owner is AttentionMetadata]
_BATCH_COLUMNS = [name for name, column in COLUMNS.items() if column.owner is InputBatch]
# The columns of each cache group: its block tables, and each token's slot if it has any.
CACHE_COLUMNS: dict[CacheKind, tuple[str, str | None]] = {
    CacheKind.FULL: ("block_tables", "slot_mapping"),
    CacheKind.WINDOW: ("window_block_tables", "window_slot_mapping"),
    CacheKind.RECURRENT: ("state_indices", None),
}

# Each column starts at a multiple of 16 bytes, or Triton would compile its kernels again.
_GAP = np.zeros(1, np.int64)


class BatchLayout(NamedTuple):
    """All that the host has to know of a batch. Another rank needs it to receive the batch."""

    shapes: dict[str, tuple[int, ...]]  # of the columns that it has, in their order
    query_lens: list[int]
    max_position: int
    embeds_shape: tuple[int, ...] | None

    @property
    def sizes(self) -> list[int]:
        """The size of each column, and of the gap after it."""
        sizes = []
        for shape in self.shapes.values():
            size = math.prod(shape)
            sizes += [size, size % 2]
        return sizes


class PackedBatch(NamedTuple):
    """A step's input on its device.

    Beside COLUMNS it has `query_start_loc`, and `image_rows` if it has images.
    """

    layout: BatchLayout
    values: Tensor  # the columns, end to end
    image_embeds: Tensor | None

    @classmethod
    def of(
        cls,
        columns: Mapping[str, Indices],
        query_lens: list[int],
        image_embeds: Tensor | None,
        device: torch.device,
    ) -> "PackedBatch":
        parts = []
        for values in columns.values():
            parts.append(values)
            if values.size % 2:
                parts.append(_GAP)
        layout = BatchLayout(
            shapes={name: values.shape for name, values in columns.items()},
            query_lens=query_lens,
            max_position=int(columns["positions"][0].max()),
            embeds_shape=None if image_embeds is None else tuple(image_embeds.shape),
        )
        return cls(layout, upload(np.concatenate(parts, None), device), image_embeds)

    @classmethod
    def empty(
        cls, layout: BatchLayout, embeds_dtype: torch.dtype, device: torch.device
    ) -> "PackedBatch":
        image_embeds = None
        if layout.embeds_shape:
            image_embeds = torch.empty(layout.embeds_shape, dtype=embeds_dtype, device=device)
        values = torch.empty(sum(layout.sizes), dtype=torch.int64, device=device)
        return cls(layout, values, image_embeds)

    def split(self) -> dict[str, Tensor]:
        """Returns a view of each column."""
        parts = self.values.split_with_sizes(self.layout.sizes)[::2]
        return {
            name: part.view(shape) if len(shape) > 1 else part
            for (name, shape), part in zip(self.layout.shapes.items(), parts, strict=True)
        }

    def unpack(self) -> InputBatch:
        columns = self.split()
        queries = Segments(self.layout.query_lens, columns["query_start_loc"])
        return _assemble(columns, queries, self.layout.max_position, self.image_embeds)


def dummy_batch(query_lens: list[int], table_width: int, device: torch.device) -> InputBatch:
    """Returns a batch of padding, whose tokens write to no cache and read only its first slot."""
    sizes: dict[Dimension, int] = {
        "tokens": sum(query_lens),
        "sequences": len(query_lens),
        "blocks": table_width,
        "axes": 1,
    }
    columns = {}
    for name, column in COLUMNS.items():
        shape = [size if isinstance(size, int) else sizes[size] for size in column.shape]
        columns[name] = torch.full(shape, column.padding or 0, dtype=torch.int64, device=device)
    columns["key_ends"].fill_(1)
    return _assemble(columns, Segments.of(query_lens, device), max_position=0, image_embeds=None)


def _assemble(
    columns: Mapping[str, Tensor],
    queries: Segments,
    max_position: int,
    image_embeds: Tensor | None,
) -> InputBatch:
    metadata = {name: columns[name] for name in METADATA_COLUMNS if name in columns}
    return InputBatch(
        **{name: columns[name] for name in _BATCH_COLUMNS if name in columns},
        max_position=max_position,
        metadata=AttentionMetadata(queries=queries, **metadata),
        image_rows=columns.get("image_rows"),
        image_embeds=image_embeds,
    )
