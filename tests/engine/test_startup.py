import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from foveal import ConfigError, Settings
from foveal.engine.runner import platform
from foveal.engine.runner.memory import plan_budget
from foveal.kernels.reference import Kernels
from tests.engines import make_engine

MIB = 2**20
BYTES_PER_TOKEN = 2 * 2 * 3 * 16 * 4  # layers, keys and values, heads, width, float32


def plan(processor, available, **settings):
    kernels = Kernels(torch.device("cpu"), torch.float32)
    chosen = Settings(encoder_cache_bytes=MIB, **settings)
    return plan_budget(chosen, processor.family, kernels, 10 * MIB, available)


def test_the_cache_and_the_context_shrink_to_fit_the_memory(processor):
    roomy, tight = plan(processor, 8192 * MIB), plan(processor, 16 * MIB)
    assert roomy.capacity.max_model_len == 4096
    assert tight.capacity.max_model_len <= tight.capacity.num_blocks * 16 < 4096
    assert tight.parts["KV cache"] == tight.capacity.num_blocks * 16 * BYTES_PER_TOKEN
    assert sum(tight.parts.values()) <= 16 * MIB


@pytest.mark.parametrize("name", ["kv_cache_tokens", "max_model_len"])
def test_a_refusal_names_a_value_that_works(processor, name):
    with pytest.raises(ConfigError, match=name.replace("_", "-")) as refusal:
        plan(processor, 16 * MIB, **{name: 4096})
    suggested = int(str(refusal.value).split()[-3])
    assert plan(processor, 16 * MIB, **{name: suggested}).capacity.max_model_len == suggested


def test_a_model_that_does_not_fit_is_refused(processor):
    with pytest.raises(ConfigError, match="8 MiB is available"):
        plan(processor, 8 * MIB)


@pytest.mark.parametrize(
    "files",
    [
        {
            "memory.max": 500 * MIB,
            "memory.stat": f"anon {100 * MIB}\nfile {300 * MIB}",
            "cpu.max": "150000 100000",
        },
        {
            "memory/memory.limit_in_bytes": 500 * MIB,
            "memory/memory.stat": f"cache {300 * MIB}\nrss {100 * MIB}",
            "cpu/cpu.cfs_quota_us": 150000,
            "cpu/cpu.cfs_period_us": 100000,
        },
    ],
    ids=["cgroup v2", "cgroup v1"],
)
def test_a_containers_limits_are_read(tmp_path, files):
    assert platform.cpu_quota(tmp_path) is None
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    assert platform.free_memory(tmp_path) == 400 * MIB
    assert platform.cpu_quota(tmp_path) == 2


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
    "other", [{"kernels": "reference"}, {"device": "cuda"}, {"dtype": "float16"}]
)
def test_int8_is_refused_where_it_cannot_apply(other):
    with pytest.raises(ConfigError, match=f"int8 cannot run with --{next(iter(other))}"):
        Settings(quantization="int8", **other)
