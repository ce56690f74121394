"""The memory plan for whole models on simulated cards, whose tensors have sizes and no data."""

import asyncio
import json
import os
import sys
import weakref
from dataclasses import replace
from functools import cache, partial
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks import qwen
from foveal import ConfigError, Settings
from foveal.config.sharing import NoRoomError, Sharing
from foveal.engine import client, startup
from foveal.engine.runner import memory, model_runner, platform
from foveal.engine.runner.sharing import MemoryShare
from foveal.models.registry import open_model

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Triton is for Linux")

GIB, META = 2**30, torch.device("meta")


class PeakMeter(TorchDispatchMode):
    """Adds up the card's storages that are alive."""

    held = peak = 0

    def __torch_dispatch__(self, op, _, args=(), kwargs=None):
        inputs = [x for x in tree_leaves(args) if isinstance(x, torch.Tensor)]
        result = op(*args, **kwargs or {})
        known = {id(x.untyped_storage()) for x in inputs}
        for x in tree_leaves(result):
            is_on_card = isinstance(x, torch.Tensor) and x.is_meta
            if is_on_card and id(storage := x.untyped_storage()) not in known:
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
        # Loading uses up a store, and the first loader's is needed for the estimates.
        twin = open_model(Settings(load_format="dummy"), checkpoint)
        loader.open_store = lambda: twin.weights.meta_store
        backends = [TritonKernels(META, own) for own in (dtype, encoder_dtype)]
        parts = loader.load(*backends, lambda x: x, lambda: None)
        loader.load = lambda *_: parts
        return SimpleNamespace(checkpoint=checkpoint, loader=loader, backends=backends)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(KernelInterface, "__getitem__", lambda *_: lambda *_, **__: None)
        patch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor)
        patch.setattr("foveal.models.vision.encoder._check_finite", lambda *_: None)
        # On a GPU it holds no scores, as it would here.
        patch.setattr("torch.nn.functional.scaled_dot_product_attention", lambda q, *_, **__: q + 0)
        patch.setattr(
            "foveal.models.loading.weights._fill",
            lambda weight: torch.empty_like(weight, device=META),
        )
        patch.setattr(platform, "measure_peak", measure_peak)
        yield load


class Machine:
    """A card and a model. Its engines start through the real client, but in this process."""

    def __init__(self, model, gib, patch):
        self.model = model
        self.free = self.total = int(gib * GIB)
        estimate, available_memory = memory.estimate, platform.available_memory
        machine = self

        def estimate_on_card(settings, loader, kernels, *rest):
            with patch.context() as inner:
                inner.setattr(kernels, "device", Card("meta"))
                limits, budget = estimate(settings, loader, kernels, *rest)
            self.estimated = replace(budget)
            return limits, budget

        class Process:
            child = SimpleNamespace(pid=os.getpid())

            def __init__(self, child):
                self.inbox = asyncio.Queue()

            def load(self, *message):
                engine, ready = startup.start_engine(*message)
                machine.runner = engine.runner
                self.inbox.put_nowait(ready)

        def share_card(settings, sharing, _, *rest):
            return MemoryShare(settings, sharing, torch.device("cuda:0"), *rest)

        patch.setattr(model_runner, "MemoryShare", share_card)
        patch.setattr(client, "_Process", Process)
        patch.setattr(torch.cuda, "mem_get_info", lambda _: (self.free, self.total))
        patch.setattr(platform, "claim_device", lambda *_: META)
        patch.setattr(platform, "available_memory", lambda s, _: available_memory(s, Card("meta")))
        patch.setattr(platform, "used_memory", lambda _: 0)
        patch.setattr(platform, "choose_dtype", lambda *_, **__: model.backends[0].activation_dtype)
        patch.setattr(memory, "estimate", estimate_on_card)
        patch.setattr(model_runner, "open_model", lambda *_: model.loader)
        patch.setattr(model_runner.selection, "select", lambda *_: (*model.backends, None))
        # These two read the values of logits.
        patch.setattr(model_runner.ModelRunner, "capture_graphs", lambda *_: None)
        patch.setattr(startup, "_warm_up", lambda *_: None)

    def start(self, sharing=None, **options):
        self.client = client.EngineCoreClient(
            Settings(load_format="dummy", **options), None, sharing
        )
        return self.restart()

    def restart(self):
        return asyncio.run(self.client.load(self.model.checkpoint))

    def check_budget(self, config):
        """The estimate was close, and the largest step fills the card."""
        budget = self.runner.budget
        for name in ("decoder_peak", "encoder_bytes_per_pixel"):
            assert getattr(self.estimated, name) == pytest.approx(getattr(budget, name), rel=0.35)

        # The largest image that the context admits may be larger than the one that was tried.
        encoder = self.runner.encoder_runner.encoder
        encode = partial(encoder.encode_blank, budget.encoder_pixels(config.max_model_len))
        peak = max(measure_peak(META, encode), budget.decoder_peak)
        used = sum(budget.held.values()) + peak + budget.layout.count_bytes(config.num_tokens // 16)
        assert used == pytest.approx(0.9 * self.total, rel=0.005)


@pytest.fixture
def machine(load, monkeypatch):
    def make(name, gib, dtypes=(torch.bfloat16, torch.bfloat16), is_awq=False):
        return Machine(load(name, *dtypes, is_awq), gib, monkeypatch)

    return make


def start_twice(card):
    """Returns what both starts have to report."""
    ready = card.start()
    card.check_budget(ready.cache_config)
    assert card.restart() == ready
    return ready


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
def test_a_card_is_filled_and_serves_the_longest_context_that_fits_at_every_start(
    machine, name, gib, min_context, min_tokens
):
    ready = start_twice(machine(name, gib))
    config = ready.cache_config
    assert config.max_model_len >= min_context
    assert config.num_tokens >= max(min_tokens, config.max_model_len)
    context = config.max_model_len
    said = f"served with {context:,}, and any image of over {context // 2:,} tokens is scaled down"
    assert (said in ready.summary) == (gib < 48)


@pytest.mark.parametrize(("gib", "fits"), [(80, True), (48, True), (23.6, False)])
def test_two_models_share_a_card_by_plan_or_take_turns(machine, gib, fits):
    card = machine("Qwen3-VL-8B", gib)
    alone = Sharing(16 * GIB, others_weight_bytes=(16 * GIB,), loaded=())
    first = card.start(alone, max_image_tokens=4096)
    assert card.restart().cache_config == first.cache_config
    assert first.cache_config.max_model_len >= 16_384

    card.free -= first.footprint.num_bytes
    beside = replace(alone, loaded=(first.footprint,))
    if not fits:
        with pytest.raises(NoRoomError):
            card.start(beside, max_image_tokens=4096)
        return
    second = card.start(beside, max_image_tokens=4096)
    assert second.cache_config == first.cache_config
    assert 0.8 * card.total < 2 * first.footprint.num_bytes <= 0.9 * card.total


@pytest.mark.parametrize("step", [1, -1], ids=["largest first", "smallest first"])
@pytest.mark.parametrize(
    ("gib", "weights", "options"),
    [
        (80, {"Qwen3.5-9B": 18, "Qwen2.5-VL-7B": 15.5, "Qwen2.5-VL-3B": 7}, {}),
        (48, {"Qwen3-VL-8B": 16.3, "Qwen2.5-VL-3B": 7}, {"max_model_len": 65_536}),
    ],
)
def test_models_of_different_sizes_that_fit_together_end_up_together(
    load, monkeypatch, gib, weights, options, step
):
    """One that came early may have to leave once, and then comes back in what is left."""
    loaded = {}

    def start(name):
        with monkeypatch.context() as patch:
            card = Machine(load(name, torch.bfloat16, torch.bfloat16, False), gib, patch)
            card.free -= sum(footprint.num_bytes for footprint in loaded.values())
            others = tuple(int(size * GIB) for other, size in weights.items() if other != name)
            sharing = Sharing(int(weights[name] * GIB), others, tuple(loaded.values()))
            ready = card.start(sharing, **options)
        assert ready.cache_config.max_model_len >= 16_384
        loaded[name] = ready.footprint

    first, *others, last = list(weights)[::step]
    for name in (first, *others):
        start(name)
    try:
        start(last)
    except NoRoomError:
        del loaded[first]
        start(last)
        start(first)
    assert sum(footprint.num_bytes for footprint in loaded.values()) <= 0.9 * gib * GIB


def test_an_8b_model_in_four_bits_fits_a_card_of_12_gib(machine):
    ready = start_twice(machine("Qwen3-VL-8B", 12, is_awq=True))
    assert ready.cache_config.max_model_len >= 8192
    assert "weights 6.8 GiB" in ready.summary


def test_a_t4_runs_a_3b_model_with_its_encoder_in_float32(load, machine, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 5))
    encoder = load("Qwen2.5-VL-7B", torch.bfloat16, torch.bfloat16, False).loader.encoder_config
    chosen = platform.choose_precision(
        Settings(), torch.device("cuda"), torch.bfloat16, False, encoder.overflows_float16
    )
    assert (chosen.dtype, chosen.encoder_dtype) == (torch.float16, torch.float32)
    ready = start_twice(machine("Qwen2.5-VL-3B", 16, (chosen.dtype, chosen.encoder_dtype)))
    assert ready.cache_config.max_model_len >= 32_768


def test_a_restart_keeps_its_context_when_the_free_memory_has_changed(machine):
    card = machine("Qwen2.5-VL-7B", 24)
    card.free = 21 * GIB
    context = card.start().cache_config.max_model_len
    for gib in (24, 20.9):
        card.free = int(gib * GIB)
        config = card.restart().cache_config
        assert config.num_tokens >= config.max_model_len == context

    card.free = 20 * GIB
    with pytest.raises(ConfigError, match=f"context of {context:,} tokens.*other programs"):
        card.restart()


def test_a_context_that_fits_is_not_refused_by_the_estimate(machine, monkeypatch):
    card = machine("Qwen2.5-VL-7B", 22)
    context = card.start(max_image_tokens=2**15).cache_config.max_model_len * 19 // 20
    encoder = card.model.loader.encoder_config
    estimate = encoder.estimate_bytes_per_pixel
    monkeypatch.setattr(encoder, "estimate_bytes_per_pixel", lambda dtype: 10 * estimate(dtype))
    assert card.start(max_model_len=context).cache_config.max_model_len == context
    assert card.estimated.longest_context(context) < context


def test_weights_that_fill_a_card_are_refused_with_the_figures(machine):
    with pytest.raises(ConfigError, match=r"needs 15\.\d GiB .* 14\.4 GiB is available"):
        machine("Qwen2.5-VL-7B", 16).start()


@pytest.mark.parametrize("context", [16_384, 262_144])
def test_a_context_that_was_asked_for_is_never_shortened(machine, context):
    card = machine("Qwen3-VL-8B", 22)
    with pytest.raises(ConfigError, match="use --max-model-len") as refusal:
        card.start(max_model_len=context)
    suggested = int(str(refusal.value).split()[-3])
    assert card.start(max_model_len=suggested).cache_config.max_model_len == suggested
