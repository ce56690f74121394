"""Each backend against the reference, and the reference's attention against the formula."""

import sys
from dataclasses import replace
from functools import partial

import pytest
import torch

from foveal import ConfigError
from foveal.config.cache import AttentionSpec
from foveal.config.model import GatedDeltaNetConfig, ModelConfig, MoeConfig
from foveal.config.quantization import AT_LOAD, NVFP4, Scheme
from foveal.kernels import checks, selection
from foveal.kernels.cpu import CpuKernels
from foveal.kernels.precision import Precision
from foveal.kernels.quantization import quantize
from foveal.kernels.reference import AttentionMetadata, Kernels, KVScales
from foveal.kernels.segments import Segments
from foveal.kernels.weights import Dense, dequantize

CPU = torch.device("cpu")
make_metadata = AttentionMetadata.causal
TRITON_DEVICE = torch.device("cuda") if torch.cuda.is_available() else CPU
SCHEMES = [
    AT_LOAD["int8"],
    Scheme("fp8", 128),
    Scheme("int4", 32, "float16", has_columns=True),
    NVFP4,
]
LINUX = pytest.mark.skipif(sys.platform != "linux", reason="Triton is for Linux")
WIDE = [LINUX, pytest.mark.slow]


@pytest.fixture(
    params=[
        pytest.param(("cpu", CPU, torch.float32), id="cpu"),
        pytest.param(("triton", TRITON_DEVICE, torch.float32), id="triton", marks=LINUX),
        pytest.param(("triton", TRITON_DEVICE, torch.float16), id="triton-float16", marks=WIDE),
        pytest.param(("triton", TRITON_DEVICE, torch.bfloat16), id="triton-bfloat16", marks=WIDE),
    ]
)
def kernels(request, monkeypatch):
    name, device, dtype = request.param
    if dtype == torch.bfloat16 and device == CPU:
        teach_the_interpreter_bfloat16(monkeypatch)
    return selection.build(name, device, Precision(dtype))


def teach_the_interpreter_bfloat16(monkeypatch):
    """It would multiply the bits as integers, and it rounds slowly and towards zero."""
    import triton.language as tl
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    def cast(self, x, target, cast=InterpreterBuilder.cast_impl):
        if x.dtype.scalar == tl.bfloat16:
            x = TensorHandle((x.data.astype("uint32") << 16).view("float32"), tl.float32)
        if target.scalar != tl.bfloat16:
            return cast(self, x, target)
        bits = torch.tensor(x.data).bfloat16().view(torch.uint16)
        return TensorHandle(bits.numpy(), tl.bfloat16)

    def dot(self, a, b, *rest, dot=InterpreterBuilder.create_dot):
        return dot(self, cast(self, a, tl.float32), cast(self, b, tl.float32), *rest)

    def compute(self, a, b, operation, compute=InterpreterBuilder.binary_op):
        if a.dtype.scalar != tl.bfloat16:
            return compute(self, a, b, operation)
        wide = compute(self, cast(self, a, tl.float32), cast(self, b, tl.float32), operation)
        return cast(self, wide, tl.bfloat16)

    monkeypatch.setattr(InterpreterBuilder, "binary_op", compute)
    monkeypatch.setattr(InterpreterBuilder, "cast_impl", cast)
    monkeypatch.setattr(InterpreterBuilder, "create_dot", dot)


def agree(kernels, compute):
    """`compute(backend, noise)` gives the same for `kernels` and the reference."""
    results = []
    for backend in (kernels, Kernels(kernels.device, kernels.dtype)):
        torch.manual_seed(0)
        results.append(compute(backend, partial(noise_for, kernels)))
    tolerance = {torch.float32: 3e-5, torch.float16: 2e-2, torch.bfloat16: 8e-2}[kernels.dtype]
    torch.testing.assert_close(*results, atol=tolerance, rtol=tolerance)


def quick_writer(backend):
    """The interpreter is slow to write a cache, and Triton's layout is the reference's."""
    return backend if backend.name == "cpu" else Kernels(backend.device, backend.dtype)


def noise_for(kernels, *shape):
    return torch.randn(shape).to(kernels.device, kernels.dtype)


@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("rows", [1, 2, 3, 5, 6, 7, 8, 97, 200])
def test_matrix_product_loses_nothing(stored, rows):
    weight = torch.randn(150, 70).to(stored)
    bias = torch.randn(150)
    x = torch.randn(rows, 70)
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
        residual = noise(5, width)
        weight = noise(width)
        heads = noise(5, 3, width)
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
        for gating in ("silu", "sigmoid", "gelu_tanh"):
            gates.append(noise(3, width))
            backend.apply_gates(gates[-1], scale * noise(3, width), gating)
        return [x / scale for x in (*gates, backend.gelu(scale * noise(2, width)))]

    agree(kernels, compute)


def test_a_nan_is_not_laundered_by_an_activation():
    kernels = CpuKernels(CPU, torch.float32)
    assert kernels.gelu(torch.full((16,), torch.nan)).isnan().all()


@pytest.mark.parametrize("head_dim", [16, 72])
@pytest.mark.parametrize("lengths", [[64, 64, 3, 1, 40], [53, 200]], ids=["windows", "images"])
def test_encoder_attention_keeps_segments_apart(kernels, head_dim, lengths):
    segments = Segments.of(lengths, kernels.device)
    q, k, v = noise_for(kernels, sum(lengths), 3, 2, head_dim).unbind(1)
    v[-1] = torch.nan  # as a damaged neighbour's might be

    def compute(backend, _):
        if backend is kernels:
            return backend.encoder_attention(q, k, v, segments, segments, 0.2)[: -lengths[-1]]
        heads = [x.float().transpose(0, 1).split(lengths, 1)[:-1] for x in (q, k, v)]
        parts = [(q @ k.mT * 0.2).softmax(-1) @ v for q, k, v in zip(*heads, strict=True)]
        return torch.cat(parts, 1).transpose(0, 1).to(backend.dtype)

    agree(kernels, compute)


def bidirectional(metadata):
    """The first chunk's tokens all see each other."""
    ends = metadata.key_ends.clone()
    length = metadata.queries.lengths[0]
    ends[:length] = ends[length - 1]
    return replace(metadata, key_ends=ends)


def windowed(metadata):
    return replace(metadata, key_starts=(metadata.key_ends - 23).clamp_min(0))


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "pairs", "mask"),
    [
        (6, 2, 64, 32, replace),
        (3, 3, 24, 12, windowed),
        (7, 1, 128, 64, bidirectional),
        (2, 1, 256, 32, windowed),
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
        cache = backend.allocate_kv_cache(AttentionSpec(kv_heads, head_dim), 36)
        results = []
        for half in cache:
            half.fill_(torch.nan)  # as a failed request might leave it
        for chunks in [*steps, [(188, 1)]]:
            metadata = mask(make_metadata(chunks, tables[: len(chunks)], backend.device))
            qkv = noise(len(metadata.slot_mapping), heads + 2 * kv_heads, head_dim)
            angles = noise(len(qkv), pairs)
            queries = (backend if results else quick_writer(backend)).rotate_and_cache(
                qkv, angles.cos(), angles.sin(), cache, metadata.slot_mapping
            )
            results += [queries, backend.paged_attention(queries, cache, metadata, head_dim**-0.5)]
        return results

    agree(kernels, compute)


@pytest.mark.parametrize(
    "shape", [GatedDeltaNetConfig(2, 4, 24, 32, 4), GatedDeltaNetConfig(1, 1, 9, 7, 2)], ids=str
)
def test_recurrence(two_threads, kernels, shape):
    steps = [  # chunks, and their slots. The third has a row of padding, and the fourth has drafts.
        ([(0, 75), (0, 1)], [[-1, 0], [-1, 1]]),
        ([(19, 1), (1, 2)], [[0, 2], [1, 3]]),
        ([(19, 1), (3, 1), (0, 1)], [[0, 1], [3, 2], [-1, -1]]),
        ([(20, 1)] * 7, [[1, 0], [0, 3], [3, 4], [4, 5], [5, 6], [2, 7], [7, 8]]),
        ([(24, 1), (5, 1)], [[5, 0], [7, 1]]),
    ]

    def compute(backend, noise):
        conv_state, recurrent_state = (
            half.fill_(torch.nan) for half in backend.allocate_states(shape.cache_spec, 10)
        )
        conv_weight = noise(shape.conv_kernel_size, shape.conv_dim)
        rates = noise(2, shape.num_heads).abs()
        results = []
        for chunks, slots in steps:
            metadata = make_metadata(chunks, [[0] * 5] * len(chunks), backend.device)
            metadata = replace(metadata, state_indices=torch.tensor(slots, device=backend.device))
            x, gates = (
                noise(len(metadata.slot_mapping), n) for n in (conv_weight.shape[1], rates.numel())
            )
            qkv = backend.causal_conv1d(x, conv_weight.float(), conv_state, metadata)
            found = backend.gated_delta_rule(
                qkv, gates, rates.float() / 9, recurrent_state, metadata
            )
            results += [qkv, found[: 2 if len(chunks) == 3 else None]]
        assert conv_state[-1].isnan().all()
        assert recurrent_state[-1].isnan().all()
        return results

    agree(kernels, compute)


def test_the_delta_rule_is_stable_when_a_key_repeats_and_nothing_fades(kernels):
    shape = GatedDeltaNetConfig(1, 1, 128, 128, 4)

    def compute(backend, noise):
        state = backend.allocate_states(shape.cache_spec, 1)[1]
        metadata = make_metadata([(0, 70)], [[0] * 5], backend.device)
        metadata = replace(metadata, state_indices=torch.tensor([[-1, 0]], device=backend.device))
        qkv = torch.cat([noise(1, 128).repeat(70, 2), noise(70, 128)], 1)
        gates = noise(70, 2) + 9
        rates = noise(2, 1).float() * 0
        return 11 * backend.gated_delta_rule(qkv, gates, rates, state, metadata)

    agree(kernels, compute)


def test_a_long_context_is_split_and_joined_beside_short_and_padded_rows(kernels):
    if kernels.name == "triton":
        kernels._tiling._num_multiprocessors = 100

    def compute(backend, noise):
        cache = backend.allocate_kv_cache(AttentionSpec(1, 128), 141)
        tables = torch.randperm(141).repeat(3, 1).tolist()
        slots = make_metadata([(0, 2250)], tables[:1], backend.device).slot_mapping
        quick_writer(backend).rotate_and_cache(
            noise(2250, 4, 128), noise(2250, 64) / 2, noise(2250, 64) / 2, cache, slots
        )
        metadata = make_metadata([(2249, 1), (2, 1), (0, 1)], tables, backend.device)
        metadata.key_ends[2] = 0
        queries = noise(3, 2, 128)
        results = []
        for metadata.key_starts[0] in (0, 1001):
            long, short, _ = backend.paged_attention(queries, cache, metadata, 128**-0.5)
            results += [10 * long, short]
        return results

    agree(kernels, compute)


@LINUX
def test_one_long_context_in_a_large_batch_gets_the_spare_programs(monkeypatch):
    """There are more sequences than the kernel counts at once, and one has several new tokens."""
    from foveal.kernels.triton import attention

    kernels = selection.build("triton", TRITON_DEVICE, Precision(torch.float32))
    kernels._tiling._num_multiprocessors = 2
    spans = []
    join = attention.join_parts.run
    note = lambda *args, **named: (spans.append(args[2].tolist()), join(*args, **named))  # noqa: E731
    monkeypatch.setattr(attention.join_parts, "run", note)

    def compute(backend, noise):
        cache = backend.allocate_kv_cache(AttentionSpec(1, 16), 250)
        for half in cache:
            half.copy_(noise(*half.shape))
        chunks = [(1, 1)] * 5 + [(7, 3)] + [(1, 1)] * 124 + [(3999, 1), (2, 1)]
        metadata = make_metadata(chunks, [list(range(250))] * len(chunks), backend.device)
        return backend.paged_attention(noise(len(chunks) + 2, 2, 16), cache, metadata, 1.0)

    agree(kernels, compute)
    assert spans[0][129:] == [[129, 1], [130, 8], [138, 1]]


@LINUX
@pytest.mark.parametrize("capability", [(8, 0), (9, 0)], ids=["as bytes", "as fp8"])
def test_fp8_weights_and_keys_are_read_on_each_kind_of_gpu(monkeypatch, capability):
    """The queries and the scales are both outside the range of float16, which fp8 widens to."""
    from foveal.kernels.triton.tiling import Gpu

    if torch.cuda.is_available():
        pytest.skip("a GPU is of one kind")
    teach_the_interpreter_bfloat16(monkeypatch)
    monkeypatch.setattr(Gpu, "of", lambda _: Gpu(capability, 4))
    torch.manual_seed(0)
    kernels = selection.build("triton", CPU, Precision(torch.float16))
    for scheme in (Scheme("fp8"), Scheme("fp8", 128), NVFP4):
        weight = quantize(torch.randn(20, 528) / 5000, scheme)
        x = 100 * torch.randn(3, 528).half()
        expected = x.float() @ dequantize(weight).T
        torch.testing.assert_close(kernels.linear(weight)(x).float(), expected, atol=2e-3, rtol=0)

    precision = Precision(torch.bfloat16, kv_cache_dtype=torch.float8_e4m3fn)
    backends = [selection.build(name, CPU, precision) for name in ("triton", "reference")]
    cache = backends[0].allocate_kv_cache(AttentionSpec(1, 32), 3)
    for half in cache:
        half.copy_(torch.randn(half.shape))
    metadata = make_metadata([(40, 1), (20, 4)], [[2, 0, 1]] * 2, CPU)
    queries = 2**17 * torch.randn(5, 2, 32).bfloat16()
    results = [one.paged_attention(queries, cache, metadata, 2**-19) for one in backends]
    torch.testing.assert_close(*results, atol=0.02, rtol=0.02)


@LINUX
def test_a_mixed_step_launches_only_programs_that_have_work(monkeypatch):
    from foveal.kernels.triton import TritonKernels, attention

    grids = {}
    for name in ("decode", "join_parts", "prefill"):
        note = lambda *_, grid, name=name, **__: grids.update({name: grid})  # noqa: E731
        monkeypatch.setattr(getattr(attention, name), "run", note)
    kernels = TritonKernels(CPU, torch.bfloat16)
    metadata = make_metadata([(5, 1)] * 127 + [(0, 8065)], [[0] * 512] * 128, CPU)
    cache = kernels.allocate_kv_cache(AttentionSpec(4, 128), 1)
    kernels.paged_attention(torch.empty(8192, 28, 128, dtype=torch.bfloat16), cache, metadata, 1)
    assert grids["prefill"] == (-(-8065 * 7 // 128), 4)
    assert grids["decode"] == (127 + 4, 4)  # the interpreter has four multiprocessors


def test_gemmas_pointwise_steps(kernels):
    def compute(backend, noise):
        residual = noise(3, 48)
        backend.add_and_scale(residual, noise(3, 48), 0.7)
        turned = noise(3, 19, 24)
        backend.rotate(turned, noise(3, 9), noise(3, 9), num_heads=17)
        return residual, turned, backend.soft_cap(9 * noise(2, 32), 3.0)

    agree(kernels, compute)


@pytest.mark.parametrize(("num_tokens", "top_k"), [(1, 3), (5, 1), (75, 2)])
def test_experts(kernels, num_tokens, top_k):
    """The sizes are no multiples of any block, and the last expert is never chosen."""

    def compute(backend, noise):
        first = noise(7, 40, 72) / 8
        second = noise(7, 72, 40) / 6
        logits = noise(num_tokens, 7)
        x = noise(num_tokens, 72)
        scales = noise(7).float()
        logits[:, 6] = -99
        first[6] = torch.nan
        second[6] = torch.nan
        shared = noise(num_tokens, 72), noise(num_tokens, 1)
        if backend is kernels:
            routing = backend.route(logits, scales, top_k)
            rows = x
            for weight in (first, second):
                rows = backend.grouped_linear(list(map(Dense, weight)))(rows, routing)
            return backend.combine_experts(rows, routing, shared)
        ranked = logits.float().softmax(-1).sort(descending=True, stable=True)
        shares, chosen = (part[:, :top_k] for part in ranked)
        weights = shares / shares.sum(1, keepdim=True) * scales[chosen]
        products = (second.float() @ first.float())[chosen]
        routed = torch.einsum("tk,tkoi,ti->to", weights, products, x.float())
        return (routed + shared[0] * shared[1].sigmoid()).to(x.dtype)

    agree(kernels, compute)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's NumPy
def test_routing_stays_in_bounds_whatever_the_logits(kernels):
    logits = torch.tensor([[torch.nan] * 5, [-torch.inf] * 5, [0, 1, torch.inf, torch.nan, 1]])
    routing = kernels.route(
        logits.to(kernels.device, kernels.dtype), torch.ones(5, device=kernels.device), 2
    )
    assert sorted(routing.order.tolist()) == list(range(6))
    assert routing.offsets[[0, -1]].tolist() == [0, 6]


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_packed_weights_and_experts_equal_their_dequantised_ones(kernels, scheme):
    if kernels.dtype == torch.float16 and scheme != NVFP4:
        pytest.skip("the interpreter is slow, and bfloat16 takes the same path")
    checks.check_scheme(kernels, scheme, MoeConfig(3, 2, 16))


def test_a_scale_in_the_wrong_group_is_caught_at_start_up():
    class Careless(Kernels):
        def linear(self, weight, bias=None):
            return super().linear(replace(weight, scales=weight.scales.roll(1, 1)), bias)

    with pytest.raises(ArithmeticError, match="the int4 product"):
        checks.check_scheme(Careless(CPU, torch.bfloat16), AT_LOAD["int4"])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float8_e4m3fn], ids=str)
@pytest.mark.parametrize("name", ["cpu", pytest.param("triton", marks=LINUX)])
def test_a_narrow_cache_rounds_as_torch_does(monkeypatch, name, dtype):
    """Each token attends to itself alone. The values are each fp8, the ties and some too large."""
    if name == "triton":
        teach_the_interpreter_bfloat16(monkeypatch)
    device = TRITON_DEVICE if name == "triton" else CPU
    kernels = selection.build(name, device, Precision(torch.float32, kv_cache_dtype=dtype))
    exact = torch.arange(256).byte().view(torch.float8_e4m3fn).float().nan_to_num(1000)
    values = torch.stack([exact, (exact + exact.roll(1)) / 2, exact * 1.0321]).view(6, 1, 128)
    metadata = make_metadata([(0, 6)], [[0]], device)
    scales = KVScales(4.0, 2.0)
    metadata.key_starts.copy_(metadata.key_ends - 1)
    cache = kernels.allocate_kv_cache(AttentionSpec(1, 128), 1)
    zeros = torch.zeros(6, 1, device=device)
    qkv = torch.cat([values * 0, values, 2 * values], 1).to(device)
    queries = kernels.rotate_and_cache(qkv, zeros + 1, zeros, cache, metadata.slot_mapping, scales)
    out = kernels.paged_attention(queries, cache, metadata, 1.0, scales).cpu()
    bound = torch.finfo(dtype).max
    torch.testing.assert_close(out, 2 * values[:, 0].clamp(-bound, bound).to(dtype).float())


def test_a_padding_row_writes_nothing(kernels):
    cache = kernels.allocate_kv_cache(AttentionSpec(2, 16), 2)
    noise = partial(noise_for, kernels)
    for half in cache:
        half.zero_()
    slots = torch.tensor([-1], device=kernels.device)
    kernels.rotate_and_cache(noise(1, 6, 16), noise(1, 8), noise(1, 8), cache, slots)
    assert not any(half.any() for half in cache)


def test_reference_attention_is_the_formula():
    reference = Kernels(CPU, torch.float32)
    qkv = torch.randn(40, 8, 16)
    cache = reference.allocate_kv_cache(AttentionSpec(2, 16), 3)
    metadata = make_metadata([(0, 40)], [[2, 0, 1]], CPU)
    unturned = torch.ones(40, 8), torch.zeros(40, 8)
    queries = reference.rotate_and_cache(qkv, *unturned, cache, metadata.slot_mapping)
    out = reference.paged_attention(queries, cache, metadata, 0.25).view(40, 4, 16)
    for token, head in [(0, 0), (17, 1), (39, 3)]:
        keys = qkv[: token + 1, 4 + head // 2]
        values = qkv[: token + 1, 6 + head // 2]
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


def check(kernels, encoder_kernels):
    checks.check_decoder(kernels, CONFIG)
    checks.check_encoder(encoder_kernels, 16)


def test_losing_a_few_keys_of_a_long_context_is_caught_even_in_bfloat16():
    class Forgetful(Kernels):
        def paged_attention(self, queries, cache, metadata, *scales):
            metadata = replace(metadata, key_ends=metadata.key_ends.clamp_max(4000))
            return super().paged_attention(queries, cache, metadata, *scales)

    with pytest.raises(ArithmeticError, match="a long decode"):
        checks.check_decoder(Forgetful(CPU, torch.bfloat16), CONFIG)


def test_wrong_numbers_over_a_cached_prefix_are_caught_at_start_up(monkeypatch):
    def forgetful(self, queries, cache, metadata, *scales):
        if metadata.key_ends[-1] > metadata.queries.max_length:  # there is a cached prefix
            metadata = replace(metadata, key_starts=metadata.key_ends - 1)
        return attend(self, queries, cache, metadata, *scales)

    attend = CpuKernels.paged_attention
    monkeypatch.setattr(CpuKernels, "paged_attention", forgetful)
    kernels, _, warning = selection.select("auto", CPU, Precision(torch.float32), check)
    assert kernels.name == "reference"
    assert "cached prefix" in warning
    with pytest.raises(ConfigError, match="cached prefix"):
        selection.select("cpu", CPU, Precision(torch.float32), check)


def test_triton_needs_a_gpu(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(ConfigError, match="use --kernels cpu"):
        selection.select("triton", CPU, Precision(torch.float32), check)


@pytest.mark.parametrize(("num_slots", "max_rank"), [(1, 1), (2, 18)])
def test_adapters_equal_the_reference(kernels, num_slots, max_rank):
    checks.check_lora(kernels, num_slots, max_rank)
