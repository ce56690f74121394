"""Connects the tensor-parallel ranks, and sends a step's tensors from rank 0 to the others."""

import io
import os
import pickle
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def join_group(store: str, rank: int, size: int, device: torch.device) -> None:
    """Blocks until every rank has joined. They find each other through the file `store`."""
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):  # the ranks are on one machine
        os.environ.setdefault(name, "lo")
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, f"file://{store}", rank=rank, world_size=size)


def split_off_tensors(value: object) -> tuple[bytes, list[Tensor]]:
    """Pickles a value without its tensors, and returns those separately, to be broadcast."""
    tensors: list[Tensor] = []

    class Pickler(pickle.Pickler):
        def persistent_id(self, item: object) -> object:
            if not isinstance(item, Tensor):
                return None
            tensors.append(item.contiguous())
            return item.shape, item.dtype

    Pickler(buffer := io.BytesIO()).dump(value)
    return buffer.getvalue(), tensors


def receive_tensors(pickled: bytes, device: torch.device) -> Any:
    """Unpickles what `split_off_tensors` made, receiving each tensor from rank 0 in turn."""

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, description: Any) -> Tensor:
            dist.broadcast(
                tensor := torch.empty(description[0], dtype=description[1], device=device), 0
            )
            return tensor

    return Unpickler(io.BytesIO(pickled)).load()
