"""What every rank does: load its share, join the group, and sum its layers' results with theirs."""

import io
import os
import pickle
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from foveal.config.checkpoint import Checkpoint
from foveal.config.settings import Settings
from foveal.engine.runner import platform
from foveal.engine.startup import Loader
from foveal.errors import ConfigError
from foveal.models.decoder import Decoder
from foveal.models.sharding import Shard, ShardedWeights
from foveal.models.weights import open_weights, outline
from foveal.processors.registry import open_family


def plan_rank(settings: Settings, checkpoint: Checkpoint, rank: int) -> Loader:
    if sys.platform != "linux":
        raise ConfigError("--tensor-parallel-size needs Linux; leave it out.")
    family, size = open_family(checkpoint), settings.tensor_parallel_size
    share, whole = (
        Shard(family.model_config, rank, size),
        open_weights(family, settings.load_format),
    )
    weights = ShardedWeights(whole, share, outline(family, whole.dtype))
    family.model_config, device = share.shape, platform.choose_device(settings.device)
    if device.type == "cpu":
        torch.set_num_threads(max(1, torch.get_num_threads() // size))
    elif (most := torch.cuda.device_count() - device.index) < size:
        raise ConfigError(
            f"--tensor-parallel-size {size} needs as many GPUs, and torch sees {most} from "
            f"{device} on; use a size from 1 to {most}."
        )
    else:
        device = torch.device("cuda", device.index + rank)
    # A recording on the CPU would leave the sums out, and none has been tried with NCCL.
    return Loader(replace(settings, device=str(device), enforce_eager=True), family, weights)


def join(store: str, rank: int, size: int, decoder: Decoder) -> None:
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):  # the ranks are on one machine
        os.environ.setdefault(name, "lo")
    backend = "nccl" if decoder.kernels.device.type == "cuda" else "gloo"
    dist.init_process_group(backend, f"file://{store}", rank=rank, world_size=size)
    for layer in decoder.layers:
        layer.mix, layer.down = _summed(layer.mix), _summed(layer.down)


def _summed(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def call(*args: Any) -> Tensor:
        dist.all_reduce(result := function(*args))
        return result

    return call


def split_off_tensors(value: object) -> tuple[bytes, list[Tensor]]:
    """A pickle for `with_tensors`, and the tensors that it leaves to be broadcast."""
    tensors: list[Tensor] = []

    class Pickler(pickle.Pickler):
        def persistent_id(self, item: object) -> object:
            if not isinstance(item, Tensor):
                return None
            tensors.append(item.contiguous())
            return item.shape, item.dtype

    Pickler(buffer := io.BytesIO()).dump(value)
    return buffer.getvalue(), tensors


def with_tensors(pickled: bytes, device: torch.device) -> Any:
    """Receives them from rank 0, in their order."""

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, stated: Any) -> Tensor:
            dist.broadcast(tensor := torch.empty(stated[0], dtype=stated[1], device=device), 0)
            return tensor

    return Unpickler(io.BytesIO(pickled)).load()
