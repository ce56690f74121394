"""Products through oneDNN equal plain torch's, to the precision that each kind promises."""

import pytest
import torch

from foveal.config.quantization import AT_LOAD, NVFP4, Scheme
from foveal.kernels.cpu import CpuKernels, onednn, products
from foveal.kernels.cpu.products import Choice, Product
from foveal.kernels.quantization import quantize
from foveal.kernels.reference import Kernels
from foveal.kernels.segments import Segments
from foveal.kernels.weights import Dense, dequantize, select_outputs
from tests.engines import Run
from tests.helpers import matrix
from tests.kernels.cpu import brgemm

CPU = torch.device("cpu")
REFERENCE = Kernels(CPU, torch.float32)
# A scheme, the product that takes it, and the most that a row may be off.
CASES = {
    "exact": (None, Product.ONEDNN_SPLIT, 1e-5),
    "int8": (AT_LOAD["int8"], Product.ONEDNN_INT8, 0.015),
    "bfloat16": (None, Product.ONEDNN_BFLOAT16, 0.004),
    "int8 in bfloat16": (AT_LOAD["int8"], Product.ONEDNN_BFLOAT16, 0.005),
    "int4": (AT_LOAD["int4"], Product.ONEDNN_BFLOAT16, 0.005),
    "fp8": (AT_LOAD["fp8"], Product.ONEDNN_BFLOAT16, 0.005),
    "gptq": (Scheme("int4", 48, "float16", has_columns=True), Product.ONEDNN_BFLOAT16, 0.005),
    "nvfp4": (NVFP4, Product.ONEDNN_BFLOAT16, 0.005),
}
each_case = pytest.mark.parametrize("name", matrix(CASES, quick=["exact", "int8", "bfloat16"]))


@pytest.fixture(autouse=True)
def on_any_cpu(monkeypatch):
    """Gives each function that this CPU cannot run a stand-in, so the code around it still runs."""
    functions = brgemm.find_functions()
    monkeypatch.setattr(onednn, "find_functions", lambda: functions)
    monkeypatch.setattr(onednn, "supports", lambda _: True)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def make_weight(name, num_outputs, num_inputs):
    scheme, _, _ = CASES[name]
    values = torch.randn(num_outputs, num_inputs)
    return quantize(values, scheme) if scheme else Dense(values.bfloat16())


def on_onednn(linear, name):
    linear.choice = Choice(linear.choice.few_rows, many_rows=CASES[name][1])
    return linear


def worst_error(result, expected):
    return ((result - expected).norm(dim=-1) / expected.norm(dim=-1)).max()


@each_case
def test_a_product_of_any_shape(name, two_threads):
    """None of these fills its last tile, and some have several blocks and bands."""
    kernels = CpuKernels(CPU, torch.float32, products="vector")
    for num_rows, num_inputs, num_outputs in [(33, 45, 16), (113, 1100, 150), (1300, 520, 70)]:
        weight = make_weight(name, num_outputs, num_inputs)
        bias = torch.randn(num_outputs)
        x = torch.randn(num_rows, num_inputs)
        expected = x.double() @ dequantize(weight).double().T + bias
        result = on_onednn(kernels.linear(weight, bias), name)(x)
        assert worst_error(result, expected) < CASES[name][2]
        activated = on_onednn(kernels.linear_gelu(weight, bias), name)(x)
        torch.testing.assert_close(activated, REFERENCE.gelu(result))


@each_case
def test_experts_with_no_rows_or_many(name):
    kernels = CpuKernels(CPU, torch.float32, products="vector")
    whole = make_weight(name, 5 * 80, 200)
    weights = [select_outputs(whole, slice(i, i + 80)) for i in range(0, 400, 80)]
    logits = torch.randn(150, 5) + torch.tensor([9, -99, 0, -2, 0])
    routing = kernels.route(logits, torch.ones(5), top_k=2)
    x = torch.randn(150, 200)
    result = on_onednn(kernels.grouped_linear(weights), name)(x, routing)
    assert worst_error(result, REFERENCE.grouped_linear(weights)(x, routing)) < CASES[name][2]


@each_case
def test_a_row_that_is_not_finite_spoils_itself_alone(name):
    linear = CpuKernels(CPU, torch.float32, products="vector").linear(make_weight(name, 16, 45))
    x = torch.zeros(40, 45)
    x[1, 3] = torch.nan
    x[19, 44] = torch.inf
    out = on_onednn(linear, name)(x)
    assert not out[[1, 19]].isfinite().any()
    assert not out[[0, *range(2, 19), *range(20, 40)]].any()


@pytest.mark.parametrize("head_dim", [8, 64, 72, 80])
def test_attention_over_segments_of_any_length(head_dim, two_threads, monkeypatch):
    monkeypatch.setattr(products, "has_bfloat16", lambda: True)
    kernels = CpuKernels(CPU, torch.bfloat16, products="onednn")
    assert kernels.tuner.choose_for_attention(head_dim) is Product.ONEDNN_BFLOAT16
    segments = Segments.of([1, 19, 64, 129, 300], CPU)
    q, k, v = torch.randn(3, 513, 3, head_dim)
    k[1:20] = torch.nan  # which no other segment may read
    operands = (q, k, v, segments, segments, head_dim**-0.5)
    result = kernels.encoder_attention(*operands)
    expected = REFERENCE.encoder_attention(*operands)
    torch.testing.assert_close(result, expected, atol=0.03, rtol=0.01, equal_nan=True)


def test_an_exact_answer_is_still_transformers_own(cases):
    case = cases("idefics3")
    engine = case.engine(cpu_products="onednn")
    assert engine.runner.model._head.choice.many_rows is Product.ONEDNN_SPLIT
    (tokens,) = Run(engine, case.prompts[1:2]).tokens
    case.reference.check(tokens, case.reference.inputs(case.chats[1]))
