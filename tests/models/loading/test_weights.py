import json
import shutil
import subprocess
import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.initialization import no_init_weights

from foveal import ConfigError, Settings
from foveal.models.loading.mapped import MappedFiles
from foveal.models.loading.weights import build_on_meta
from foveal.service.input_processor import load_processor
from tests.engines import Reference, Run, make_engine
from tests.helpers import ROOT, copy_with


def test_random_weights_need_no_weight_file(case, tmp_path):
    folder = tmp_path / "model"
    shutil.copytree(case.folder, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    run = Run(make_engine(folder, load_format="dummy"), case.prompts[:2], max_tokens=3)
    assert [outputs[-1].error for outputs in run.outputs] == [None] * 2
    assert [outputs[-1].finish_reason for outputs in run.outputs] == ["length"] * 2
    assert run.tokens[0][0].top_logprobs != run.tokens[1][0].top_logprobs


@pytest.mark.parametrize(
    ("name", "changes", "reason"),
    [
        ("qwen3", {"layer_types": ["full_attention", "chunked_attention"]}, "chunked_attention"),
        ("llama", {"model_type": "minicpmv", "auto_map": {"AutoConfig": "a.B"}}, "remote code"),
        ("llama", {"model_type": "llava"}, "not in transformers' format"),
        ("gemma3_text", {"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
    ],
)
def test_an_unsupported_checkpoint_is_refused_from_its_config(
    cases, tmp_path, name, changes, reason
):
    config = json.loads((cases(name).folder / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | changes))
    with pytest.raises(ConfigError, match=f"{reason}"):
        load_processor(Settings(model=tmp_path))


@pytest.mark.parametrize(
    ("model_type", "kind"), [("paligemma", "ForConditionalGeneration"), ("gpt2", "LMHeadModel")]
)
def test_a_type_with_no_native_family_is_built_as_transformers_maps_it(model_type, kind):
    config = transformers.AutoConfig.for_model(model_type)
    assert type(build_on_meta(config, torch.float32)).__name__.endswith(kind)


def test_a_checkpoints_own_code_is_never_run(cases, tmp_path):
    case, classes = cases("llama"), {"AutoConfig": "own.A", "AutoModelForCausalLM": "own.B"}
    folder = copy_with(case.folder, tmp_path / "model", "config.json", auto_map=classes)
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    load_processor(Settings(model=folder))
    assert Run(make_engine(folder), case.prompts[:1]).tokens[0][0].id == case.plain[0][0].id
    assert not (tmp_path / "ran").exists()


def test_float32_tensors_among_bfloat16_ones_are_not_rounded(cases, tmp_path):
    case = cases("qwen3_5")
    folder = shutil.copytree(case.folder, tmp_path / "model")
    weights = load_file(case.folder / "model.safetensors")
    for name in weights:
        if name.endswith(("A_log", "linear_attn.norm.weight")):
            weights[name] = weights[name].float() * 1.0019  # just under half a bfloat16 step
    save_file(weights, folder / "model.safetensors")
    reference = Reference(folder)
    tokens = Run(make_engine(folder), case.prompts[:1]).tokens[0]
    reference.check(tokens, reference.inputs(case.chats[0]))


def test_an_image_that_is_read_at_once_must_fit_in_a_step(cases):
    with pytest.raises(ConfigError, match="use --max-num-batched-tokens 19"):
        cases("gemma3").engine(max_num_batched_tokens=16, max_num_seqs=4)


def test_mapped_tensors_equal_safetensors_own_after_their_pages_are_released(tmp_path):
    tensors = {
        "odd": torch.arange(3, dtype=torch.uint8),
        "empty": torch.empty(0, 4),
        "scalar": torch.tensor(2.5),
        "matrix": torch.randn(70, 90).bfloat16(),
    }
    save_file(tensors, tmp_path / "model.safetensors")
    files = MappedFiles()
    mapped = files.open(tmp_path / "model.safetensors")
    for _ in range(2):
        torch.testing.assert_close(mapped, tensors, rtol=0, atol=0)
        files.release_pages()


MEASURE = """
import re, sys
from pathlib import Path
from foveal.engine.runner import platform
from tests.engines import make_engine

def kibibytes(name):
    return int(re.search(name + r":\\s+(\\d+)", Path("/proc/self/status").read_text())[1])

platform.tune_process()
make_engine(sys.argv[1])  # so that the libraries and kernels are counted before, not during
Path("/proc/self/clear_refs").write_text("5")
before = kibibytes("VmRSS")
make_engine(sys.argv[2], kv_cache_tokens=64, enforce_eager=True)
print(1024 * (kibibytes("VmHWM") - before))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_shards_load_in_little_more_than_their_own_size(cases, tmp_path):
    sizes = {"hidden_size": 768, "intermediate_size": 2048, "num_attention_heads": 12}
    config = transformers.LlamaConfig(num_hidden_layers=20, tie_word_embeddings=True, **sizes)
    with no_init_weights():
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.tie_weights()
    for weight in model.requires_grad_(False).parameters():
        weight.fill_(0.01)
    model.save_pretrained(tmp_path, max_shard_size="100MB")
    shards = list(tmp_path.glob("*.safetensors"))
    command = [sys.executable, "-c", MEASURE, cases("llama").folder, tmp_path]
    ratio = int(subprocess.check_output(command, cwd=ROOT)) / sum(s.stat().st_size for s in shards)
    print(f"The peak was {ratio:.2f} times the weights.")
    assert len(shards) > 2
    assert 12 / 16 < ratio <= 1.2  # compressed weights take 12 bits
