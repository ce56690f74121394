"""A layer gets the product that was measured to be fastest. Here the measurements are scripted."""

import pytest
import torch

from foveal import ConfigError, Settings
from foveal.config.quantization import AT_LOAD
from foveal.engine.runner import platform
from foveal.kernels import selection
from foveal.kernels.cpu import CpuKernels, onednn, products, rates, tuner
from foveal.kernels.cpu.products import Choice, Product
from foveal.kernels.precision import Precision
from foveal.kernels.quantization import quantize
from foveal.kernels.weights import Dense

CPU = torch.device("cpu")
CANDIDATES = [Product.BFLOAT16, Product.FLOAT32, Product.ONEDNN_BFLOAT16]
WEIGHT = Dense(torch.randn(512, 256).bfloat16())


class Machine:
    """Has every product. Each gives ones, at its rate in `rates`, unless it is `broken`."""

    def __init__(self, monkeypatch, folder):
        self.path = folder / "rates.json"
        self.rates = dict.fromkeys(Product, 100.0)
        self.broken = None
        self.num_timings = 0
        trial = tuner._Trial(lambda product: torch.ones(4) + (product is self.broken), 1)
        monkeypatch.setattr(onednn, "supports", lambda _: True)
        monkeypatch.setattr(products, "has_bfloat16", lambda: True)
        monkeypatch.setattr(rates, "_find_path", lambda: self.path)
        monkeypatch.setattr(rates, "measure", self.measure)
        monkeypatch.setattr(tuner.Tuner, "_make_linear_trial", lambda *_: trial)

    def measure(self, runs, num_operations):
        self.num_timings += 1
        return {key: self.rates[key if isinstance(key, Product) else key[1]] for key in runs}

    def choose(self, dtype=torch.bfloat16, setting="auto"):
        return CpuKernels(CPU, dtype, products=setting).linear(WEIGHT).choice


@pytest.fixture
def machine(monkeypatch, tmp_path):
    return Machine(monkeypatch, tmp_path)


@pytest.mark.parametrize(
    ("found", "expected"),
    [
        ((500, 280, 530), Choice(Product.BFLOAT16, Product.BFLOAT16)),  # within the noise
        ((110, 150, 600), Choice(Product.FLOAT32, Product.ONEDNN_BFLOAT16)),
        ((110, 150, 120), Choice(Product.FLOAT32, Product.FLOAT32)),
    ],
)
def test_the_fastest_is_chosen_once_and_kept(machine, found, expected):
    machine.rates |= dict(zip(CANDIDATES, found, strict=True))
    assert machine.choose() == expected
    machine.rates = dict.fromkeys(Product, 1.0)
    assert machine.choose() == expected


def test_ranks_that_start_together_take_the_first_ones_rates(machine):
    first, second = (CpuKernels(CPU, torch.bfloat16) for _ in range(2))
    machine.rates[Product.FLOAT32] = 122
    choice = first.linear(WEIGHT).choice
    machine.rates[Product.FLOAT32] = 118
    assert second.linear(WEIGHT).choice == choice == Choice(Product.FLOAT32, Product.FLOAT32)


def test_a_decode_step_of_experts_expands_no_weight():
    choice = Choice(Product.INT8, Product.ONEDNN_INT8)
    assert choice.for_batch(num_tokens=32, rows_per_expert=2) is Product.INT8
    assert choice.for_batch(num_tokens=512, rows_per_expert=32) is Product.ONEDNN_INT8


def test_a_corrupt_weight_leaves_no_rates_behind(machine, monkeypatch):
    trial = tuner._Trial(lambda _: torch.full([4], torch.nan), 1)
    monkeypatch.setattr(tuner.Tuner, "_make_linear_trial", lambda *_: trial)
    machine.choose()
    assert not machine.path.exists()


def test_the_exact_mode_never_gets_a_product_that_rounds(machine):
    machine.rates |= {Product.ONEDNN_BFLOAT16: 600, Product.ONEDNN_SPLIT: 300}
    assert machine.choose().many_rows is Product.ONEDNN_BFLOAT16
    assert machine.choose(torch.float32) == Choice(Product.FLOAT32, Product.ONEDNN_SPLIT)


def test_a_product_that_gives_wrong_results_is_never_chosen(machine):
    machine.broken = Product.ONEDNN_BFLOAT16
    machine.rates[machine.broken] = 900
    assert machine.choose().many_rows is Product.BFLOAT16


@pytest.mark.parametrize(
    "text",
    [
        "",
        '{"the default": {"vector float32": 0}}',
        '{"a": 1}',
        "[1]",
        '{"a": {"abacus": 1}}',
        "\udcff",
    ],
)
def test_a_damaged_file_is_timed_again(machine, text):
    machine.path.write_text(text, errors="surrogateescape")
    assert (machine.choose(), machine.choose()) == (machine.choose(),) * 2
    assert machine.num_timings == 1
    assert "the default" not in rates.RateStore().rates


def test_the_setting_pins_the_choice(machine):
    machine.rates[Product.FLOAT32] = 900
    assert machine.choose(setting="vector").many_rows is Product.BFLOAT16
    assert machine.choose(setting="onednn").many_rows is Product.ONEDNN_BFLOAT16
    assert machine.num_timings == 0


def test_a_setting_that_cannot_be_honoured_is_refused(monkeypatch):
    monkeypatch.setattr(onednn, "supports", lambda operands: operands == "int8")
    precision = Precision(torch.float32, cpu_products="onednn")
    for name, cause in [("auto", "needs a CPU with"), ("reference", "does nothing on")]:
        with pytest.raises(ConfigError, match=f"--cpu-products.* {cause}"):
            selection.select(name, CPU, precision, check=lambda *_: None)


def test_a_cpu_with_vnni_alone_gives_onednn_only_int8(monkeypatch):
    monkeypatch.setattr(onednn, "supports", lambda operands: operands == "int8")
    assert products.list_for_linear("int8", True, False) == [Product.INT8, Product.ONEDNN_INT8]
    assert products.list_for_linear("int4", True, False) == [Product.INT8]
    assert products.list_for_linear("bfloat16", False, False) == [Product.FLOAT32]
    kernels = CpuKernels(CPU, torch.float32, is_approximate=True, products="onednn")
    linear = kernels.linear(quantize(WEIGHT.values, AT_LOAD["int8"]))
    assert linear.choice.many_rows is Product.ONEDNN_INT8


def test_only_a_mode_that_was_found_faster_is_advised(machine):
    def advice():
        kernels = CpuKernels(CPU, torch.float32)
        return platform.suggest_faster(Settings(), kernels, Precision(torch.float32))

    assert "foveal doctor times" in advice()
    machine.rates[Product.INT8] = 300
    CpuKernels(CPU, torch.float32).tuner.time_modes()
    assert advice().endswith("use --quantization int8")
    machine.rates[Product.INT8] = 100
    CpuKernels(CPU, torch.float32).tuner.time_modes()
    assert advice() is None
