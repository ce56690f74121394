"""Connects the tensor-parallel ranks, and sends a step's tensors from rank 0 to the others."""

import os

import torch
import torch.distributed as dist

from foveal.engine.runner.columns import PackedBatch


def join_group(store: str, rank: int, size: int, device: torch.device) -> None:
    """Blocks until every rank has joined. They find each other through the file `store`."""
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):  # the ranks are on one machine
        os.environ.setdefault(name, "lo")
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, f"file://{store}", rank=rank, world_size=size)
    # NCCL opens a link between two ranks at its first use, which should not be a request's.
    greeting = torch.zeros(1, device=device)
    if rank:
        dist.send(greeting, 0)
    else:
        for other in range(1, size):
            dist.recv(greeting, other)


def allocate_like(
    layouts: list[tuple[torch.Size, torch.dtype]], device: torch.device
) -> list[torch.Tensor]:
    return [torch.empty(shape, dtype=dtype, device=device) for shape, dtype in layouts]


def broadcast(batch: PackedBatch) -> None:
    """Copies rank 0's batch into the others' empty ones, from device to device."""
    dist.broadcast(batch.values, 0)
    if batch.image_embeds is not None:
        dist.broadcast(batch.image_embeds, 0)
