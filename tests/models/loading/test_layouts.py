"""A random matrix as AutoAWQ 0.2.9, GPTQModel 7.7 (act-order) and ModelOpt 0.49 packed it."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from foveal.config.quantization import QuantizationConfig, Scheme
from foveal.kernels.weights import dequantize
from foveal.models.loading.layouts import ModuleTensors, open_layout


@pytest.mark.parametrize("method", ["awq", "gptq", "modelopt"])
def test_a_tools_own_tensors_are_read_as_it_meant_them(method):
    stored = load_file(Path(__file__).with_name("packed_by_tools.safetensors"))
    own = {key.split(".")[1]: tensor for key, tensor in stored.items() if key.startswith(method)}
    expected, tensors = own.pop("expected"), ModuleTensors("it", "", own)
    config = QuantizationConfig(method, (("Linear", Scheme("int4", 32)),), zeros_are_one_low=True)
    weight = open_layout(tensors, config)
    torch.testing.assert_close(dequantize(weight.read()), expected)
    assert not tensors.left
    assert weight.scheme.has_columns == (method == "gptq")
