"""Divides memory between the weights, the working space and the KV cache, before any is used."""

from dataclasses import dataclass

import numpy as np
import torch

from foveal.config.settings import Settings
from foveal.engine.messages import Capacity
from foveal.errors import ConfigError
from foveal.kernels.reference import Kernels
from foveal.processors.base import Family, VisionFamily
from foveal.protocol.prompt import BLOCK_SIZE

_CPU_CACHE_BYTES = 2**30
_CPU_PREFIX_BYTES = 2**28
_GPU_STEP_PIXELS = 32 * 512 * 512
_SPARE_STATES = 16  # snapshots that outlast a full batch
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
    shape, on_gpu = family.model_config, kernels.device.type == "cuda"
    state_bytes = 0
    if shape.linear_attention:
        one_state = sum(half.nbytes for half in kernels.allocate_states(1, shape.linear_attention))
        state_bytes = shape.layer_types.count("linear_attention") * one_state
    usual_seqs, usual_tokens, max_pixels = (128, 8192, _GPU_STEP_PIXELS) if on_gpu else (32, 512, 0)
    if state_bytes:  # two for each answer, in a quarter of what the weights leave
        usual_seqs = max(1, min(usual_seqs, (available - weight_bytes) // (8 * state_bytes)))
    span = family.max_bidirectional_tokens if isinstance(family, VisionFamily) else 1
    max_seqs, max_tokens = _batch_limits(settings, usual_seqs, usual_tokens, span)
    num_states = 2 * max_seqs + _SPARE_STATES if state_bytes else 0

    itemsize = kernels.activation_dtype.itemsize
    per_token = (4 * shape.intermediate_size + 8 * shape.hidden_size) * itemsize
    per_answer = 8 * shape.vocab_size * torch.float32.itemsize  # the sampler's copies of the logits
    graph_sizes = [] if settings.enforce_eager else kernels.graph_sizes(max_seqs)
    # CUDA graphs share one step's buffers. A CPU's recordings keep every layer's.
    num_rows = max(graph_sizes, default=0) if on_gpu else sum(graph_sizes) * len(shape.layer_types)
    graph_bytes = len(graph_sizes) * len(shape.layer_types) * _BYTES_PER_GRAPH_LAYER * on_gpu
    parts = {"weights": weight_bytes}
    if isinstance(family, VisionFamily):
        parts["encoder peak"] = _tower_activations(settings, family, max_pixels) * itemsize
        parts["encoder cache"] = settings.encoder_cache_bytes
    parts["decoder peak"] = max_tokens * per_token + max_seqs * per_answer
    parts["graphs"] = graph_bytes + num_rows * per_token
    if num_states:
        parts["recurrent states"] = num_states * state_bytes

    one_block = kernels.allocate_cache(1, shape.num_kv_heads, shape.head_dim)
    num_cached_layers = len(shape.layer_types) - shape.layer_types.count("linear_attention")
    block_bytes = num_cached_layers * sum(half.nbytes for half in one_block)
    room = (available - sum(parts.values())) // block_bytes * BLOCK_SIZE
    if room < 2 * BLOCK_SIZE:
        remedy = "raise --gpu-memory-utilization" if on_gpu else "allow more memory"
        raise ConfigError(
            f"The model needs {_size(sum(parts.values()))} before any KV cache, and "
            f"{_size(available)} is available; {remedy}, lower --max-num-seqs or "
            "--max-image-tokens, or use a smaller model."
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
    usual = None
    if not (on_gpu or settings.kv_cache_tokens):  # a block takes no memory until it is written
        usual = max(-(-context // BLOCK_SIZE), _CPU_PREFIX_BYTES // block_bytes)
    capacity = Capacity(context, max_seqs, max_tokens, max_pixels, num_blocks, num_states, usual)
    return Budget(capacity, parts, available)


def _batch_limits(
    settings: Settings, usual_seqs: int, usual_tokens: int, span: int
) -> tuple[int, int]:
    """Most sequences and tokens in a step. An image's `span` has to fit beside all the streams."""
    seqs, tokens = settings.max_num_seqs, settings.max_num_batched_tokens
    least = span + (seqs or 1) - 1
    if tokens and tokens < least:
        raise ConfigError(
            f"--max-num-batched-tokens {tokens} cannot hold one image's {span} tokens, which this "
            f"model reads at once, beside the other answers; use --max-num-batched-tokens {least}."
        )
    seqs = seqs or min(usual_seqs, tokens - span + 1 if tokens else usual_seqs)
    return seqs, tokens or max(usual_tokens, span + seqs - 1)


def _tower_activations(settings: Settings, family: VisionFamily, max_pixels: int) -> int:
    vision = family.hf_config.vision_config
    width = getattr(vision, "embed_dim", vision.hidden_size)
    per_patch = 2 * getattr(vision, "intermediate_size", 4 * width) + 8 * width
    caps = (settings.max_image_tokens, settings.max_model_len, family.model_config.max_positions)
    num_pixels = max(max_pixels, family.max_tile_pixels(min(filter(None, caps))))
    return int(num_pixels // np.broadcast_to(vision.patch_size, 2).prod() * per_patch)
