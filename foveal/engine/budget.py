"""Divides memory between the weights, the working space and the KV cache, before any is used."""

from dataclasses import dataclass

import torch

from foveal.engine.decoder import Shape
from foveal.engine.messages import Capacity
from foveal.errors import ConfigError
from foveal.kernels.reference import Kernels
from foveal.processors.family import Family
from foveal.prompt import BLOCK_SIZE
from foveal.settings import Settings

_CPU_CACHE_BYTES = 2**30
_BYTES_PER_GRAPH_LAYER = 2**18  # a rough allowance for the driver's record of one layer's launches


def _size(num_bytes: float) -> str:
    return f"{num_bytes / 2**30:.1f} GiB" if num_bytes >= 2**30 else f"{num_bytes / 2**20:.0f} MiB"


@dataclass(frozen=True)
class Budget:
    capacity: Capacity
    parts: dict[str, int]  # bytes
    available: int

    def __str__(self) -> str:
        parts = ", ".join(f"{name} {_size(size)}" for name, size in self.parts.items())
        return (
            f"Memory: {parts}, of {_size(self.available)} available\n"
            f"Room for {self.capacity.num_blocks * BLOCK_SIZE:,} tokens in all, "
            f"{self.capacity.max_model_len:,} in a request, "
            f"{self.capacity.max_num_seqs} answers at once"
        )


def plan_budget(
    settings: Settings,
    family: Family,
    kernels: Kernels,
    weight_bytes: int,
    available: int,
) -> Budget:
    """Peaks are estimated from the shapes, so a plan that cannot work fails before weights load."""
    shape, on_gpu = Shape.of(family.config), kernels.device.type == "cuda"
    usual_seqs, usual_tokens, max_tiles = (128, 8192, 32) if on_gpu else (32, 512, 1)
    max_seqs = settings.max_num_seqs or min(
        usual_seqs, settings.max_num_batched_tokens or usual_seqs
    )
    max_tokens = settings.max_num_batched_tokens or max(usual_tokens, max_seqs)

    itemsize, vision = kernels.activation_dtype.itemsize, family.config.vision_config
    per_patch = (2 * vision.intermediate_size + 8 * vision.hidden_size) * itemsize
    per_token = (4 * shape.intermediate_size + 8 * shape.hidden_size) * itemsize
    per_answer = 8 * shape.vocab_size * torch.float32.itemsize  # the sampler's copies of the logits
    graph_sizes = [] if settings.enforce_eager else kernels.graph_sizes(max_seqs)
    # CUDA graphs share one step's buffers. A CPU's recordings keep every layer's.
    num_rows = max(graph_sizes, default=0) if on_gpu else sum(graph_sizes) * shape.num_layers
    graph_bytes = len(graph_sizes) * shape.num_layers * _BYTES_PER_GRAPH_LAYER * on_gpu
    parts = {
        "weights": weight_bytes,
        "encoder peak": max_tiles * family.max_patches * per_patch,
        "encoder cache": settings.encoder_cache_bytes,
        "decoder peak": max_tokens * per_token + max_seqs * per_answer,
        "graphs": graph_bytes + num_rows * per_token,
    }

    one_block = kernels.allocate_cache(1, shape.num_kv_heads, shape.head_dim)
    block_bytes = shape.num_layers * sum(half.nbytes for half in one_block)
    room = (available - sum(parts.values())) // block_bytes * BLOCK_SIZE
    if room < 2 * BLOCK_SIZE:
        cure = "raise --gpu-memory-utilization" if on_gpu else "allow more memory"
        raise ConfigError(
            f"The model needs {_size(sum(parts.values()))} before any KV cache, and "
            f"{_size(available)} is available; {cure}, lower --encoder-cache-bytes or use a "
            "smaller model."
        )
    for name, asked in [
        ("--kv-cache-tokens", settings.kv_cache_tokens),
        ("--max-model-len", settings.max_model_len),
    ]:
        if asked and asked > room:
            raise ConfigError(
                f"{name} {asked} needs a KV cache of {_size(asked * block_bytes / BLOCK_SIZE)}, "
                f"more than is left beside the model; use {name} {room * 9 // 10} or less."
            )

    context = settings.max_model_len or shape.max_positions
    if settings.kv_cache_tokens:
        cache_tokens = settings.kv_cache_tokens
    elif on_gpu:
        cache_tokens = room
    else:  # the rest of a CPU's memory also holds the requests, and other programs
        wanted = max(context, _CPU_CACHE_BYTES // block_bytes * BLOCK_SIZE)
        cache_tokens = max(min(wanted, room // 2), settings.max_model_len or 0)
    context = min(context, cache_tokens)
    num_blocks = -(-cache_tokens // BLOCK_SIZE)
    parts["KV cache"] = num_blocks * block_bytes
    return Budget(Capacity(context, max_seqs, max_tokens, max_tiles, num_blocks), parts, available)
