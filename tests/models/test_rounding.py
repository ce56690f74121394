"""What rounding a dense checkpoint at load costs, in error and in bytes."""

import torch
import transformers

from foveal.config.quantization import AT_LOAD, Scheme
from foveal.kernels.quantization import quantize
from foveal.kernels.reference import Kernels
from foveal.kernels.weights import dequantize
from foveal.models.layers.linear import LinearFactory
from foveal.models.loading.store import WeightStore
from foveal.models.loading.weights import RandomWeights
from foveal.models.sizes import count_weight_bytes

KERNELS = Kernels(torch.device("cpu"), torch.float32)


def test_int4_beats_the_best_single_range():
    torch.manual_seed(0)
    values = torch.randn(500, 64)
    low, high = values.aminmax(dim=1, keepdim=True)

    def error_with(reach):
        step = reach * (high - low) / 15
        zero = (7.5 - (low + high) / (2 * step)).round()
        return (((values / step + zero).round().clamp(0, 15) - zero) * step - values).square().sum()

    error = (dequantize(quantize(values, Scheme("int4", 64))) - values).square().sum()
    assert error < 0.98 * min(map(error_with, torch.linspace(0.8, 1, 21)))


def test_an_mlps_huge_activation_does_not_multiply_the_rounding_error():
    """Real models have a few such neurons, whose gate and up rows are both large."""
    torch.manual_seed(0)
    layers = [torch.nn.Linear(*shape, bias=False) for shape in [(64, 256), (64, 256), (256, 64)]]
    gate, up, down = (layer.requires_grad_(False) for layer in layers)
    gate.weight[7] *= 10
    up.weight[7] *= 10
    x = torch.randn(100, 64)
    hidden = torch.nn.functional.silu(gate(x)) * up(x)
    expected = down(hidden)
    alone = KERNELS.linear(quantize(down.weight, AT_LOAD["int4"]))
    linears = LinearFactory(WeightStore(torch.nn.Sequential(*layers)), KERNELS, AT_LOAD["int4"])
    _, informed = linears.build_mlp([gate, up], down)
    assert (informed(hidden) - expected).norm() < 0.4 * (alone(hidden) - expected).norm()


def test_int4_reads_no_more_for_a_token_than_q4_k_m():
    """These are the sizes of SmolVLM-256M, for which Q4_K_M reads 98.94 MiB."""
    config = transformers.LlamaConfig(
        vocab_size=49_280,
        hidden_size=576,
        intermediate_size=1536,
        num_hidden_layers=30,
        num_attention_heads=9,
        num_key_value_heads=3,
    )
    table_bytes = 4 * 49_280 * 576
    num_bytes = count_weight_bytes(RandomWeights(config, None), AT_LOAD["int4"], KERNELS)
    assert 95 < (num_bytes - table_bytes) / 2**20 <= 98.94
