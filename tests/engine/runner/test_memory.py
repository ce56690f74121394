"""The memory plan for whole models on simulated cards, whose tensors have sizes and no data."""

import copy
import json
import sys
import weakref
from functools import cache, partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from benchmarks import qwen
from foveal import ConfigError, Settings
from foveal.engine.runner import memory, platform, profiling
from foveal.models.loading.weights import build_on_meta
from foveal.models.registry import open_model

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Triton is for Linux")

GIB, META = 2**30, torch.device("meta")


class PeakMeter(TorchDispatchMode):
    """Adds up the storages that are alive. Grids stay on the CPU, as the tower reads them."""

    held = peak = 0

    def __torch_dispatch__(self, op, _, args=(), kwargs=None):
        inputs = [x for x in tree_leaves(args) if isinstance(x, torch.Tensor)]
        if any(x.is_meta for x in inputs):
            args = tree_map_only(torch.Tensor, lambda x: x.to(META), args)
        result = op(*args, **kwargs or {})
        known = {id(x.untyped_storage()) for x in inputs}
        for x in tree_leaves(result):
            if isinstance(x, torch.Tensor) and id(storage := x.untyped_storage()) not in known:
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _add(self, num_bytes):
        self.held += num_bytes
        self.peak = max(self.peak, self.held)


def measure_peak(_, work):
    with torch.inference_mode(), PeakMeter() as meter:
        work()
    return meter.peak


class Card(str):
    """The meta device, passing for a GPU."""

    type = "cuda"


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    from triton.runtime.jit import KernelInterface

    from foveal.kernels.triton import TritonKernels

    @cache
    def load(name, dtype, encoder_dtype, is_awq=False):
        checkpoint = qwen.write_checkpoint(tmp_path_factory.mktemp("model"), name)
        if is_awq:
            stated = {"quant_method": "awq", "bits": 4, "group_size": 128}
            config = checkpoint.read_json("config.json") | {"quantization_config": stated}
            (checkpoint.folder / "config.json").write_text(json.dumps(config))
        loader = open_model(Settings(load_format="dummy"), checkpoint)
        loader.weights.load = partial(build_on_meta, loader.encoder_config.hf_config, dtype)
        if is_awq:
            loader.weights.load = partial(copy.deepcopy, loader.weights.meta_model)
        backends = [TritonKernels(META, own) for own in (dtype, encoder_dtype)]
        return loader, backends, loader.load(*backends, lambda x: x, lambda: None)

    def upload(values, _):
        return torch.from_numpy(values).to("cpu" if values.shape == (3,) else META)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(KernelInterface, "__getitem__", lambda *_: lambda *_, **__: None)
        patch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor)
        patch.setattr("foveal.models.vision.encoder.upload", upload)
        patch.setattr("foveal.models.vision.encoder._check_finite", lambda *_: None)
        # On a GPU it holds no scores, as it would here.
        patch.setattr("torch.nn.functional.scaled_dot_product_attention", lambda q, *_, **__: q + 0)
        patch.setattr(
            "foveal.models.loading.weights._fill",
            lambda weight: torch.empty_like(weight, device=META),
        )
        patch.setattr(platform, "measure_peak", measure_peak)
        yield load


def plan(load, name, gib, dtypes=(torch.bfloat16,) * 2, **options):
    """Returns the caches' sizes, the budget, and what the estimate alone had allowed for."""
    settings, (loader, backends, (model, encoder)) = Settings(**options), load(name, *dtypes)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(backends[0], "device", Card("meta"))
        limits, budget = memory.estimate(settings, loader, *backends, int(0.9 * gib * GIB))
    memory.size_caches(settings, budget)
    estimates = budget.decoder_peak, budget.encoder_bytes_per_pixel
    profiling.measure(budget, settings, limits, model, encoder, backends[0])
    config = memory.size_caches(settings, budget)
    assert estimates == pytest.approx(
        (budget.decoder_peak, budget.encoder_bytes_per_pixel), rel=0.35
    )

    # The largest image that the context admits may be larger than the one that was tried.
    encode = partial(encoder.encode_blank, budget.encoder_pixels(config.max_model_len))
    peak = max(measure_peak(META, encode), budget.decoder_peak)
    used = sum(budget.held.values()) + peak + budget.layout.count_bytes(config.num_blocks)
    assert used == pytest.approx(budget.available, rel=0.005)
    return config, budget.describe(settings, limits, config)


@pytest.mark.parametrize(
    ("name", "gib", "min_context", "min_tokens"),
    [
        ("Qwen2.5-VL-7B", 22, 14_000, 14_000),
        ("Qwen2.5-VL-7B", 23.6, 35_000, 35_000),
        ("Qwen2.5-VL-7B", 48, 128_000, 400_000),
        ("Qwen3-VL-8B", 22, 8_000, 8_000),
        ("Qwen3-VL-8B", 23.6, 12_000, 12_000),
        ("Qwen3-VL-8B", 80, 262_144, 350_000),
        ("Qwen3.5-9B", 48, 262_144, 400_000),
    ],
)
def test_a_card_is_filled_and_serves_the_longest_context_that_fits(
    load, name, gib, min_context, min_tokens
):
    config, summary = plan(load, name, gib)
    assert config.max_model_len >= min_context
    assert config.num_blocks * 16 >= max(min_tokens, config.max_model_len)
    assert (f"so it is served with {config.max_model_len:,}" in summary) == (gib < 48)


def test_an_8b_model_in_four_bits_fits_a_card_of_12_gib(load):
    config, summary = plan(load, "Qwen3-VL-8B", 12, (torch.bfloat16, torch.bfloat16, True))
    print(summary)
    assert config.max_model_len >= 8192
    assert "weights 6.8 GiB" in summary


def test_a_t4_runs_a_3b_model_with_its_encoder_in_float32(load, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 5))
    overflows = load("Qwen2.5-VL-7B", torch.bfloat16, torch.bfloat16)[
        0
    ].encoder_config.overflows_float16
    chosen = platform.choose_precision(
        Settings(), torch.device("cuda"), torch.bfloat16, False, overflows
    )
    assert (chosen.dtype, chosen.encoder_dtype) == (torch.float16, torch.float32)
    config, _ = plan(load, "Qwen2.5-VL-3B", 16, (chosen.dtype, chosen.encoder_dtype))
    assert config.max_model_len >= 32_768


def test_weights_that_fill_a_card_are_refused_with_the_figures(load):
    with pytest.raises(ConfigError, match=r"needs 1[67]\.\d GiB .* 14\.4 GiB is available"):
        plan(load, "Qwen2.5-VL-7B", 16)


def test_a_context_that_was_asked_for_is_never_shortened(load):
    with pytest.raises(ConfigError, match="use --max-model-len") as refusal:
        plan(load, "Qwen3-VL-8B", 22, max_model_len=32_768)
    suggested = int(str(refusal.value).split()[-3])
    assert plan(load, "Qwen3-VL-8B", 22, max_model_len=suggested)[0].max_model_len == suggested
