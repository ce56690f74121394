"""Divides a device's memory between the weights, the activations and the caches."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import torch

from foveal.config.cache import (
    BLOCK_SIZE,
    AttentionSpec,
    CacheConfig,
    CacheKind,
    CacheSpec,
    PoolSize,
    count_blocks,
)
from foveal.config.scheduler import SchedulerConfig
from foveal.config.settings import Settings
from foveal.engine.runner.draft_limits import add_draft_limits
from foveal.errors import ConfigError
from foveal.kernels.reference import Kernels
from foveal.models.interfaces import LayerCache, ModelLoader

_CPU_CACHE_BYTES = 2**30
_CPU_PREFIX_BYTES = 2**28
_CPU_LIMITS = SchedulerConfig(32, 512, 0)
_CPU_POOLING_LIMITS = SchedulerConfig(64, 1280, 0)  # no stream stalls while a longer step runs
_SMALL_GPU_LIMITS = SchedulerConfig(128, 2048, 2**21)
_GPU_LIMITS = SchedulerConfig(128, 8192, 2**23)
_ROOMY_GPU_BYTES = 16 * 2**30  # left beside the weights
_LOGITS_COPIES = 10  # in float32, at the sampler's peak
_MAX_BLOCKS = 2**22
_SPARE_STATES = 16  # so that a full batch leaves some for snapshots and drafts
# A restart may take this much more than is available. A GPU's budget leaves 5% of it free.
_RESTART_MARGIN = 0.02
_BYTES_PER_GRAPH_LAYER = 2**18  # a rough allowance for the driver's record of one layer's launches


@dataclass
class CacheLayout:
    """What the KV cache's blocks cost. Sliding-window layers get fewer than the others."""

    block_bytes: int  # of one block in every layer without a window
    window: int | None = None
    window_block_bytes: int = 0
    min_window_blocks: int = 0  # that let one sequence take full steps
    # Short requests need as many as the other layers have, and long ones far fewer.
    window_fraction: float = 0.25

    def count_window_blocks(self, num_blocks: int) -> int:
        wanted = max(self.min_window_blocks, int(num_blocks * self.window_fraction))
        return min(num_blocks, wanted) if self.window else 0

    def count_bytes(self, num_blocks: int) -> int:
        window_bytes = self.count_window_blocks(num_blocks) * self.window_block_bytes
        return num_blocks * self.block_bytes + window_bytes

    def count_blocks(self, num_bytes: int) -> int:
        return bisect_right(range(1, _MAX_BLOCKS), num_bytes, key=self.count_bytes)


@dataclass
class MemoryBudget:
    """What everything but the KV cache needs. It starts as an estimate, which profiling corrects.

    An image has to fit in the context, so a shorter context also lowers the encoder's peak.
    """

    available: int
    held: dict[str, int]  # bytes that are always in use, by the name that the log shows
    decoder_peak: int
    encoder_bytes_per_pixel: float
    encoder_pixels: Callable[[int], int]  # the most in one step, given the context
    layout: CacheLayout
    num_states: int
    max_positions: int
    on_gpu: bool
    whole_prompt_bytes_per_token: float = 0  # if a step has to take a whole context

    def raise_weights_to(self, measured: int) -> None:
        self.held["weights"] = max(self.held["weights"], measured)

    def parts(self, context: int) -> dict[str, int]:
        encoder_peak = int(self.encoder_bytes_per_pixel * self.encoder_pixels(context))
        decoder_peak = max(self.decoder_peak, int(self.whole_prompt_bytes_per_token * context))
        peaks = [encoder_peak, decoder_peak]
        # On a CPU the decoder runs while the encoder is paused.
        return self.held | {"activations": max(peaks) if self.on_gpu else sum(peaks)}

    def room(self, context: int) -> int:
        """Returns how many tokens of KV cache fit beside the rest."""
        left = self.available - sum(self.parts(context).values())
        return self.layout.count_blocks(left) * BLOCK_SIZE

    def longest_context(self, limit: int) -> int:
        """Returns the longest context, up to `limit`, for which one request's cache has room."""
        return bisect_left(range(1, limit + 1), True, key=lambda n: self.room(n) < n)

    def count_bytes(self, context: int) -> int:
        """Returns the memory that is needed to serve one request of this length."""
        num_blocks = count_blocks(context)
        return sum(self.parts(context).values()) + self.layout.count_bytes(num_blocks)

    def plan(self, config: CacheConfig) -> dict[str, int]:
        """Returns the bytes of every part, once the KV cache has been sized."""
        cache_bytes = self.layout.count_bytes(config.pools[CacheKind.FULL].num_blocks)
        return self.parts(config.max_model_len) | {"KV cache": cache_bytes}

    def describe(self, settings: Settings, limits: SchedulerConfig, config: CacheConfig) -> str:
        context = config.max_model_len
        parts = self.plan(config)
        listed = ", ".join(f"{name} {_size(size)}" for name, size in parts.items())
        noun = "inputs" if limits.is_pooling else "answers"
        lines = (
            f"Memory: {listed}, of {_size(self.available)} available\n"
            f"Room for {config.num_tokens:,} tokens in all, "
            f"{context:,} in a request, {limits.max_num_seqs} {noun} at once"
        )
        if context < self.max_positions and not settings.max_model_len:
            lines += (
                f"\nThe model's context of {self.max_positions:,} tokens does not fit, so it is "
                f"served with {context:,}"
            )
            image_limit = settings.limit_images_to_fit(context, self.max_positions)
            if image_limit and self.encoder_pixels(context):
                lines += f", and any image of over {image_limit:,} tokens is scaled down"
        return lines


def allocate_caches(
    kernels: Kernels, specs: Sequence[CacheSpec], num_blocks: Mapping[CacheKind, int]
) -> list[LayerCache]:
    return [
        kernels.allocate_kv_cache(spec, num_blocks[spec.kind])
        if isinstance(spec, AttentionSpec)
        else kernels.allocate_states(spec, num_blocks[spec.kind])
        for spec in specs
    ]


def estimate(
    settings: Settings,
    model: ModelLoader,
    kernels: Kernels,
    encoder_kernels: Kernels,
    available: int,
) -> tuple[SchedulerConfig, MemoryBudget]:
    """Chooses the limits on a step, and estimates its memory from the model's sizes alone."""
    spec = model.spec
    encoder = model.encoder_config
    on_gpu = kernels.device.type == "cuda"
    weight_bytes = model.estimate_weight_bytes(kernels)
    block_bytes = _count_block_bytes(kernels, spec.cache_specs)
    state_bytes = block_bytes[CacheKind.RECURRENT]
    limits = _choose_limits(settings, model, on_gpu, available - weight_bytes, state_bytes)
    limits = add_draft_limits(limits, settings, model, kernels)

    def encoder_pixels(context: int) -> int:
        fitting = settings.limit_images_to_fit(context, spec.max_positions)
        max_tokens = min(context, fitting or settings.max_image_tokens or context)
        return max(limits.max_num_pixels, encoder.max_tile_pixels(max_tokens)) if encoder else 0

    held = {"weights": weight_bytes}
    per_pixel = 0.0
    if encoder:
        held["encoder cache"] = settings.encoder_cache_bytes
        per_pixel = encoder.estimate_bytes_per_pixel(encoder_kernels.activation_dtype)
    per_token = spec.activations_per_token * kernels.activation_dtype.itemsize
    per_seq = 0 if spec.is_pooling else _LOGITS_COPIES * spec.vocab_size * torch.float32.itemsize
    sizes = [] if settings.enforce_eager else kernels.graph_sizes(limits.max_num_rows)
    if on_gpu:  # CUDA graphs share one step's buffers
        launches = len(sizes) * spec.num_layers * _BYTES_PER_GRAPH_LAYER
        held["graphs"] = launches + max(sizes, default=0) * per_token
    else:  # each CPU graph keeps the buffers of every layer
        held["graphs"] = sum(sizes) * spec.num_layers * per_token
    num_states = 2 * limits.max_num_seqs + _SPARE_STATES if state_bytes else 0
    if num_states:
        held["recurrent states"] = num_states * state_bytes

    layout = CacheLayout(block_bytes[CacheKind.FULL])
    if block_bytes[CacheKind.WINDOW] and spec.sliding_window:
        layout.window = spec.sliding_window
        layout.window_block_bytes = block_bytes[CacheKind.WINDOW]
        # A step's blocks are taken before those that the last step passed are freed.
        step_tokens = limits.max_num_batched_tokens + limits.max_bidirectional_tokens
        layout.min_window_blocks = (layout.window + step_tokens) // BLOCK_SIZE + 4
    budget = MemoryBudget(
        available=available,
        held=held,
        decoder_peak=max(limits.max_num_batched_tokens * per_token, limits.max_num_rows * per_seq),
        encoder_bytes_per_pixel=per_pixel,
        encoder_pixels=encoder_pixels,
        layout=layout,
        num_states=num_states,
        max_positions=spec.max_positions,
        on_gpu=on_gpu,
        whole_prompt_bytes_per_token=per_token if spec.is_bidirectional else 0,
    )
    return limits, budget


def check_estimate(settings: Settings, budget: MemoryBudget) -> None:
    """Raises ConfigError if the estimate is enough to show that the settings cannot be met.

    On a GPU it refuses only weights that cannot fit. The profile measures and judges the rest.
    """
    if budget.on_gpu:
        settings = replace(settings, max_model_len=None, kv_cache_tokens=None)
        budget = replace(
            budget, decoder_peak=0, encoder_bytes_per_pixel=0, whole_prompt_bytes_per_token=0
        )
    size_caches(settings, budget)


def fit_context(settings: Settings, budget: MemoryBudget) -> int:
    """Returns the longest context that both the settings and the budget allow."""
    wanted = settings.max_model_len or budget.max_positions
    return budget.longest_context(min(wanted, settings.kv_cache_tokens or wanted))


def size_caches_for_restart(settings: Settings, budget: MemoryBudget, context: int) -> CacheConfig:
    """Sizes the KV cache for the `context` that the first start chose, which callers rely on.

    That context may fill the budget exactly, and two starts never find quite the same memory free.
    """
    if budget.room(context) < context:
        budget.layout.window_fraction = 0  # one long request comes before many short ones
    needed = budget.count_bytes(context)
    if needed > budget.available * (1 + _RESTART_MARGIN):
        raise ConfigError(
            f"The engine needs {_size(needed)} to go on serving a context of {context:,} tokens, "
            f"and {_size(budget.available)} is available; free the memory that other programs "
            "have taken, or start the server again."
        )
    budget.available = max(budget.available, needed)
    return size_caches(replace(settings, max_model_len=context), budget)


def size_caches(settings: Settings, budget: MemoryBudget) -> CacheConfig:
    """Sizes the KV cache from what the budget leaves. Raises ConfigError if that is too little."""
    layout = budget.layout
    wanted = settings.max_model_len or budget.max_positions
    if budget.room(2 * BLOCK_SIZE) < 2 * BLOCK_SIZE:
        needed = sum(budget.parts(2 * BLOCK_SIZE).values())
        remedy = "raise --gpu-memory-utilization" if budget.on_gpu else "allow more memory"
        raise ConfigError(
            f"The model needs {_size(needed)} before any KV cache, and {_size(budget.available)} "
            f"is available; {remedy}, lower --max-num-seqs, or use a smaller model."
        )
    if settings.max_model_len and budget.room(wanted) < wanted:
        layout.window_fraction = 0  # one long request comes before many short ones
    context = fit_context(settings, budget)
    room = budget.room(context)
    for name, asked, most in [
        ("--kv-cache-tokens", settings.kv_cache_tokens, room),
        ("--max-model-len", settings.max_model_len, budget.longest_context(wanted)),
    ]:
        if asked and asked > most:
            size = _size(layout.count_bytes(asked // BLOCK_SIZE))
            raise ConfigError(
                f"{name} {asked} needs a KV cache of {size}, "
                f"more than is left beside the model; use {name} {most * 9 // 10} or less."
            )

    if settings.kv_cache_tokens:
        num_tokens = settings.kv_cache_tokens
    elif budget.on_gpu:
        num_tokens = room
    else:  # a CPU's memory also holds the requests, and other programs
        default = max(wanted, layout.count_blocks(_CPU_CACHE_BYTES) * BLOCK_SIZE)
        num_tokens = max(min(default, room // 2), settings.max_model_len or 0)
    context = min(context, num_tokens)
    num_blocks = count_blocks(num_tokens)
    num_preferred = None
    if not (budget.on_gpu or settings.kv_cache_tokens):  # an unwritten block takes no memory
        num_preferred = max(count_blocks(context), layout.count_blocks(_CPU_PREFIX_BYTES))

    pools = {CacheKind.FULL: PoolSize(num_blocks, num_preferred)}
    if layout.window:
        pools[CacheKind.WINDOW] = PoolSize(
            num_blocks=layout.count_window_blocks(num_blocks),
            num_preferred=num_preferred and layout.count_window_blocks(num_preferred),
        )
    if budget.num_states:
        pools[CacheKind.RECURRENT] = PoolSize(budget.num_states)
    return CacheConfig(context, pools, layout.window)


def _choose_limits(
    settings: Settings, model: ModelLoader, on_gpu: bool, spare_bytes: int, state_bytes: int
) -> SchedulerConfig:
    """Returns the limits on a step. `spare_bytes` is what the weights leave."""
    defaults = _CPU_POOLING_LIMITS if model.spec.is_pooling else _CPU_LIMITS
    if on_gpu:
        defaults = _GPU_LIMITS if spare_bytes >= _ROOMY_GPU_BYTES else _SMALL_GPU_LIMITS
    span = model.encoder_config.max_bidirectional_tokens if model.encoder_config else 1
    max_seqs = defaults.max_num_seqs
    if state_bytes:  # each sequence has two states, and all get a quarter of the spare memory
        max_seqs = max(1, min(max_seqs, spare_bytes // (8 * state_bytes)))
    max_seqs, max_tokens = _batch_limits(settings, max_seqs, defaults.max_num_batched_tokens, span)
    return SchedulerConfig(
        max_num_seqs=max_seqs,
        max_num_batched_tokens=max_tokens,
        max_num_pixels=defaults.max_num_pixels,
        num_encoders=settings.tensor_parallel_size,
        max_bidirectional_tokens=span,
        is_pooling=model.spec.is_pooling,
        is_bidirectional=model.spec.is_bidirectional,
        max_loras=settings.num_lora_slots,
    )


def _batch_limits(
    settings: Settings, default_seqs: int, default_tokens: int, span: int
) -> tuple[int, int]:
    """Returns the most sequences and tokens in a step.

    A bidirectional `span` of image tokens has to fit beside one token of every other sequence.
    """
    seqs = settings.max_num_seqs
    tokens = settings.max_num_batched_tokens
    least = span + (seqs or 1) - 1
    if tokens and tokens < least:
        raise ConfigError(
            f"--max-num-batched-tokens {tokens} is too small: this model computes an image's "
            f"{span} tokens in one step, beside the other answers; use --max-num-batched-tokens "
            f"{least}."
        )
    seqs = seqs or min(default_seqs, tokens - span + 1 if tokens else default_seqs)
    return seqs, tokens or max(default_tokens, span + seqs - 1)


def _count_block_bytes(kernels: Kernels, specs: Sequence[CacheSpec]) -> dict[CacheKind, int]:
    """Returns what one block of each cache group takes, in all of its layers."""
    block_bytes = dict.fromkeys(CacheKind, 0)
    caches = allocate_caches(kernels, specs, dict.fromkeys(CacheKind, 1))
    for spec, cache in zip(specs, caches, strict=True):
        block_bytes[spec.kind] += sum(tensor.nbytes for tensor in cache)
    return block_bytes


def _size(num_bytes: float) -> str:
    return f"{num_bytes / 2**30:.1f} GiB" if num_bytes >= 2**30 else f"{num_bytes / 2**20:.0f} MiB"
