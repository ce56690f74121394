"""A quantised checkpoint gives the answers of its dequantised weights in transformers."""

import re
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
import transformers
from transformers.initialization import no_init_weights

from foveal import ConfigError, Settings
from foveal.config.checkpoint import Checkpoint
from foveal.engine.startup import start_engine
from foveal.models.registry import open_model
from foveal.service.input_processor import load_processor
from tests.engines import Reference, Run, make_engine
from tests.helpers import ROOT, copy_with
from tests.models.generic.catalogue import CHANGES
from tests.models.generic.compare import QUESTIONS, make_prompt
from tests.models.generic.shrink import build
from tests.models.loading.test_weights import MEASURE
from tests.models.loading.writers import FORMATS, edit, write_pair
from tests.models.test_sharding import sharded_engine  # noqa: F401

LAYER = "model.layers.1.mlp.down_proj"


def assert_equals_twin(engine, plain, case):
    reference, run = Reference(plain), Run(engine, case.prompts[:2], max_tokens=3)
    for tokens, chat in zip(run.tokens, case.chats, strict=False):
        reference.check(tokens, reference.inputs(chat), 4e-4)


@pytest.mark.parametrize("name", FORMATS)
def test_every_format(cases, tmp_path, name):
    """The head is quantised too, and q, k and v have biases."""
    packed, plain = write_pair((case := cases("qwen2")).folder, tmp_path, name)
    assert_equals_twin(engine := make_engine(packed), plain, case)
    assert engine.runner.graphs
    assert engine.runner.precision.schemes


@pytest.mark.parametrize(
    ("model", "name", "options"),
    [
        ("qwen3_vl_moe", "fp8", {"stacks": True}),
        ("qwen3_vl_moe", "awq", {}),
        ("qwen3_5_moe", "modelopt mixed", {}),
        ("qwen3_5_moe", "gptq", {}),
        ("gemma4", "NVFP4", {}),
        ("gemma4-small", "W8A8", {}),
        ("glm4v", "W4A16_ASYM", {}),
        ("idefics3", "FP8_DYNAMIC", {"skip": "position"}),
    ],
)
@pytest.mark.parametrize("num_ranks", [1, 2])
def test_experts_towers_and_ranks(cases, tmp_path, sharded_engine, model, name, options, num_ranks):  # noqa: F811
    """A rank's columns begin inside a group."""
    packed, plain = write_pair((case := cases(model)).folder, tmp_path, name, **options)
    own = SimpleNamespace(folder=packed, engine=lambda **settings: make_engine(packed, **settings))
    assert_equals_twin(sharded_engine(own, 2) if num_ranks > 1 else own.engine(), plain, case)


@pytest.mark.slow
@pytest.mark.parametrize(("model", "name"), [("qwen3_5_moe", "gptq"), ("qwen2", "modelopt mixed")])
def test_on_tritons_kernels(cases, tmp_path, monkeypatch, model, name):
    monkeypatch.setattr("foveal.kernels.checks._compare", lambda *_: None)  # it is slow here
    packed, plain = write_pair((case := cases(model)).folder, tmp_path, name)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    engine = make_engine(
        packed, kernels="triton", device=device, dtype="float32", enforce_eager=True
    )
    reference, chat = Reference(plain), case.chats[1]
    reference.check(
        Run(engine, case.prompts[1:2], max_tokens=2).tokens[0], reference.inputs(chat), 2e-3
    )


@pytest.mark.filterwarnings("ignore:__array__ implementation:DeprecationWarning")
@pytest.mark.parametrize(("model", "name"), [("mistral3", "gptq"), ("glm4v_moe", "modelopt FP8")])
def test_on_the_generic_backend(tmp_path, model, name):
    source = build(tmp_path / "source", model_type=model, **CHANGES[model])
    packed, plain = write_pair(source, tmp_path, name)
    _, prompt = make_prompt(load_processor(Settings(model=packed)), QUESTIONS[1])
    ours, theirs = (
        Run(make_engine(own), [prompt], max_tokens=3).tokens[0] for own in (packed, plain)
    )
    assert [t.id for t in ours] == [t.id for t in theirs]
    assert [t.logprob for t in ours] == pytest.approx([t.logprob for t in theirs], abs=4e-4)


@pytest.mark.parametrize(
    ("name", "leaf", "change", "fault"),
    [
        (
            "modelopt FP8",
            "weight_scale",
            None,
            "weight .* is of type float8_e4m3fn, with no scales",
        ),
        ("modelopt FP8", "weight_scale", lambda t: t * torch.inf, "weight_scale .* is not finite"),
        ("modelopt FP8", "weight", lambda t: t.bfloat16(), "weight .* is of type bfloat16"),
        ("fp8", "weight", lambda t: t.fill_(torch.nan), "weight .* is not finite"),
        ("fp8", "weight_scale_inv", lambda t: t[1:], r"weight_scale_inv .* shape \[3, 5\]"),
        ("fp8", "weight_scale_inv", lambda t: t[:, 1:], "weight_scale_inv .* has 4 groups"),
        ("awq", "qzeros", None, "qzeros .* is missing"),
        ("awq", "qweight", lambda t: t.long(), "qweight .* is of type int64"),
        ("awq", "pre_quant_scale", lambda _: torch.ones(160), "pre_quant_scale; check"),
        ("gptq", "g_idx", lambda t: t + 1, "g_idx .* does not put 32 inputs"),
        ("gptq", "bias", lambda _: torch.ones(96), "bias; check"),
        ("W4A16", "weight_shape", lambda t: t * 2, "weight_packed .* shape"),
        ("NVFP4", "weight_global_scale", lambda t: t * 0, "weight_global_scale .* is not finite"),
        ("NVFP4", "weight_packed", None, "weight .* is missing"),
    ],
)
def test_a_damaged_tensor_is_named(cases, tmp_path, monkeypatch, name, leaf, change, fault):
    def damage(tensors):
        before = tensors.pop(key := f"{LAYER}.{leaf}", None)
        tensors.update({key: change(before).contiguous()} if change else {})

    monkeypatch.setattr("foveal.kernels.checks._compare", lambda *_: None)
    packed, _ = write_pair(cases("qwen2").folder, tmp_path, name)
    with pytest.raises(ConfigError, match=f"{LAYER}.{fault}"):
        make_engine(edit(packed, damage))


def test_modelopts_other_spellings_of_its_config_and_experts(cases, tmp_path):
    def by_projection(tensors):
        for key in list(tensors):
            new_key = re.sub(r"experts\.(\d+)\.(\w+)\.", r"experts.\2.\1.", key)
            tensors[new_key] = tensors.pop(key)
        assert any(".experts.gate_proj.2.weight" in key for key in tensors)

    case = cases("qwen3_vl_moe")
    packed, plain = write_pair(case.folder, tmp_path, "modelopt FP8")
    stated = {"quant_library": "MODELOPT", "quant_algo": "fp8"}
    packed = copy_with(packed, tmp_path / "other", "config.json", quantization_config=stated)
    assert_equals_twin(make_engine(edit(packed, by_projection)), plain, case)


def test_a_missing_expert_is_named(cases, tmp_path):
    packed, _ = write_pair(cases("qwen3_5_moe").folder, tmp_path, "awq")
    edit(packed, lambda all: [all.pop(key) for key in list(all) if ".experts.2.up_proj" in key])
    with pytest.raises(ConfigError, match=r"experts\.gate_up_proj .* number 2 is missing"):
        make_engine(packed)


def test_scales_are_never_ignored_when_the_file_that_explains_them_is_lost(cases, tmp_path):
    packed, _ = write_pair(cases("qwen2").folder, tmp_path, "modelopt FP8")
    (packed / "hf_quant_config.json").unlink()
    with pytest.raises(ConfigError, match=r"\.weight .* is of type float8_e4m3fn"):
        make_engine(packed)


def test_a_dense_checkpoints_unused_tensor_is_named(cases, tmp_path):
    folder = shutil.copytree(cases("llama").folder, tmp_path / "model")
    edit(folder, lambda tensors: tensors.update({f"{LAYER}.lora_A.weight": torch.ones(2, 2)}))
    with pytest.raises(ConfigError, match=f"does not use, such as {LAYER}.lora_A"):
        make_engine(folder)


@pytest.mark.parametrize("model_impl", ["native", "transformers"])
def test_an_fp8_cache_uses_the_checkpoints_scales(cases, tmp_path, model_impl):
    """The values here are thousands of times their usual size, and far beyond fp8's range."""

    def enlarge(tensors):
        for key in [
            key
            for key in tensors
            if re.search(r"(?<!vision_model.encoder)\.layers.*v_proj.weight$", key)
        ]:
            owner = key.removesuffix("v_proj.weight")
            tensors[f"{owner}v_proj.weight_scale"] *= 4096
            tensors[f"{owner}o_proj.weight_scale"] /= 4096
            tensors[f"{owner}k_proj.k_scale"] = torch.tensor(0.02)
            tensors[f"{owner}v_proj.v_scale"] = torch.tensor(100.0)

    def error(**settings):
        engine = make_engine(packed, model_impl=model_impl, **settings)
        token = Run(engine, case.prompts[:1], max_tokens=1, top_logprobs=20).tokens[0][0]
        return sum(abs(value - exact[0, i]) for i, value in token.top_logprobs) / 20

    packed, plain = write_pair((case := cases("idefics3")).folder, tmp_path, "modelopt FP8")
    reference = Reference(plain)
    _, exact = reference.generate(reference.inputs(case.chats[0]), 1)
    edit(packed, enlarge)
    assert error() < 1e-3 < error(kv_cache_dtype="fp8") < 0.15
    if model_impl == "native":
        edit(packed, lambda all: [all.pop(key) for key in list(all) if key.endswith("v_scale")])
        assert error(kv_cache_dtype="fp8") > 0.3


@pytest.mark.parametrize("name", ["awq", "modelopt mixed", "fp8"])
def test_random_weights_have_the_checkpoints_format_and_the_start_names_it(cases, tmp_path, name):
    packed, _ = write_pair(cases("qwen3_5_moe").folder, tmp_path, name)
    (packed / "model.safetensors").unlink()
    settings = Settings(device="cpu", kv_cache_tokens=64, load_format="dummy")
    _, ready = start_engine(settings, Checkpoint.find(str(packed)))
    assert {"awq": "int4", "fp8": "fp8"}.get(name, "NVFP4") in ready.summary.splitlines()[0]


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_loading_takes_little_more_than_the_files_and_the_plan_knows_it(cases, tmp_path):
    sizes = {"hidden_size": 1024, "intermediate_size": 2048, "num_attention_heads": 16}
    sizes["num_key_value_heads"] = 1  # so that the KV cache is small beside the weights
    config = transformers.LlamaConfig(num_hidden_layers=1, vocab_size=512, **sizes)
    with no_init_weights():
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float16)
    for weight in model.requires_grad_(False).parameters():
        weight.normal_(0, 0.02)
    model.config.num_hidden_layers = num_layers = 40
    model.save_pretrained(tmp_path / "source")

    def repeat(tensors):
        for key in [key for key in tensors if ".layers.0." in key]:
            tensors |= {
                key.replace(".0.", f".{i}."): tensors[key].clone() for i in range(num_layers)
            }

    packed = edit(write_pair(tmp_path / "source", tmp_path, "awq")[0], repeat)
    small, _ = write_pair(cases("llama").folder, tmp_path / "small", "awq")
    size = (packed / "model.safetensors").stat().st_size
    peak = int(subprocess.check_output([sys.executable, "-c", MEASURE, small, packed], cwd=ROOT))
    print(f"The peak was {peak / size:.2f} times the weights.")
    assert 0.9 < peak / size < 1.25
    loader = open_model(Settings(), Checkpoint.find(str(packed)))
    assert loader.estimate_weight_bytes(make_engine(small).runner.kernels) == pytest.approx(
        size, rel=0.05
    )
