from functools import partial

import pytest
import torch

from foveal.kernels import selection
from foveal.kernels.precision import Precision
from foveal.kernels.weights import Dense, concatenate, dequantize, quantize, select_outputs
from tests.kernels.test_backends import CONFIG, CPU, check

FORMATS = pytest.mark.parametrize("quantization", [None, "int8"])


def test_int8_is_within_half_a_step_of_each_value():
    values = torch.randn(700, 30) * torch.rand(700, 1)
    error = (dequantize(quantize(Dense(values), "int8")) - values).abs()
    assert (error <= values.abs().amax(1, keepdim=True) / 127 * 0.501).all()


@FORMATS
def test_selecting_and_joining_outputs_loses_nothing(quantization):
    weights = [quantize(Dense(scale * torch.randn(6, 5)), quantization) for scale in (1, 100)]
    outputs = torch.tensor([7, 0, 11, 3])
    chosen = select_outputs(concatenate(weights), outputs)
    assert type(chosen) is type(weights[0])
    assert torch.equal(dequantize(chosen), torch.cat(list(map(dequantize, weights)))[outputs])


@FORMATS
@pytest.mark.parametrize("kv_cache_dtype", [torch.float32, torch.float16])
def test_the_weights_format_and_the_caches_type_are_independent(quantization, kv_cache_dtype):
    precision = Precision(torch.float32, quantization, kv_cache_dtype)
    kernels, *_ = selection.select("cpu", CPU, precision, partial(check, quantization=quantization))
    keys, _ = kernels.allocate_kv_cache(CONFIG.attention_spec, 1)
    assert keys.itemsize == kv_cache_dtype.itemsize


def test_one_backend_runs_dense_and_quantised_weights_side_by_side():
    kernels, dense = (
        selection.build("cpu", CPU, Precision(torch.float32)),
        Dense(torch.randn(8, 16)),
    )
    exact, rounded = (kernels.linear(w)(torch.eye(16)).T for w in (dense, quantize(dense, "int8")))
    assert torch.equal(exact, dense.values)
    assert 0 < (rounded - exact).abs().max() < 0.02
