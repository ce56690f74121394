"""The CPU's products in each arithmetic, also as compiled for CPUs with fewer instructions."""

import os
import platform
import subprocess
import sys

import pytest
import torch

from foveal.config.quantization import AT_LOAD, NVFP4, Scheme
from foveal.kernels import cpu, selection
from foveal.kernels.cpu import products, target
from foveal.kernels.precision import Precision
from foveal.kernels.quantization import quantize
from foveal.kernels.weights import Dense, dequantize
from tests.helpers import ROOT
from tests.kernels.test_backends import check

CPU = torch.device("cpu")
STORED_INTEGERS = {"gptq": Scheme("int4", 32, "float16", has_columns=True), "w8a8": Scheme("int8")}
SCHEMES = {**AT_LOAD, **STORED_INTEGERS, "nvfp4": NVFP4}
AVX2 = ["+avx", "+avx2", "+fma", "+f16c"]
OLDER_CPUS = {"plainest": [], "avx2": AVX2, "avx512": [*AVX2, "+avx512f", "+avx512bw"]}


def make_linear(weight, bias=None):
    return cpu.CpuKernels(CPU, torch.float32, products="vector").linear(weight, bias)


@pytest.mark.parametrize("name", SCHEMES)
def test_a_product_equals_that_of_the_dequantised_weight(name):
    """One input is a hundred times the others. The rotated schemes round the inputs too."""
    weight = quantize(torch.randn(150, 1100), SCHEMES[name])
    bias = torch.randn(150)
    linear = make_linear(weight, bias)
    x = torch.randn(200, 1100).index_fill(1, torch.tensor(0), 100)
    whole = linear(x)
    expected = x @ dequantize(weight).T + bias
    assert (whole - expected).norm() / expected.norm() < (0.015 if weight.is_rotated else 2e-6)


@pytest.mark.parametrize("name", SCHEMES)
@pytest.mark.parametrize("num_inputs", [1100, 1104])
def test_a_row_has_the_same_bits_in_any_batch(name, num_inputs):
    linear = make_linear(quantize(torch.randn(150, num_inputs), SCHEMES[name]), torch.randn(150))
    x = torch.randn(200, num_inputs)
    whole = linear(x)
    for num_rows in (1, 2, 3, 8, 9, 16, 17):
        assert torch.equal(linear(x[-num_rows:]), whole[-num_rows:]), f"in {num_rows} rows"


@pytest.mark.parametrize("name", STORED_INTEGERS)
@pytest.mark.parametrize("size", [1e-12, 1, 1e12])
def test_a_checkpoints_integer_codes_are_multiplied_as_finely_as_float32(name, size):
    """The inputs' sizes span many powers of ten, even within a group."""
    weight = quantize(torch.randn(150, 1104), SCHEMES[name])
    x = size * torch.randn(5, 1104) * (3 * torch.randn(1104)).exp()
    expected = x.double() @ dequantize(weight).double().T
    assert ((make_linear(weight)(x) - expected).norm(dim=1) / expected.norm(dim=1)).max() < 2e-6


@pytest.mark.parametrize("name", SCHEMES)
def test_zeros_stay_zeros_and_faults_stay_faults(name):
    x = torch.zeros(4, 45)
    x[1, 3] = torch.nan
    x[2, 44] = torch.nan
    x[3, 0] = torch.inf
    out = make_linear(quantize(torch.randn(16, 45), SCHEMES[name]))(x)
    assert not out[0].any()
    assert not out[1:].isfinite().any()


def test_bfloat16_weights_far_apart_in_size_are_kept_exactly():
    """Where they are compressed, the first blocks escape and the others mostly do not."""
    matrix = torch.randn(40, 64)
    matrix[:8, :16] *= 10 ** (8 * torch.randn(8, 16)).clamp(-30, 30)
    matrix = matrix.bfloat16()
    linear = make_linear(Dense(matrix))
    for num_rows in (1, 64):
        assert torch.equal(linear(torch.eye(64)[:num_rows]), matrix.T[:num_rows].float())


@pytest.mark.skipif(platform.machine() != "x86_64", reason="these are x86 extensions")
@pytest.mark.slow
@pytest.mark.parametrize("features", OLDER_CPUS.values(), ids=OLDER_CPUS)
def test_they_are_right_on_an_older_cpu(tmp_path, features):
    if not all(target.has(feature[1:]) for feature in features):
        pytest.skip("this CPU is older still")
    older = {
        "NUMBA_CPU_NAME": "x86-64",
        "NUMBA_CPU_FEATURES": ",".join(features),
        "NUMBA_CACHE_DIR": str(tmp_path),
    }
    command = [sys.executable, "-m", "tests.kernels.cpu.test_products", *features]
    done = subprocess.run(command, env=os.environ | older, capture_output=True, text=True, cwd=ROOT)
    assert done.returncode == 0, done.stderr


def check_as_compiled_for(features):
    """Runs in a process of its own, since Numba chooses its target on import."""
    known = [*OLDER_CPUS["avx512"], "+avx512vnni", "+avx512bf16"]
    assert [feature for feature in known if target.has(feature[1:])] == features
    torch.set_num_threads(2)
    test_a_product_equals_that_of_the_dequantised_weight("int8")
    test_a_product_equals_that_of_the_dequantised_weight("nvfp4")
    test_a_checkpoints_integer_codes_are_multiplied_as_finely_as_float32("gptq", 1)
    for name in ("int8", "nvfp4", "gptq"):
        test_a_row_has_the_same_bits_in_any_batch(name, 1104)
    test_bfloat16_weights_far_apart_in_size_are_kept_exactly()


@pytest.mark.parametrize("is_native", [False, True])
def test_bfloat16_arithmetic_is_used_only_where_it_is_quick(monkeypatch, is_native):
    if is_native and not cpu.has_bfloat16():
        pytest.skip("this CPU has no bfloat16 instructions")
    for module in (cpu, products):
        monkeypatch.setattr(module, "has_bfloat16", lambda: is_native)
    kernels, _, warning = selection.select("cpu", CPU, Precision(torch.bfloat16), check)
    x = torch.randn(40, 32)
    for weight in (Dense(torch.eye(32)), quantize(448 * torch.eye(32), Scheme("fp8"))):
        out = kernels.linear(weight)(x) / dequantize(weight)[0, 0]
        torch.testing.assert_close(out, x.bfloat16().float() if is_native else x)
    assert warning is None if is_native else "only rounds the weights" in warning


if __name__ == "__main__":
    check_as_compiled_for(sys.argv[1:])
