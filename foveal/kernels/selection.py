"""Chooses a backend, and checks each of its paths against the reference before it serves."""

import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import accumulate

import torch
from torch import Tensor

from foveal.config.cache import BLOCK_SIZE
from foveal.config.model import GatedDeltaNetConfig, ModelConfig
from foveal.errors import ConfigError, brief
from foveal.kernels.precision import Precision
from foveal.kernels.reference import AttentionMetadata, Kernels
from foveal.kernels.weights import Dense, Weight, quantize

Results = Iterator[tuple[str, Tensor]]

_TOLERANCES = {torch.float32: 2e-4, torch.float16: 2e-2, torch.bfloat16: 1e-1}
_QUANTIZED_TOLERANCE = 2e-3  # quantised products round their activations too
# Each step's chunks, as (tokens already cached, new tokens) for each sequence.
_STEPS = {
    "prefill": [(0, 21), (0, 3)],
    "prefill over a cached prefix": [(21, 19), (3, 1)],
    "decode": [(40, 1), (4, 1)],
    "a lone decode": [(41, 1)],
}


def choose_name(asked: str, device: torch.device) -> str:
    usual = "triton" if device.type == "cuda" else "cpu"
    is_interpreted = asked == "triton" and os.environ.get("TRITON_INTERPRET") == "1"
    if asked not in ("auto", usual, "reference") and not is_interpreted:
        raise ConfigError(
            f"--kernels {asked} cannot run on --device {device.type}; use --kernels {usual}."
        )
    return usual if asked == "auto" else asked


def build(name: str, device: torch.device, precision: Precision) -> Kernels:
    backend = Kernels
    if name == "cpu":
        from foveal.kernels.cpu import CpuKernels

        backend = CpuKernels
    elif name == "triton":
        from foveal.kernels.triton import TritonKernels

        backend = TritonKernels
    return backend(device, precision.dtype, precision.kv_cache_dtype)


def select(
    asked: str, device: torch.device, precision: Precision, config: ModelConfig
) -> tuple[Kernels, str | None]:
    """Returns the kernels to serve on, and a warning if they fall short of what was asked."""
    name = choose_name(asked, device)
    try:
        kernels = _build_checked(name, device, precision, config)
    except Exception as error:
        failure = f"The {name} kernels failed their start-up check ({brief(error)})"
        if asked != "auto" or precision.quantization:  # the reference would unpack the weights
            remedy = "leave --quantization out" if precision.quantization else "use --kernels auto"
            raise ConfigError(f"{failure}; {remedy}, or run foveal doctor.") from error
        warning = f"{failure}; serving on the slower reference kernels."
        return build("reference", device, precision), warning
    return kernels, kernels.dtype_warning()


def _build_checked(
    name: str, device: torch.device, precision: Precision, config: ModelConfig
) -> Kernels:
    def attempt() -> Kernels:
        kernels = build(name, device, precision)
        check(kernels, config, precision.quantization)
        return kernels

    if name != "triton":
        return attempt()
    from foveal.kernels.triton import disk_cache

    disk_cache.use_own_folder()
    try:
        return attempt()
    except Exception:  # Triton has no checksums, so any failure may be a damaged file's
        disk_cache.clear()
        return attempt()


def check(kernels: Kernels, config: ModelConfig, quantization: str | None = None) -> None:
    """Raises unless every path equals the reference, at the sizes that it is compiled for."""
    reference = Kernels(kernels.device, kernels.activation_dtype, kernels.kv_cache_dtype)
    # A backend that computes in float32 may still have rounded its weights, keys and values.
    tolerance = max(_TOLERANCES[kernels.dtype], _TOLERANCES[kernels.kv_cache_dtype])
    tolerance += _QUANTIZED_TOLERANCE if quantization else 0
    expected = dict(_exercise(reference, config, quantization))
    for path, result in _exercise(kernels, config, quantization):
        if not torch.allclose(result, expected[path], rtol=tolerance, atol=tolerance):
            raise ArithmeticError(f"{path} differs from the reference")


def _exercise(kernels: Kernels, config: ModelConfig, quantization: str | None = None) -> Results:
    hidden, inner = config.hidden_size, config.intermediate_size
    generator = torch.Generator().manual_seed(0)

    def noise(*sizes: int) -> Tensor:
        values = torch.randn(sizes, generator=generator)
        return values.to(kernels.device, kernels.activation_dtype)

    def matrix(num_outputs: int, num_inputs: int) -> Weight:
        values = noise(num_outputs, num_inputs) / num_inputs**0.5
        return quantize(Dense(values.bfloat16()), quantization)

    linear = kernels.linear(matrix(80, hidden), noise(80))
    for num_rows in (1, 2, 9):
        yield f"the matrix product of {num_rows} rows", linear(noise(num_rows, hidden))
    linear = kernels.encoder_linear(matrix(16, 32), noise(16))
    yield "the encoder's matrix product", linear(noise(20, 32))
    weight = noise(hidden).float()
    yield "the first norm", kernels.fused_add_rms_norm(noise(3, hidden), None, weight, 1e-5)
    yield "the norm", kernels.fused_add_rms_norm(noise(3, hidden), noise(3, hidden), weight, 1e-5)
    yield "layer norm", kernels.layer_norm(noise(3, hidden), noise(hidden), noise(hidden), 1e-5)
    yield "GELU", kernels.gelu(noise(3, inner))
    yield "the MLP's activation", kernels.act_and_mul(noise(3, 2 * inner), config.activation)
    q, k, v = noise(3, 2, 19, 2, 16)
    yield "the encoder's attention", kernels.encoder_attention(q, k, v, 0.25)
    yield from _exercise_attention(kernels, config, noise)
    if config.linear_attention:
        yield from _exercise_recurrence(kernels, config.linear_attention, noise)


def _steps(device: torch.device) -> Iterator[tuple[str, AttentionMetadata]]:
    for i, (path, chunks) in enumerate(_STEPS.items()):
        metadata = make_metadata(chunks, [[3, 0, 2], [1, 0, 0]][: len(chunks)], device)
        states = [[2 * s + (i + 1) % 2 if i else -1, 2 * s + i % 2] for s in range(len(chunks))]
        yield path, replace(metadata, state_indices=torch.tensor(states, device=device))


def _exercise_attention(
    kernels: Kernels, config: ModelConfig, noise: Callable[..., Tensor]
) -> Results:
    num_turned, dim = config.num_heads + config.num_kv_heads, config.head_dim
    cache = kernels.allocate_kv_cache(config.attention_spec, 4)
    for path, metadata in _steps(kernels.device):
        qkv = noise(len(metadata.slot_mapping), num_turned + config.num_kv_heads, dim)
        if config.architecture.use_qk_norm:
            kernels.rms_norm_heads(qkv, noise(num_turned, dim).float() / 2, 1e-5)
        if config.sliding_window:
            metadata = replace(metadata, key_starts=(metadata.key_ends - 18).clamp_min(0))
        angles = noise(len(qkv), config.num_rotary_pairs)
        queries = kernels.rotate_and_cache(
            qkv, angles.cos(), angles.sin(), cache, metadata.slot_mapping
        )
        yield f"RoPE in {path}", queries
        weighted = kernels.paged_attention(queries, cache, metadata, dim**-0.5)
        if config.architecture.attn_output_gate:
            kernels.apply_gates(weighted, noise(*weighted.shape), "sigmoid")
        yield f"attention in {path}", weighted


def _exercise_recurrence(
    kernels: Kernels, config: GatedDeltaNetConfig, noise: Callable[..., Tensor]
) -> Results:
    conv_state, recurrent_state = kernels.allocate_states(config.cache_spec, 4)
    conv_weight = noise(config.conv_kernel_size, config.conv_dim).float() / 2
    rates = noise(2, config.num_heads).float().abs() / 8
    for path, metadata in _steps(kernels.device):
        qkv = kernels.causal_conv1d(
            noise(len(metadata.slot_mapping), config.conv_dim), conv_weight, conv_state, metadata
        )
        yield f"the convolution in {path}", qkv
        found = kernels.gated_delta_rule(
            qkv, noise(len(qkv), 2 * config.num_heads), rates, recurrent_state, metadata
        )
        kernels.rms_norm_heads(found, noise(*found.shape[1:]).float() / 2, 1e-5)
        kernels.apply_gates(found.flatten(1), noise(*found.flatten(1).shape), "silu")
        yield f"the delta rule in {path}", found


def make_metadata(
    chunks: list[tuple[int, int]], tables: list[list[int]], device: torch.device
) -> AttentionMetadata:
    """Returns causal metadata for chunks of (tokens already cached, new tokens)."""
    places = [(s, old + i) for s, (old, new) in enumerate(chunks) for i in range(new)]
    columns: list[list[int] | list[list[int]]] = [
        [tables[s][i // BLOCK_SIZE] * BLOCK_SIZE + i % BLOCK_SIZE for s, i in places],
        [0] * len(places),
        [i + 1 for _, i in places],
        [0, *accumulate(new for _, new in chunks)],
        tables,
    ]
    slots, starts, ends, query_start_loc, table = (torch.tensor(c, device=device) for c in columns)
    return AttentionMetadata(
        slots, starts, ends, query_start_loc, table, max(new for _, new in chunks)
    )
