"""bfloat16 weights in 12 bits, which have to give the very bits that 16 do."""

import pytest
import torch

from foveal.kernels import cpu
from foveal.kernels.cpu import compression
from foveal.kernels.weights import Dense

pytestmark = pytest.mark.skipif(not compression.is_supported(), reason="it needs AVX2")
CPU = torch.device("cpu")


def count_bytes(linear):
    return linear._words.nbytes + linear._high_bytes.nbytes


def every_finite_number():
    numbers = torch.arange(2**16).short().view(torch.bfloat16)
    return numbers.where(numbers.isfinite(), 0)[torch.randperm(2**16)].view(-1, 128)


def codes_that_spell_the_marker():
    """Sixteen high bytes, of which the rarest has the last code and fills a block."""
    highs = torch.randint(48, 63, (64, 512))
    highs[:16, :8] = 63
    return (highs * 256 + torch.randint(256, highs.shape)).short().view(torch.bfloat16)


MATRICES = {
    "usual": lambda: 0.02 * torch.randn(256, 512),
    "odd sides": lambda: torch.randn(151, 1101),
    "one output": lambda: torch.randn(1, 3),
    "half zeros": lambda: torch.randn(80, 64).relu(),
    "every finite number": every_finite_number,
    "the marker": codes_that_spell_the_marker,
    "at an odd address": lambda: torch.randn(1 + 64 * 64).bfloat16()[1:].view(64, 64),
    "some columns": lambda: torch.randn(64, 99).bfloat16()[:, 3:67],
}


@pytest.mark.parametrize("name", MATRICES)
def test_every_weight_comes_back(monkeypatch, name):
    monkeypatch.setattr(compression, "_WEIGHTS_AT_ONCE", 2**14)
    matrix = MATRICES[name]().bfloat16()
    linear = cpu.CpuKernels(CPU, torch.float32).linear(Dense(matrix))
    ones = torch.eye(matrix.shape[1])
    assert torch.equal(linear(ones), matrix.T.float())
    for height in (1, 2, 4, 8):
        assert torch.equal(torch.cat(list(map(linear, ones.split(height)))), matrix.T.float())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_products_have_the_bits_of_uncompressed_weights(monkeypatch, dtype):
    """Each expert is four times the size of the one before, though they share a table."""
    kernels = cpu.CpuKernels(CPU, dtype)
    experts = [Dense((4**i * torch.randn(150, 1100)).bfloat16()) for i in range(4)]
    compressed = kernels.grouped_linear(experts)
    monkeypatch.setattr(compression, "is_supported", lambda: False)
    plain = kernels.grouped_linear(experts)
    assert count_bytes(compressed) < count_bytes(plain) * 1.1
    for num_tokens in (1, 3, 9, 100):
        x = torch.randn(num_tokens, 1100)
        routing = kernels.route(torch.randn(num_tokens, 4), torch.ones(4), 2)
        assert torch.equal(compressed(x, routing), plain(x, routing))


@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float16, torch.float32])
def test_weights_trained_in_bfloat16_shrink_whichever_type_they_were_saved_in(stored):
    matrix = (0.02 * torch.randn(512, 2048)).bfloat16().to(stored)
    linear = cpu.CpuKernels(CPU, torch.float32).linear(Dense(matrix))
    assert 1.5 < count_bytes(linear) / matrix.numel() < compression.BYTES_PER_WEIGHT


@pytest.mark.parametrize("stored", [torch.float16, torch.float32])
def test_one_finer_weight_keeps_a_matrix_in_its_own_type(stored):
    matrix = torch.randn(600, 16).bfloat16().to(stored)
    matrix[-1, -1] = 1 + torch.finfo(stored).eps
    linear = cpu.CpuKernels(CPU, torch.float32).linear(Dense(matrix))
    assert torch.equal(linear(torch.eye(16)), matrix.T.float())
