"""Picks a backend, after building and running each of its paths against the reference."""

import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import accumulate

import torch
from torch import Tensor

from foveal.config.model import GatedDeltaNetConfig, ModelConfig
from foveal.errors import ConfigError, brief
from foveal.kernels.reference import AttentionMetadata, Kernels
from foveal.protocol.prompt import BLOCK_SIZE

Results = Iterator[tuple[str, Tensor]]

_TOLERANCES = {torch.float32: 2e-4, torch.float16: 2e-2, torch.bfloat16: 1e-1}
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


def build(name: str, device: torch.device, dtype: torch.dtype) -> Kernels:
    if name == "cpu":
        from foveal.kernels.cpu import CpuKernels

        return CpuKernels(device, dtype)
    if name == "int8":
        from foveal.kernels.cpu import Int8Kernels

        return Int8Kernels(device, dtype)
    if name == "triton":
        from foveal.kernels.triton import TritonKernels

        return TritonKernels(device, dtype)
    return Kernels(device, dtype)


def select(
    asked: str, device: torch.device, dtype: torch.dtype, shape: ModelConfig, is_int8: bool = False
) -> tuple[Kernels, str | None]:
    """The kernels to serve on, and a warning if they are not quite what was meant."""
    name = "int8" if is_int8 else choose_name(asked, device)
    try:
        kernels = build(name, device, dtype)
        check(kernels, shape)
    except Exception as error:
        failure = f"The {name} kernels failed their start-up check ({brief(error)})"
        if asked != "auto" or is_int8:
            remedy = "leave --quantization out" if is_int8 else "use --kernels auto"
            raise ConfigError(f"{failure}; {remedy}, or run foveal doctor.") from error
        return Kernels(device, dtype), f"{failure}; serving on the slower reference kernels."
    return kernels, kernels.remark()


def check(kernels: Kernels, shape: ModelConfig) -> None:
    """Run at the model's own sizes, as kernels are compiled for them."""
    reference = Kernels(kernels.device, kernels.activation_dtype)
    # A backend that computes in float32 may still have rounded its weights.
    tolerance = _TOLERANCES[kernels.dtype] + kernels.allowed_error
    expected = dict(_exercise(reference, shape))
    for path, result in _exercise(kernels, shape):
        if not torch.allclose(result, expected[path], rtol=tolerance, atol=tolerance):
            raise ArithmeticError(f"{path} differs from the reference")


def _exercise(kernels: Kernels, shape: ModelConfig) -> Results:
    hidden, inner = shape.hidden_size, shape.intermediate_size
    generator = torch.Generator().manual_seed(0)

    def noise(*sizes: int) -> Tensor:
        values = torch.randn(sizes, generator=generator)
        return values.to(kernels.device, kernels.activation_dtype)

    linear = kernels.linear((noise(80, hidden) / hidden**0.5).bfloat16(), noise(80))
    for num_rows in (1, 2, 9):
        yield f"the matrix product of {num_rows} rows", linear(noise(num_rows, hidden))
    linear = kernels.encoder_linear((noise(16, 32) / 32**0.5).bfloat16(), noise(16))
    yield "the tower's matrix product", linear(noise(20, 32))
    weight = noise(hidden).float()
    yield "the first norm", kernels.fused_add_rms_norm(noise(3, hidden), None, weight, 1e-5)
    yield "the norm", kernels.fused_add_rms_norm(noise(3, hidden), noise(3, hidden), weight, 1e-5)
    yield "layer norm", kernels.layer_norm(noise(3, hidden), noise(hidden), noise(hidden), 1e-5)
    yield "GELU", kernels.gelu(noise(3, inner))
    yield "the MLP's gate", kernels.act_and_mul(noise(3, 2 * inner), shape.activation)
    q, k, v = noise(3, 2, 19, 2, 16)
    yield "tower attention", kernels.encoder_attention(q, k, v, 0.25)
    yield from _exercise_attention(kernels, shape, noise)
    if shape.linear_attention:
        yield from _exercise_recurrence(kernels, shape.linear_attention, noise)


def _steps(device: torch.device) -> Iterator[tuple[str, AttentionMetadata]]:
    for i, (path, chunks) in enumerate(_STEPS.items()):
        metadata = make_metadata(chunks, [[3, 0, 2], [1, 0, 0]][: len(chunks)], device)
        states = [[2 * s + (i + 1) % 2 if i else -1, 2 * s + i % 2] for s in range(len(chunks))]
        yield path, replace(metadata, state_indices=torch.tensor(states, device=device))


def _exercise_attention(
    kernels: Kernels, shape: ModelConfig, noise: Callable[..., Tensor]
) -> Results:
    num_turned, dim = shape.num_heads + shape.num_kv_heads, shape.head_dim
    cache = kernels.allocate_cache(4, shape.num_kv_heads, dim)
    for path, metadata in _steps(kernels.device):
        qkv = noise(len(metadata.slot_mapping), num_turned + shape.num_kv_heads, dim)
        if shape.architecture.use_qk_norm:
            kernels.rms_norm_heads(qkv, noise(num_turned, dim).float() / 2, 1e-5)
        if shape.sliding_window:
            metadata = replace(metadata, key_starts=(metadata.key_ends - 18).clamp_min(0))
        angles = noise(len(qkv), shape.num_rotary_pairs)
        queries = kernels.rotate_and_cache(
            qkv, angles.cos(), angles.sin(), cache, metadata.slot_mapping
        )
        yield f"RoPE in {path}", queries
        weighted = kernels.paged_attention(queries, cache, metadata, dim**-0.5)
        if shape.architecture.attn_output_gate:
            kernels.apply_gates(weighted, noise(*weighted.shape), "sigmoid")
        yield f"attention in {path}", weighted


def _exercise_recurrence(
    kernels: Kernels, shape: GatedDeltaNetConfig, noise: Callable[..., Tensor]
) -> Results:
    conv_state, recurrent_state = kernels.allocate_states(4, shape)
    conv_weight = noise(shape.conv_kernel_size, shape.conv_dim).float() / 2
    rates = noise(2, shape.num_heads).float().abs() / 8
    for path, metadata in _steps(kernels.device):
        qkv = kernels.causal_conv1d(
            noise(len(metadata.slot_mapping), shape.conv_dim), conv_weight, conv_state, metadata
        )
        yield f"the convolution in {path}", qkv
        found = kernels.gated_delta_rule(
            qkv, noise(len(qkv), 2 * shape.num_heads), rates, recurrent_state, metadata
        )
        kernels.rms_norm_heads(found, noise(*found.shape[1:]).float() / 2, 1e-5)
        kernels.apply_gates(found.flatten(1), noise(*found.flatten(1).shape), "silu")
        yield f"the delta rule in {path}", found


def make_metadata(
    chunks: list[tuple[int, int]], tables: list[list[int]], device: torch.device
) -> AttentionMetadata:
    """Causal paging for chunks of (tokens already cached, new tokens)."""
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
