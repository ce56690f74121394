"""Divides a device's memory between the weights, the activations and the caches."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from foveal.config.cache import BLOCK_SIZE, AttentionSpec, CacheConfig, CacheSpec
from foveal.config.scheduler import SchedulerConfig
from foveal.config.settings import Settings
from foveal.errors import ConfigError
from foveal.kernels.reference import Kernels
from foveal.models.interfaces import LayerCache, ModelLoader

_CPU_CACHE_BYTES = 2**30
_CPU_PREFIX_BYTES = 2**28
_GPU_STEP_PIXELS = 32 * 512 * 512
_SPARE_STATES = 16  # so that some snapshots survive a full batch
_BYTES_PER_GRAPH_LAYER = 2**18  # a rough allowance for the driver's record of one layer's launches


@dataclass
class MemoryBudget:
    """What everything but the KV cache needs. It starts as an estimate, which profiling raises."""

    available: int
    parts: dict[str, int]  # bytes, by the name that the log shows
    block_bytes: int  # of one block in every attention layer
    num_states: int
    max_positions: int
    on_gpu: bool

    def raise_to(self, part: str, measured: int) -> None:
        """Keeps the larger of estimate and measurement, as one step understates fragmentation."""
        self.parts[part] = max(self.parts[part], measured)

    def describe(self, limits: SchedulerConfig, config: CacheConfig) -> str:
        parts = self.parts | {"KV cache": config.num_blocks * self.block_bytes}
        listed = ", ".join(f"{name} {_size(size)}" for name, size in parts.items())
        return (
            f"Memory: {listed}, of {_size(self.available)} available\n"
            f"Room for {config.num_blocks * BLOCK_SIZE:,} tokens in all, "
            f"{config.max_model_len:,} in a request, {limits.max_num_seqs} answers at once"
        )


def allocate_caches(
    kernels: Kernels, specs: Sequence[CacheSpec], num_blocks: int, num_states: int
) -> list[LayerCache]:
    return [
        kernels.allocate_kv_cache(spec, num_blocks)
        if isinstance(spec, AttentionSpec)
        else kernels.allocate_states(spec, num_states)
        for spec in specs
    ]


def estimate(
    settings: Settings, model: ModelLoader, kernels: Kernels, available: int
) -> tuple[SchedulerConfig, MemoryBudget]:
    """Chooses the limits on a step, and estimates its memory from the model's sizes alone."""
    config, on_gpu = model.config, kernels.device.type == "cuda"
    specs, weight_bytes = config.cache_specs, model.estimate_weight_bytes(kernels)
    block_bytes = _count_bytes(allocate_caches(kernels, specs, num_blocks=1, num_states=0))
    state_bytes = _count_bytes(allocate_caches(kernels, specs, num_blocks=0, num_states=1))

    usual = SchedulerConfig(128, 8192, _GPU_STEP_PIXELS) if on_gpu else SchedulerConfig(32, 512, 0)
    usual_seqs = usual.max_num_seqs
    if state_bytes:  # each sequence has two states, and all get a quarter of what the weights leave
        usual_seqs = max(1, min(usual_seqs, (available - weight_bytes) // (8 * state_bytes)))
    max_seqs, max_tokens = _batch_limits(
        settings, usual_seqs, usual.max_num_batched_tokens, model.max_bidirectional_tokens
    )
    limits = SchedulerConfig(
        max_seqs,
        max_tokens,
        usual.max_num_pixels,
        settings.tensor_parallel_size,
        model.max_bidirectional_tokens,
    )

    itemsize, parts = kernels.activation_dtype.itemsize, {"weights": weight_bytes}
    if model.has_encoder:
        caps = (settings.max_image_tokens, settings.max_model_len, config.max_positions)
        peak = model.estimate_encoder_activations(limits.max_num_pixels, min(filter(None, caps)))
        parts |= {"encoder peak": peak * itemsize, "encoder cache": settings.encoder_cache_bytes}
    per_token = model.estimate_token_activations() * itemsize
    per_seq = 8 * config.vocab_size * torch.float32.itemsize  # the sampler's copies of the logits
    parts["decoder peak"] = max_tokens * per_token + max_seqs * per_seq
    sizes = [] if settings.enforce_eager else kernels.graph_sizes(max_seqs)
    if on_gpu:  # CUDA graphs share one step's buffers
        launches = len(sizes) * len(specs) * _BYTES_PER_GRAPH_LAYER
        parts["graphs"] = launches + max(sizes, default=0) * per_token
    else:  # each CPU graph keeps the buffers of every layer
        parts["graphs"] = sum(sizes) * len(specs) * per_token
    num_states = 2 * max_seqs + _SPARE_STATES if state_bytes else 0
    if num_states:
        parts["recurrent states"] = num_states * state_bytes
    budget = MemoryBudget(available, parts, block_bytes, num_states, config.max_positions, on_gpu)
    return limits, budget


def size_caches(settings: Settings, budget: MemoryBudget) -> CacheConfig:
    """Sizes the KV cache from what the budget leaves. Raises ConfigError if that is too little."""
    block_bytes, needed = budget.block_bytes, sum(budget.parts.values())
    room = (budget.available - needed) // block_bytes * BLOCK_SIZE  # in tokens
    if room < 2 * BLOCK_SIZE:
        remedy = "raise --gpu-memory-utilization" if budget.on_gpu else "allow more memory"
        raise ConfigError(
            f"The model needs {_size(needed)} before any KV cache, and {_size(budget.available)} "
            f"is available; {remedy}, lower --max-num-seqs or --max-image-tokens, or use a smaller "
            "model."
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

    context = settings.max_model_len or budget.max_positions
    if settings.kv_cache_tokens:
        num_tokens = settings.kv_cache_tokens
    elif budget.on_gpu:
        num_tokens = room
    else:  # a CPU's memory also holds the requests, and other programs
        wanted = max(context, _CPU_CACHE_BYTES // block_bytes * BLOCK_SIZE)
        num_tokens = max(min(wanted, room // 2), settings.max_model_len or 0)
    context, num_usual_blocks = min(context, num_tokens), None
    if not (budget.on_gpu or settings.kv_cache_tokens):  # an unwritten block takes no memory
        num_usual_blocks = max(-(-context // BLOCK_SIZE), _CPU_PREFIX_BYTES // block_bytes)
    return CacheConfig(context, -(-num_tokens // BLOCK_SIZE), budget.num_states, num_usual_blocks)


def _batch_limits(
    settings: Settings, usual_seqs: int, usual_tokens: int, span: int
) -> tuple[int, int]:
    """Returns the most sequences and tokens in a step.

    A bidirectional `span` of image tokens has to fit beside one token of every other sequence.
    """
    seqs, tokens = settings.max_num_seqs, settings.max_num_batched_tokens
    least = span + (seqs or 1) - 1
    if tokens and tokens < least:
        raise ConfigError(
            f"--max-num-batched-tokens {tokens} is too small: this model computes an image's "
            f"{span} tokens in one step, beside the other answers; use --max-num-batched-tokens "
            f"{least}."
        )
    seqs = seqs or min(usual_seqs, tokens - span + 1 if tokens else usual_seqs)
    return seqs, tokens or max(usual_tokens, span + seqs - 1)


def _count_bytes(caches: list[LayerCache]) -> int:
    return sum(tensor.nbytes for cache in caches for tensor in cache)


def _size(num_bytes: float) -> str:
    return f"{num_bytes / 2**30:.1f} GiB" if num_bytes >= 2**30 else f"{num_bytes / 2**20:.0f} MiB"
