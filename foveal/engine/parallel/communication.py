"""Connects the tensor-parallel ranks, and sends a step's tensors from rank 0 to the others."""

import os
from array import array

import torch
import torch.distributed as dist

from foveal.engine.runner.input_batch import NUM_SIZES, PackedBatch


def join_group(store: str, rank: int, size: int, device: torch.device) -> None:
    """Blocks until every rank has joined. They find each other through the file `store`."""
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):  # the ranks are on one machine
        os.environ.setdefault(name, "lo")
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, f"file://{store}", rank=rank, world_size=size)


def write_header(batch: PackedBatch) -> bytes:
    """Returns the sizes that another rank needs in order to receive a batch."""
    embeds_shape = (0, 0, 0) if batch.image_embeds is None else batch.image_embeds.shape
    return array(
        "q", [batch.max_position, *embeds_shape, *batch.sizes, *batch.query_lens]
    ).tobytes()


def empty_batch(header: bytes, embeds_dtype: torch.dtype, device: torch.device) -> PackedBatch:
    max_position, num_embeds, num_levels, hidden_size, *rest = array("q", header)
    sizes, query_lens, embeds = rest[:NUM_SIZES], rest[NUM_SIZES:], None
    if num_embeds:
        embeds = torch.empty(num_embeds, num_levels, hidden_size, dtype=embeds_dtype, device=device)
    values = torch.empty(sum(sizes), dtype=torch.int64, device=device)
    return PackedBatch(values, sizes, query_lens, max_position, embeds)


def broadcast(batch: PackedBatch) -> None:
    """Copies rank 0's batch into the others' empty ones, from device to device."""
    dist.broadcast(batch.values, 0)
    if batch.image_embeds is not None:
        dist.broadcast(batch.image_embeds, 0)
