import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from foveal import ConfigError, Settings
from foveal.config.checkpoint import Checkpoint
from foveal.engine.runner import memory, platform, profiling
from foveal.kernels.reference import Kernels
from foveal.models.loading.weights import StoredWeights
from foveal.models.registry import open_model
from tests.engines import Run, assert_all_same, make_engine

MIB = 2**20
BYTES_PER_TOKEN = 2 * 2 * 3 * 16 * 4  # layers, keys and values, heads, width, float32


def plan(folder, available, **settings):
    """The caches that fit beside 10 MiB of weights, and the budget that they came from."""
    chosen = Settings(encoder_cache_bytes=MIB, **settings)
    model = open_model(chosen, Checkpoint.find(str(folder)))
    model.estimate_weight_bytes = lambda _: 10 * MIB
    kernels = Kernels(torch.device("cpu"), torch.float32)
    _, budget = memory.estimate(chosen, model, kernels, kernels, available)
    return memory.size_caches(chosen, budget), budget


def test_the_cache_and_the_context_shrink_to_fit_the_memory(tiny_model):
    (roomy, _), (tight, budget) = plan(tiny_model, 8192 * MIB), plan(tiny_model, 16 * MIB)
    assert roomy.max_model_len == 4096
    assert tight.max_model_len <= tight.num_tokens < 4096
    assert budget.layout.block_bytes == 16 * BYTES_PER_TOKEN
    assert (
        sum(budget.parts(tight.max_model_len).values())
        + budget.layout.count_bytes(tight.num_tokens // 16)
        <= 16 * MIB
    )


@pytest.mark.parametrize("name", ["kv_cache_tokens", "max_model_len"])
def test_a_refusal_names_a_value_that_works(tiny_model, name):
    with pytest.raises(ConfigError, match=name.replace("_", "-")) as refusal:
        plan(tiny_model, 16 * MIB, **{name: 4096})
    suggested = int(str(refusal.value).split()[-3])
    assert plan(tiny_model, 16 * MIB, **{name: suggested})[0].max_model_len == suggested


def test_a_model_that_does_not_fit_is_refused_before_its_weights_are_read(tiny_model, monkeypatch):
    monkeypatch.setattr(platform, "available_memory", lambda *_: 8 * MIB)
    monkeypatch.setattr(StoredWeights, "open_store", lambda _: pytest.fail("the weights were read"))
    with pytest.raises(ConfigError, match="8 MiB is available"):
        make_engine(tiny_model)


def test_weights_beyond_the_estimate_come_out_of_the_cache(tiny_model, monkeypatch):
    def count_blocks(num_bytes):
        readings = iter([0, num_bytes])
        monkeypatch.setattr(platform, "used_memory", lambda _: next(readings))
        engine = make_engine(tiny_model, kv_cache_tokens=None, encoder_cache_bytes=MIB)
        return engine.scheduler.kv_cache.groups[0].pool.num_blocks

    monkeypatch.setattr(platform, "available_memory", lambda *_: 100 * MIB)
    lost_blocks = count_blocks(20 * MIB) - count_blocks(80 * MIB)
    # On a CPU the cache takes half of what is left.
    assert lost_blocks == pytest.approx(30 * MIB / (16 * BYTES_PER_TOKEN), abs=1)
    with pytest.raises(ConfigError, match="before any KV cache"):
        count_blocks(100 * MIB)


def test_the_step_that_a_gpu_profiles_runs_on_every_family_and_changes_no_answer(
    seeing, monkeypatch
):
    monkeypatch.setattr(platform, "measure_peak", lambda _, work: work() or 1)
    engine = seeing.engine(max_num_seqs=3, max_num_batched_tokens=80, enforce_eager=True)
    runner = engine.runner
    parts = runner.model, runner.encoder_runner.encoder, runner.kernels
    profiling.measure(runner.budget, Settings(), engine.scheduler.config, *parts)
    assert_all_same(Run(engine, seeing.prompts[1:2], max_tokens=2), seeing.plain[1:2])


def test_missing_weights_are_not_made_up(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    weights = load_file(tiny_model / "model.safetensors")
    del weights["model.text_model.norm.weight"]
    save_file(weights, folder / "model.safetensors")
    with pytest.raises(ConfigError, match=r"text_model\.norm\.weight"):
        make_engine(folder)
    (folder / "model.safetensors").write_bytes(b"cut short")
    with pytest.raises(ConfigError, match="missing or damaged"):
        make_engine(folder)


@pytest.mark.parametrize(
    ("settings", "named"),
    [({"device": "cuda:99"}, "--device"), ({"gpu_memory_utilization": 0.5}, "--kv-cache-tokens")],
)
def test_gpu_settings_are_refused_where_they_cannot_apply(tiny_model, settings, named):
    with pytest.raises(ConfigError, match=named):
        make_engine(tiny_model, **settings)


@pytest.mark.parametrize(("capability", "wider"), [((7, 5), "float32"), ((8, 0), "bfloat16")])
def test_a_model_that_overflows_is_never_given_float16(monkeypatch, capability, wider):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    gpu = torch.device("cuda")
    assert platform.choose_dtype("auto", gpu, torch.float16) == torch.float16
    assert platform.choose_dtype("auto", gpu, torch.float16, True) == getattr(torch, wider)
    with pytest.raises(ConfigError, match=f"use --dtype {wider}"):
        platform.choose_dtype("float16", gpu, torch.float16, True)


@pytest.mark.parametrize(
    ("weight", "cause"),
    [
        ("model.text_model.layers.1.mlp.down_proj.weight", "logits were not finite.*corrupt"),
        ("model.vision_model.encoder.layers.1.mlp.fc1.weight", "fc1.weight is not finite"),
    ],
)
def test_corrupt_weights_stop_the_start(tiny_model, tmp_path, weight, cause):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    weights = load_file(tiny_model / "model.safetensors")
    weights[weight][3, 5] = torch.nan
    save_file(weights, folder / "model.safetensors")
    with pytest.raises(ConfigError, match=cause):
        make_engine(folder)
