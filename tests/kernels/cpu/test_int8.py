import os
import subprocess
import sys

import pytest
import torch

from foveal.kernels import cpu, selection
from foveal.kernels.precision import Precision
from foveal.kernels.weights import Dense, quantize
from tests.kernels.test_backends import check

CPU = torch.device("cpu")


def int8_linear(weight, bias=None):
    return cpu.CpuKernels(CPU, torch.float32).linear(quantize(Dense(weight), "int8"), bias)


@pytest.mark.parametrize("rows", [1, 2, 3, 8, 97])
@pytest.mark.parametrize("depth", [71, 640])
def test_only_the_weights_rounding_is_lost(rows, depth):
    """These weights are whole steps already. One activation is a hundred times the others."""
    torch.manual_seed(0)
    steps = torch.randint(-127, 128, (600, depth)).index_fill(1, torch.tensor(1), 127)
    weight, bias = steps * (torch.rand(600, 1) / 1000), torch.randn(600)
    x = torch.randn(rows, depth).index_fill(1, torch.tensor(0), 100)
    linear = int8_linear(weight, bias)
    torch.testing.assert_close(linear(x), x @ weight.T + bias, atol=0.01, rtol=0)
    assert torch.equal(linear(x)[-1:], linear(x[-1:])), "a row must not depend on its batch"


def test_the_longest_sums_do_not_overflow():
    linear = int8_linear(torch.ones(16, 30_000))
    torch.testing.assert_close(
        linear(torch.ones(1, 30_000)), torch.full((1, 16), 3e4), rtol=1e-3, atol=0
    )


def test_zeros_stay_zeros_and_faults_stay_faults():
    x = torch.zeros(4, 35)
    x[1, 3], x[2, 34], x[3, 0] = torch.nan, torch.nan, torch.inf
    out = int8_linear(torch.randn(16, 35))(x)
    assert not out[0].any()
    assert not out[1:].isfinite().any()


def test_it_is_right_on_a_cpu_without_avx2(tmp_path):
    plainest = {"NUMBA_CPU_NAME": "generic", "NUMBA_CACHE_DIR": str(tmp_path)}
    test = f"{__file__}::test_only_the_weights_rounding_is_lost"
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-n0", test],
        env=os.environ | plainest,
        capture_output=True,
    )
    assert b"10 passed" in done.stdout, done.stdout.decode()


@pytest.mark.parametrize("is_native", [False, True])
def test_bfloat16_arithmetic_is_used_only_where_it_is_quick(monkeypatch, is_native):
    monkeypatch.setattr(cpu, "has_bfloat16", lambda: is_native)
    kernels, _, warning = selection.select("cpu", CPU, Precision(torch.bfloat16), check)
    out = kernels.encoder_linear(Dense(torch.randn(32, 32)))(torch.randn(40, 32))
    assert torch.equal(out, out.bfloat16().float()) == is_native
    assert warning is None if is_native else "only rounds the weights" in warning
