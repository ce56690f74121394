"""Each backend against the reference, and the reference's attention against the formula."""

import sys
from dataclasses import replace
from functools import partial

import pytest
import torch

from foveal import ConfigError
from foveal.config.cache import AttentionSpec
from foveal.config.model import GatedDeltaNetConfig, ModelConfig
from foveal.kernels import selection
from foveal.kernels.cpu import CpuKernels
from foveal.kernels.precision import Precision
from foveal.kernels.reference import Kernels
from foveal.kernels.selection import make_metadata
from foveal.kernels.weights import Dense

CPU = torch.device("cpu")
TRITON_DEVICE = torch.device("cuda") if torch.cuda.is_available() else CPU
LINUX = pytest.mark.skipif(sys.platform != "linux", reason="Triton is for Linux")


@pytest.fixture(
    params=[
        pytest.param(("cpu", CPU, torch.float32), id="cpu"),
        pytest.param(("triton", TRITON_DEVICE, torch.float32), id="triton", marks=LINUX),
        pytest.param(("triton", TRITON_DEVICE, torch.float16), id="triton-float16", marks=LINUX),
    ]
)
def kernels(request):
    name, device, dtype = request.param
    return selection.build(name, device, Precision(dtype))


def agree(kernels, compute):
    """`compute(backend, noise)` gives the same for `kernels` and the reference."""
    results = []
    for backend in (kernels, Kernels(kernels.device, kernels.dtype)):
        torch.manual_seed(0)
        results.append(compute(backend, partial(noise_for, kernels)))
    tolerance = 3e-5 if kernels.dtype == torch.float32 else 2e-2
    torch.testing.assert_close(*results, atol=tolerance, rtol=tolerance)


def noise_for(kernels, *shape):
    return torch.randn(shape).to(kernels.device, kernels.dtype)


@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("rows", [1, 2, 3, 5, 6, 7, 8, 97, 200])
def test_matrix_product_loses_nothing(stored, rows):
    weight, bias, x = torch.randn(150, 70).to(stored), torch.randn(150), torch.randn(rows, 70)
    expected = (x.double() @ weight.double().T + bias).float()
    linear = CpuKernels(CPU, torch.float32).linear(Dense(weight), bias)
    torch.testing.assert_close(linear(x), expected, atol=3e-5, rtol=1e-5)
    assert torch.equal(linear(x)[-1:], linear(x[-1:])), "a row must not depend on its batch"


def test_weights_are_rounded_only_when_asked():
    weight = torch.randn(64, 16)
    exact, rounded = (
        CpuKernels(CPU, dtype).linear(Dense(weight))(torch.eye(16))
        for dtype in (torch.float32, torch.bfloat16)
    )
    assert torch.equal(exact, weight.T)
    assert torch.equal(rounded, weight.T.bfloat16().float())


@pytest.mark.parametrize("width", [96, 100])
def test_norms(kernels, width):
    def compute(backend, noise):
        residual, weight, heads = noise(5, width), noise(width), noise(5, 3, width)
        backend.rms_norm_heads(heads, noise(2, width).float(), 1e-5)
        first = backend.fused_add_rms_norm(residual, None, weight, 1e-5)
        second = backend.fused_add_rms_norm(residual, noise(5, width), weight, 1e-5)
        layer_norm = backend.layer_norm(residual + 9, weight, noise(width), 1e-5)
        return first, second, residual, heads, layer_norm

    agree(kernels, compute)


@pytest.mark.filterwarnings("ignore:overflow encountered in exp")  # the interpreter's NumPy
@pytest.mark.parametrize("width", [1040, 24])
@pytest.mark.parametrize("scale", [1, 40])
def test_activations(kernels, width, scale):
    def compute(backend, noise):
        gates = [
            backend.act_and_mul(scale * noise(3, 2 * width), kind) for kind in ("silu", "gelu_tanh")
        ]
        for gating in ("silu", "sigmoid"):
            gates.append(noise(3, width))
            backend.apply_gates(gates[-1], scale * noise(3, width), gating)
        return [x / scale for x in (*gates, backend.gelu(scale * noise(2, width)))]

    agree(kernels, compute)


def test_a_nan_is_not_laundered_by_an_activation():
    kernels = CpuKernels(CPU, torch.float32)
    assert kernels.gelu(torch.full((16,), torch.nan)).isnan().all()


@pytest.mark.parametrize("head_dim", [16, 72])
def test_encoder_attention(kernels, head_dim):
    agree(
        kernels,
        lambda backend, noise: backend.encoder_attention(*noise(3, 2, 53, 3, head_dim), 0.2),
    )


def bidirectional(metadata):
    """The first chunk's tokens all see each other."""
    ends, length = metadata.key_ends.clone(), metadata.query_start_loc[1]
    ends[:length] = ends[length - 1]
    return replace(metadata, key_ends=ends)


def windowed(metadata):
    return replace(metadata, key_starts=(metadata.key_ends - 23).clamp_min(0))


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "pairs", "mask"),
    [
        (9, 3, 64, 32, replace),
        (5, 5, 24, 12, windowed),
        (7, 1, 32, 8, bidirectional),
    ],
)
def test_paged_attention(kernels, heads, kv_heads, head_dim, pairs, mask):
    steps = [
        [(0, 150), (0, 1), (0, 17)],
        [(150, 37), (1, 1), (17, 15)],
        [(187, 1), (2, 1), (32, 1)],
    ]

    def compute(backend, noise):
        tables = torch.randperm(36).view(3, 12).tolist()
        cache, results = backend.allocate_kv_cache(AttentionSpec(kv_heads, head_dim), 36), []
        for half in cache:
            half.fill_(torch.nan)  # as a failed request might leave it
        for chunks in [*steps, [(188, 1)]]:
            metadata = mask(make_metadata(chunks, tables[: len(chunks)], backend.device))
            qkv = noise(len(metadata.slot_mapping), heads + 2 * kv_heads, head_dim)
            angles = noise(len(qkv), pairs)
            queries = backend.rotate_and_cache(
                qkv, angles.cos(), angles.sin(), cache, metadata.slot_mapping
            )
            results += [queries, backend.paged_attention(queries, cache, metadata, head_dim**-0.5)]
        return results

    agree(kernels, compute)


@pytest.mark.parametrize(
    "shape", [GatedDeltaNetConfig(2, 4, 24, 32, 4), GatedDeltaNetConfig(1, 1, 9, 7, 2)], ids=str
)
def test_recurrence(kernels, shape):
    steps = [  # chunks, and their slots; the last has a row of padding
        ([(0, 19), (0, 1)], [[-1, 0], [-1, 1]]),
        ([(19, 1), (1, 2)], [[0, 2], [1, 3]]),
        ([(19, 1), (3, 1), (0, 1)], [[0, 1], [3, 2], [-1, -1]]),
    ]

    def compute(backend, noise):
        conv_state, recurrent_state = (
            half.fill_(torch.nan) for half in backend.allocate_states(shape.cache_spec, 5)
        )
        conv_weight, rates = (
            noise(shape.conv_kernel_size, shape.conv_dim),
            noise(2, shape.num_heads).abs(),
        )
        results = []
        for chunks, slots in steps:
            metadata = make_metadata(chunks, [[0, 0]] * len(chunks), backend.device)
            metadata = replace(metadata, state_indices=torch.tensor(slots, device=backend.device))
            x, gates = (
                noise(len(metadata.slot_mapping), n) for n in (conv_weight.shape[1], rates.numel())
            )
            qkv = backend.causal_conv1d(x, conv_weight.float(), conv_state, metadata)
            found = backend.gated_delta_rule(
                qkv, gates, rates.float() / 9, recurrent_state, metadata
            )
            results += [qkv[:20], found[: 2 if len(chunks) == 3 else None]]
        assert conv_state[-1].isnan().all()
        assert recurrent_state[-1].isnan().all()
        return results

    agree(kernels, compute)


def test_a_padding_row_writes_nothing(kernels):
    cache, noise = kernels.allocate_kv_cache(AttentionSpec(2, 16), 2), partial(noise_for, kernels)
    for half in cache:
        half.zero_()
    slots = torch.tensor([-1], device=kernels.device)
    kernels.rotate_and_cache(noise(1, 6, 16), noise(1, 8), noise(1, 8), cache, slots)
    assert not any(half.any() for half in cache)


def test_reference_attention_is_the_formula():
    reference, qkv = Kernels(CPU, torch.float32), torch.randn(40, 8, 16)
    cache, metadata = (
        reference.allocate_kv_cache(AttentionSpec(2, 16), 3),
        make_metadata([(0, 40)], [[2, 0, 1]], CPU),
    )
    unturned = torch.ones(40, 8), torch.zeros(40, 8)
    queries = reference.rotate_and_cache(qkv, *unturned, cache, metadata.slot_mapping)
    out = reference.paged_attention(queries, cache, metadata, 0.25).view(40, 4, 16)
    for token, head in [(0, 0), (17, 1), (39, 3)]:
        keys, values = qkv[: token + 1, 4 + head // 2], qkv[: token + 1, 6 + head // 2]
        expected = (keys @ qkv[token, head] * 0.25).softmax(0) @ values
        torch.testing.assert_close(out[token, head], expected)


CONFIG = ModelConfig(
    hidden_size=96,
    intermediate_size=160,
    num_heads=6,
    num_kv_heads=3,
    head_dim=16,
    num_rotary_pairs=8,
)


def test_wrong_numbers_over_a_cached_prefix_are_caught_at_start_up(monkeypatch):
    def forgetful(self, queries, cache, metadata, scale):
        if metadata.key_ends[0] > metadata.max_query_len:  # there is a cached prefix
            metadata = replace(metadata, key_starts=metadata.key_ends - 1)
        return attend(self, queries, cache, metadata, scale)

    attend = CpuKernels.paged_attention
    monkeypatch.setattr(CpuKernels, "paged_attention", forgetful)
    kernels, warning = selection.select("auto", CPU, Precision(torch.float32), CONFIG)
    assert kernels.name == "reference"
    assert "cached prefix" in warning
    with pytest.raises(ConfigError, match="cached prefix"):
        selection.select("cpu", CPU, Precision(torch.float32), CONFIG)


def test_triton_needs_a_gpu(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(ConfigError, match="use --kernels cpu"):
        selection.select("triton", CPU, Precision(torch.float32), CONFIG)
