"""Runs each of a backend's paths against the reference, at the sizes that it is compiled for."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from foveal.config.cache import BLOCK_SIZE
from foveal.config.model import GatedDeltaNetConfig, ModelConfig, MoeConfig
from foveal.config.quantization import Scheme
from foveal.kernels.quantization import quantize
from foveal.kernels.reference import AttentionMetadata, Kernels, KVScales
from foveal.kernels.segments import Segments
from foveal.kernels.weights import Dense, Weight, select_outputs

Results = Iterator[tuple[str, Tensor]]
Chunks = list[tuple[int, int]]  # each sequence's tokens already cached, and its new tokens

_TOLERANCES = {
    torch.float32: 2e-4,
    torch.float16: 2e-2,
    torch.bfloat16: 1e-1,
    torch.float8_e4m3fn: 0.2,
}
_KV_SCALES = KVScales(0.5, 0.25)
_NUM_BLOCKS = 5  # that the short steps write
_LONG_CONTEXT = 4100  # so that a lone decode's keys are split as finely as they ever are
_STEPS: dict[str, Chunks] = {
    "prefill": [(0, 37), (0, 3)],
    "prefill over a cached prefix": [(3, 1), (37, 19)],
    "decode": [(56, 1), (4, 1)],
    "a lone decode": [(57, 1)],
    "a padded decode": [(58, 1), (0, 1)],
}


def check_decoder(kernels: Kernels, config: ModelConfig, schemes: Sequence[Scheme] = ()) -> None:
    """Raises ArithmeticError unless all that this decoder calls equals the reference."""
    length = min(_LONG_CONTEXT, kernels.max_checked_context)
    # The two may round a key to different neighbours.
    tolerance = _TOLERANCES[kernels.kv_cache_dtype]
    _compare(kernels, partial(exercise_decoder, config, length), tolerance)
    for scheme in schemes:
        check_scheme(kernels, scheme, config.experts)


def check_scheme(kernels: Kernels, scheme: Scheme, experts: MoeConfig | None = None) -> None:
    """Does the same for the products of packed weights, which the reference dequantises."""
    is_rounded = kernels.is_approximate or scheme.is_rotated
    tolerance = _TOLERANCES[torch.bfloat16] if is_rounded else 0
    _compare(kernels, partial(exercise_products, scheme, experts), tolerance)


def check_encoder(kernels: Kernels, head_dim: int) -> None:
    """Does the same for a vision encoder with heads of this size."""
    tolerance = _TOLERANCES[torch.float16] if kernels.is_approximate else 0
    _compare(kernels, partial(exercise_encoder, head_dim), tolerance)


def _compare(kernels: Kernels, exercise: Callable[[Kernels], Results], tolerance: float) -> None:
    reference = Kernels(kernels.device, kernels.activation_dtype, kernels.kv_cache_dtype)
    tolerance = max(tolerance, _TOLERANCES[kernels.dtype])
    for (path, result), (_, expected) in zip(exercise(kernels), exercise(reference), strict=True):
        if not torch.allclose(result, expected, rtol=tolerance, atol=tolerance):
            raise ArithmeticError(f"{path} differs from the reference")


class _Noise:
    """Makes the same random inputs for every backend."""

    def __init__(self, kernels: Kernels) -> None:
        self._kernels, self._generator = kernels, torch.Generator().manual_seed(0)

    def __call__(self, *sizes: int) -> Tensor:
        values = torch.randn(sizes, generator=self._generator)
        return values.to(self._kernels.device, self._kernels.activation_dtype)

    def matrix(self, num_outputs: int, num_inputs: int, scheme: Scheme | None = None) -> Weight:
        """Its outputs and inputs differ in size, so that a scale in the wrong place shows."""
        sizes = torch.rand(num_outputs, 1, generator=self._generator) + torch.linspace(
            0, 1, num_inputs
        )
        values = torch.randn(sizes.shape, generator=self._generator) * sizes / num_inputs**0.5
        return quantize(values, scheme) if scheme else Dense(values.bfloat16())


def exercise_products(
    scheme: Scheme | None, experts: MoeConfig | None, kernels: Kernels
) -> Results:
    noise, kind = _Noise(kernels), f"{scheme.title} " if scheme else ""
    num_inputs = 2 * max(256, scheme.group_size if scheme else 0) + 64  # a short last group
    linear = kernels.linear(noise.matrix(80, num_inputs, scheme), noise(80))
    for num_rows in (1, 2, 3, 9, 70):
        yield f"the {kind}product of {num_rows} rows", linear(noise(num_rows, num_inputs))
    if experts:
        yield from _exercise_experts(kernels, experts, scheme, noise)


def exercise_encoder(head_dim: int, kernels: Kernels) -> Results:
    noise = _Noise(kernels)
    linear = kernels.encoder_linear(noise.matrix(16, 32), noise(16))
    yield "the encoder's matrix product", linear(noise(20, 32))
    yield "layer norm", kernels.layer_norm(noise(3, 96), noise(96), noise(96), 1e-5)
    yield "GELU", kernels.gelu(noise(3, 96))
    for lengths in ([19, 64, 1], [140]):
        segments = Segments.of(lengths, kernels.device)
        q, k, v = noise(sum(lengths), 3, 2, head_dim).unbind(1)
        attended = kernels.encoder_attention(q, k, v, segments, segments, head_dim**-0.5)
        yield f"the encoder's attention over {max(lengths)} patches", attended


def exercise_decoder(config: ModelConfig, long_context: int, kernels: Kernels) -> Results:
    hidden, inner, noise = config.hidden_size, config.intermediate_size, _Noise(kernels)
    yield from exercise_products(None, config.experts, kernels)
    weight = noise(hidden).float()
    yield "the first norm", kernels.fused_add_rms_norm(noise(3, hidden), None, weight, 1e-5)
    yield "the norm", kernels.fused_add_rms_norm(noise(3, hidden), noise(3, hidden), weight, 1e-5)
    yield "the MLP's activation", kernels.act_and_mul(noise(3, 2 * inner), config.activation)
    for own in dict.fromkeys(map(config.for_layer, config.layer_types)):
        yield from _exercise_attention(kernels, own, noise)
        yield from _exercise_long_context(kernels, own, long_context, noise)
    if config.architecture.scales_layer_outputs:
        kernels.add_and_scale(residual := noise(3, hidden), noise(3, hidden), 0.5)
        yield "a layer's scale", residual
    if config.per_layer_input_size:
        x, gates = noise(2, 3, config.per_layer_input_size)
        kernels.apply_gates(x, gates, config.activation)
        yield "the per-layer input's gate", x
    if config.final_logit_softcapping:
        yield "the logits' cap", kernels.soft_cap(4 * noise(2, 32), 3.0)
    if config.linear_attention:
        yield from _exercise_recurrence(kernels, config.linear_attention, noise)


def _steps(device: torch.device) -> Iterator[tuple[str, AttentionMetadata, int]]:
    """Yields each step, and how many of its rows are not padding."""
    for i, (path, chunks) in enumerate(_STEPS.items()):
        order = [1, 0] if "prefix" in path else [0, 1][: len(chunks)]
        tables = [[[3, 0, 2, 4], [1, 0, 0, 0]][s] for s in order]
        states = [[2 * s + (i + 1) % 2 if i else -1, 2 * s + i % 2] for s in order]
        metadata, num_padding = AttentionMetadata.causal(chunks, tables, device), "padded" in path
        if num_padding:  # as in a graph: the row writes nothing, and has no keys
            metadata.slot_mapping[-1], metadata.key_ends[-1], states[-1] = -1, 0, [-1, -1]
        metadata = replace(metadata, state_indices=torch.tensor(states, device=device))
        yield path, metadata, len(metadata.slot_mapping) - num_padding


def _exercise_attention(kernels: Kernels, config: ModelConfig, noise: _Noise) -> Results:
    num_turned, dim = config.num_heads + config.num_kv_heads, config.head_dim
    cache = kernels.allocate_kv_cache(config.attention_spec, _NUM_BLOCKS)
    for path, metadata, num_real in _steps(kernels.device):
        qkv = noise(len(metadata.slot_mapping), num_turned + config.num_kv_heads, dim)
        if config.architecture.use_qk_norm:
            kernels.rms_norm_heads(qkv, noise(num_turned, dim).float() / 2, 1e-5)
        angles = noise(len(qkv), config.num_rotary_pairs)
        queries = kernels.rotate_and_cache(
            qkv, angles.cos(), angles.sin(), cache, metadata.slot_mapping, _KV_SCALES
        )
        yield f"RoPE in {path}", queries
        if config.num_kv_shared_layers:
            yield (
                f"RoPE alone in {path}",
                kernels.rotate(queries.clone(), angles.cos(), angles.sin()),
            )
        weighted = kernels.paged_attention(queries, cache, metadata, dim**-0.5, _KV_SCALES)
        if config.architecture.attn_output_gate:
            kernels.apply_gates(weighted, noise(*weighted.shape), "sigmoid")
        yield f"attention in {path}", weighted[:num_real]
        if config.sliding_window:
            metadata = replace(metadata, key_starts=(metadata.key_ends - 18).clamp_min(0))
            weighted = kernels.paged_attention(queries, cache, metadata, dim**-0.5, _KV_SCALES)
            yield f"sliding attention in {path}", weighted[:num_real]


def _exercise_long_context(
    kernels: Kernels, config: ModelConfig, length: int, noise: _Noise
) -> Results:
    num_blocks, dim, device = -(-length // BLOCK_SIZE), config.head_dim, kernels.device
    cache = kernels.allocate_kv_cache(config.attention_spec, num_blocks)
    table = list(range(num_blocks))[::-1]
    slots = AttentionMetadata.causal([(0, length)], [table], device).slot_mapping
    qkv = noise(length, config.num_heads + 2 * config.num_kv_heads, dim)
    angles = noise(length, config.num_rotary_pairs)
    queries = kernels.rotate_and_cache(qkv, angles.cos(), angles.sin(), cache, slots)
    for path, count in (("a long decode", 1), ("a long prefill", 5)):
        whole = AttentionMetadata.causal([(length - count, count)], [table], device)
        windowed = replace(whole, key_starts=whole.key_ends - length * 2 // 3)
        for metadata in [whole, windowed] if config.sliding_window else [whole]:
            weighted = kernels.paged_attention(queries[-count:], cache, metadata, dim**-0.5)
            # A mean of so many values is near zero, and would pass for right whatever it was.
            yield f"attention in {path}", weighted * length**0.5 / 2


def _exercise_experts(
    kernels: Kernels, config: MoeConfig, scheme: Scheme | None, noise: _Noise
) -> Results:
    """Uses the real number of experts, but small ones: a real layer has gigabytes."""
    count, top_k, num_outputs, num_inputs = config.num_experts, config.top_k, 80, 144
    whole = noise.matrix(count * num_outputs, num_inputs, scheme)
    firsts = range(0, count * num_outputs, num_outputs)
    linear = kernels.grouped_linear(
        [select_outputs(whole, slice(i, i + num_outputs)) for i in firsts]
    )
    scales = noise(count).float().abs()
    for num_tokens in (1, 17 * count // top_k):  # few rows for each expert, and many
        routing = kernels.route(noise(num_tokens, count), scales, top_k)
        yield f"the routing of {num_tokens} tokens", routing.weights
        outputs = linear(noise(num_tokens, num_inputs), routing)
        yield f"the experts' products for {num_tokens} tokens", outputs
        shared = noise(num_tokens, num_outputs), noise(num_tokens, 1)
        combined = kernels.combine_experts(
            outputs, routing, shared if config.has_shared_expert else None
        )
        yield f"the experts' sum for {num_tokens} tokens", combined


def _exercise_recurrence(kernels: Kernels, config: GatedDeltaNetConfig, noise: _Noise) -> Results:
    conv_state, recurrent_state = kernels.allocate_states(config.cache_spec, 4)
    conv_weight = noise(config.conv_kernel_size, config.conv_dim).float() / 2
    rates = noise(2, config.num_heads).float().abs() / 8
    for path, metadata, num_real in _steps(kernels.device):
        qkv = kernels.causal_conv1d(
            noise(len(metadata.slot_mapping), config.conv_dim), conv_weight, conv_state, metadata
        )
        yield f"the convolution in {path}", qkv[:num_real]
        found = kernels.gated_delta_rule(
            qkv, noise(len(qkv), 2 * config.num_heads), rates, recurrent_state, metadata
        )
        kernels.rms_norm_heads(found, noise(*found.shape[1:]).float() / 2, 1e-5)
        kernels.apply_gates(found.flatten(1), noise(*found.flatten(1).shape), "silu")
        yield f"the delta rule in {path}", found[:num_real]
