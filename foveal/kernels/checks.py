"""Runs each of a backend's paths against the reference, at the sizes that it is compiled for."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

from foveal.config.cache import BLOCK_SIZE
from foveal.config.model import GatedDeltaNetConfig, ModelConfig, MoeConfig
from foveal.config.quantization import Scheme
from foveal.kernels.lora import LoraWeights
from foveal.kernels.quantization import quantize
from foveal.kernels.reference import AttentionMetadata, Kernels, KVScales
from foveal.kernels.segments import Segments
from foveal.kernels.weights import Dense, Weight, select_outputs

Results = Iterator[tuple[str, Tensor]]

_TOLERANCES = {
    torch.float32: 2e-4,
    torch.float16: 2e-2,
    torch.bfloat16: 1e-1,
    torch.float8_e4m3fn: 0.2,
}
_KV_SCALES = KVScales(0.5, 0.25)
_NUM_BLOCKS = 5  # that the short steps write
_LONG_CONTEXT = 4100  # so that a lone decode's keys are split as finely as they ever are
_BLOCK_TABLES = [[3, 0, 2, 4], [1, 0, 0, 0]]  # of the two sequences


class _Step(NamedTuple):
    name: str
    seqs: list[int]  # in the order of the batch
    chunks: list[tuple[int, int]]  # each one's tokens already cached, and its new tokens
    is_padded: bool = False  # the last row is a graph's padding


_STEPS = [
    _Step("prefill", [0, 1], [(0, 37), (0, 3)]),
    _Step("prefill over a cached prefix", [1, 0], [(3, 1), (37, 19)]),
    _Step("decode", [0, 1], [(56, 1), (4, 1)]),
    _Step("a lone decode", [0], [(57, 1)]),
    _Step("a padded decode", [0, 1], [(58, 1), (0, 1)], is_padded=True),
]
# The states that each row reads and writes, in the recurrent steps that follow those.
_DRAFT_STATES = {
    "drafts": [[2, 3], [3, 1], [0, 4], [4, 5], [5, 6], [6, 7], [7, 8]],
    "a decode after rejected drafts": [[6, 0], [3, 2]],
}
_NUM_STATES = 9


def check_decoder(kernels: Kernels, config: ModelConfig, schemes: Sequence[Scheme] = ()) -> None:
    """Raises ArithmeticError unless all that this decoder calls equals the reference."""
    length = min(_LONG_CONTEXT, kernels.max_checked_context)
    # The two may round a key to different neighbours.
    tolerance = _TOLERANCES[kernels.kv_cache_dtype]
    _compare(kernels, partial(exercise_decoder, config, length), tolerance)
    for scheme in schemes:
        check_scheme(kernels, scheme, config.experts)


def check_scheme(kernels: Kernels, scheme: Scheme, experts: MoeConfig | None = None) -> None:
    """Checks the products of packed weights against those of their dequantised ones."""
    is_rounded = kernels.is_approximate or scheme.is_rotated
    tolerance = _TOLERANCES[torch.bfloat16] if is_rounded else 0
    _compare(kernels, partial(exercise_products, scheme, experts), tolerance)


def check_encoder(kernels: Kernels, head_dim: int) -> None:
    """Checks all that a vision encoder calls, with heads of this size."""
    tolerance = _TOLERANCES[torch.float16] if kernels.is_approximate else 0
    _compare(kernels, partial(exercise_encoder, head_dim), tolerance)


def check_lora(kernels: Kernels, num_slots: int, max_rank: int) -> None:
    _compare(kernels, partial(exercise_lora, num_slots, max_rank), _TOLERANCES[kernels.dtype])


def _compare(kernels: Kernels, exercise: Callable[[Kernels], Results], tolerance: float) -> None:
    reference = Kernels(kernels.device, kernels.activation_dtype, kernels.kv_cache_dtype)
    tolerance = max(tolerance, _TOLERANCES[kernels.dtype])
    for (path, result), (_, expected) in zip(exercise(kernels), exercise(reference), strict=True):
        if not torch.allclose(result, expected, rtol=tolerance, atol=tolerance):
            raise ArithmeticError(f"{path} differs from the reference")


class _Noise:
    """Makes the same random inputs for every backend."""

    def __init__(self, kernels: Kernels) -> None:
        self._kernels = kernels
        self._generator = torch.Generator().manual_seed(0)

    def __call__(self, *sizes: int) -> Tensor:
        values = torch.randn(sizes, generator=self._generator)
        return values.to(self._kernels.device, self._kernels.activation_dtype)

    def matrix(self, num_outputs: int, num_inputs: int, scheme: Scheme | None = None) -> Weight:
        """Returns a weight whose outputs and inputs differ in size, so a misplaced scale shows."""
        output_sizes = torch.rand(num_outputs, 1, generator=self._generator)
        sizes = output_sizes + torch.linspace(0, 1, num_inputs)
        values = torch.randn(sizes.shape, generator=self._generator) * sizes / num_inputs**0.5
        return quantize(values, scheme) if scheme else Dense(values.bfloat16())


def exercise_products(
    scheme: Scheme | None, experts: MoeConfig | None, kernels: Kernels
) -> Results:
    noise = _Noise(kernels)
    kind = f"{scheme.title} " if scheme else ""
    num_inputs = 2 * max(256, scheme.group_size if scheme else 0) + 64  # a short last group
    linear = kernels.linear(noise.matrix(80, num_inputs, scheme), noise(80))
    for num_rows in (1, 2, 3, 9, 20, 40, 70, 260):
        yield f"the {kind}product of {num_rows} rows", linear(noise(num_rows, num_inputs))
    if experts:
        yield from _exercise_experts(kernels, experts, scheme, noise)


def exercise_lora(num_slots: int, max_rank: int, kernels: Kernels) -> Results:
    """Mixes the base's rows with the first and the last slot's, in parts of several ranks."""
    noise = _Noise(kernels)
    num_inputs = 1100
    sizes = (600, 3, 80)
    weights = LoraWeights.empty(
        num_slots, max_rank, num_inputs, sizes, kernels.device, kernels.activation_dtype
    )
    weights.lora_a.fill_(torch.nan)  # so that reading past a rank shows
    weights.lora_b.fill_(torch.nan)
    add_lora = kernels.lora(weights)
    for slot, part, rank in [(1, 0, max_rank), (1, 1, 1), (num_slots, 2, min(max_rank, 7))]:
        lora_a = noise(rank, num_inputs) / num_inputs**0.5
        weights.put(slot, part, lora_a, noise(sizes[part], rank) / rank**0.5)
    for slots in ([1], [0, num_slots, 1], [num_slots] * 17 + [0, 1]):
        out = noise(len(slots), sum(sizes))
        add_lora(out, noise(len(slots), num_inputs), torch.tensor(slots, device=kernels.device))
        yield f"the adapters' product of {len(slots)} rows", out


def exercise_encoder(head_dim: int, kernels: Kernels) -> Results:
    noise = _Noise(kernels)
    linear = kernels.linear_gelu(noise.matrix(16, 32), noise(16))
    yield "the product with GELU", linear(noise(20, 32))
    yield "layer norm", kernels.layer_norm(noise(3, 96), noise(96), noise(96), 1e-5)
    yield "GELU", kernels.gelu(noise(3, 96))
    qkv = noise(20, 6, head_dim)
    angles = noise(20, head_dim // 2).float()
    kernels.rotate(qkv, angles.cos(), angles.sin(), num_heads=4)
    yield "the encoder's RoPE", qkv
    for lengths in ([19, 64, 1], [140]):
        segments = Segments.of(lengths, kernels.device)
        q, k, v = noise(sum(lengths), 3, 2, head_dim).unbind(1)
        attended = kernels.encoder_attention(q, k, v, segments, segments, head_dim**-0.5)
        yield f"the encoder's attention over {max(lengths)} patches", attended


def exercise_decoder(config: ModelConfig, long_context: int, kernels: Kernels) -> Results:
    hidden = config.hidden_size
    inner = config.intermediate_size
    noise = _Noise(kernels)
    yield from exercise_products(None, config.experts, kernels)
    weight = noise(hidden).float()
    yield "the first norm", kernels.fused_add_rms_norm(noise(3, hidden), None, weight, 1e-5)
    yield "the norm", kernels.fused_add_rms_norm(noise(3, hidden), noise(3, hidden), weight, 1e-5)
    yield "the MLP's activation", kernels.act_and_mul(noise(3, 2 * inner), config.activation)
    for layer_config in dict.fromkeys(map(config.for_layer, config.layer_types)):
        yield from _exercise_attention(kernels, layer_config, noise)
        yield from _exercise_long_context(kernels, layer_config, long_context, noise)
    if config.architecture.scales_layer_outputs:
        residual = noise(3, hidden)
        kernels.add_and_scale(residual, noise(3, hidden), 0.5)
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
    for i, step in enumerate(_STEPS):
        tables = [_BLOCK_TABLES[seq] for seq in step.seqs]
        metadata = AttentionMetadata.causal(step.chunks, tables, device)
        # Each sequence has two recurrent states, and reads the one that the last step wrote.
        states = []
        for seq in step.seqs:
            source = 2 * seq + (i + 1) % 2 if i else -1
            states.append([source, 2 * seq + i % 2])
        num_real = len(metadata.slot_mapping)
        if step.is_padded:  # the row writes nothing, and has no keys
            metadata.slot_mapping[-1] = -1
            metadata.key_ends[-1] = 0
            states[-1] = [-1, -1]
            num_real -= 1
        metadata = replace(metadata, state_indices=torch.tensor(states, device=device))
        yield step.name, metadata, num_real


def _exercise_attention(kernels: Kernels, config: ModelConfig, noise: _Noise) -> Results:
    num_turned = config.num_heads + config.num_kv_heads
    dim = config.head_dim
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
            rotated = queries.clone()
            kernels.rotate(rotated, angles.cos(), angles.sin(), config.num_heads)
            yield f"RoPE alone in {path}", rotated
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
    num_blocks = -(-length // BLOCK_SIZE)
    dim = config.head_dim
    device = kernels.device
    cache = kernels.allocate_kv_cache(config.attention_spec, num_blocks)
    table = list(range(num_blocks))[::-1]
    slots = AttentionMetadata.causal([(0, length)], [table], device).slot_mapping
    qkv = noise(length, config.num_heads + 2 * config.num_kv_heads, dim)
    angles = noise(length, config.num_rotary_pairs)
    queries = kernels.rotate_and_cache(qkv, angles.cos(), angles.sin(), cache, slots)
    for path, count in (("a long decode", 1), ("a long prefill", 5)):
        whole = AttentionMetadata.causal([(length - count, count)], [table], device)
        masks = [whole]
        if config.sliding_window:
            masks.append(replace(whole, key_starts=whole.key_ends - length * 2 // 3))
        for metadata in masks:
            weighted = kernels.paged_attention(queries[-count:], cache, metadata, dim**-0.5)
            # A mean of so many values is near zero, and would pass for right whatever it was.
            yield f"attention in {path}", weighted * length**0.5 / 2


def _exercise_experts(
    kernels: Kernels, config: MoeConfig, scheme: Scheme | None, noise: _Noise
) -> Results:
    """Runs the real number of experts, but small ones: a real layer has gigabytes."""
    count = config.num_experts
    top_k = config.top_k
    num_outputs = 80
    num_inputs = 144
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


def _draft_steps(device: torch.device) -> Iterator[tuple[str, AttentionMetadata, int]]:
    """Yields the steps of `_DRAFT_STATES`, in the form of `_steps`."""
    for name, states in _DRAFT_STATES.items():
        metadata = AttentionMetadata.causal([(0, 1)] * len(states), [[0]] * len(states), device)
        state_indices = torch.tensor(states, device=device)
        yield name, replace(metadata, state_indices=state_indices), len(states)


def _exercise_recurrence(kernels: Kernels, config: GatedDeltaNetConfig, noise: _Noise) -> Results:
    conv_state, recurrent_state = kernels.allocate_states(config.cache_spec, _NUM_STATES)
    conv_weight = noise(config.conv_kernel_size, config.conv_dim).float() / 2
    rates = noise(2, config.num_heads).float().abs() / 8
    for path, metadata, num_real in chain(_steps(kernels.device), _draft_steps(kernels.device)):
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
