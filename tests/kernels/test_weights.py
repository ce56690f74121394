import pytest
import torch

from foveal.config.quantization import AT_LOAD, NVFP4, Scheme
from foveal.kernels.quantization import quantize
from foveal.kernels.weights import (
    align,
    concatenate,
    dequantize,
    rotate_blocks,
    select_inputs,
    select_outputs,
)

STORED = [
    Scheme("fp8"),
    Scheme("int8", 32, "float16"),
    Scheme("int4"),
    Scheme("int4", 32, "float16", has_columns=True),
    NVFP4,
]


@pytest.mark.parametrize(("name", "most"), [("int8", 0.009), ("fp8", 0.03), ("int4", 0.09)])
def test_rounding_loses_little_even_beside_outliers(name, most):
    values = torch.randn(700, 300) * torch.rand(700, 1)
    values[:, ::50] *= 30
    weight = quantize(values, AT_LOAD[name])
    error = dequantize(weight) - values
    assert 0 < error.norm() / values.norm() < most
    stored = (weight.codes, weight.scales, weight.zeros)
    held = sum(tensor.nbytes for tensor in stored if tensor is not None)
    assert held == pytest.approx(AT_LOAD[name].count_bytes(700, 300), rel=0.07)


def test_an_input_with_small_weights_gets_a_small_part_of_the_error():
    values = torch.randn(600, 128) * torch.tensor([0.02, 1]).repeat(64)
    errors = (dequantize(quantize(values, AT_LOAD["int4"])) - values).norm(dim=0)
    assert errors[0::2].mean() < errors[1::2].mean() / 4


def test_a_rotation_is_undone_and_spreads_an_offset():
    x = torch.randn(3, 128)
    torch.testing.assert_close(rotate_blocks(rotate_blocks(x), inverse=True), x)
    assert rotate_blocks(torch.ones(1, 64)).abs().max() < 3


@pytest.mark.parametrize("scheme", [*STORED, AT_LOAD["int4"]], ids=str)
def test_selecting_and_joining_outputs_loses_nothing(scheme):
    shared = torch.rand(70) + 0.5
    weights = [quantize(size * torch.randn(6, 70), scheme, None, shared) for size in (1, 100)]
    outputs = torch.tensor([7, 0, 11, 3])
    chosen = select_outputs(concatenate(weights), outputs)
    torch.testing.assert_close(
        dequantize(chosen), torch.cat(list(map(dequantize, weights)))[outputs]
    )


@pytest.mark.parametrize("scheme", STORED, ids=str)
@pytest.mark.parametrize(
    "inputs", [range(32, 96), range(16, 100), range(37, 43), range(1)], ids=str
)
def test_any_run_of_inputs_can_be_selected(scheme, inputs):
    weight = quantize(torch.randn(5, 100), scheme)
    parts = [select_inputs(weight, run) for run in (inputs, range(100))]
    assert torch.equal(dequantize(parts[0]), dequantize(weight)[:, inputs.start : inputs.stop])
    if scheme.has_columns:
        assert all(map(torch.equal, map(dequantize, align(parts)), map(dequantize, parts)))
