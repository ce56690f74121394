"""A merged adapter answers as PEFT does without merging it."""

import json
import re
import shutil
from functools import cache
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

from foveal import ConfigError, Settings
from foveal.config.checkpoint import Checkpoint
from foveal.kernels.reference import Kernels
from foveal.models.loading import lora
from foveal.models.registry import open_model
from foveal.service.input_processor import load_processor
from tests.engines import Reference, Run, assert_all_same, make_engine, make_prompts
from tests.helpers import ask, copy_with
from tests.loras import train
from tests.models.test_sharding import sharded_engine  # noqa: F401

peft = pytest.importorskip("peft")

WEIGHTS = "adapter_model.safetensors"
PATTERNS = {"rank_pattern": {"q_proj": 2}, "alpha_pattern": {r"1\.mlp\.\w+": 3}, "use_rslora": True}
ADAPTERS = {
    "tower and decoder": ("idefics3", {"target_modules": "all-linear", **PATTERNS}),
    "dora": (
        "llava",
        {"target_modules": ["v_proj", "patch_embedding", "embed_tokens"], "use_dora": True},
    ),
    "saved modules": (
        "qwen2_5_vl",
        {
            "target_modules": ["q_proj", "proj"],
            "modules_to_save": ["merger", "lm_head"],
            "bias": "all",
        },
    ),
    "hybrid": ("qwen3_5", {"target_modules": "all-linear"}),
    "biases": ("qwen2", {"target_modules": ["q_proj", "v_proj"], "lora_bias": True}),
    "tied head": ("qwen3", {"target_modules": ["lm_head"]}),
    "kept tied": ("qwen3", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
    "tied, scaled embeddings": ("gemma3_text", {"target_modules": ["embed_tokens"]}),
}


@pytest.fixture(scope="module")
def adapters(cases, tmp_path_factory):
    @cache
    def make(name):
        model_type, options = ADAPTERS[name]
        case, folder = cases(model_type), tmp_path_factory.mktemp("adapter")
        reference = train(Reference(case.folder), folder, **options)
        return SimpleNamespace(folder=folder, case=case, reference=reference)

    return make


def answer(folder, case, **settings):
    return Run(make_engine(folder, **settings), case.prompts[1:2], max_tokens=4)


def check(adapter, run):
    adapter.reference.check(run.tokens[0], adapter.reference.inputs(adapter.case.chats[1]))


def edited(adapter, folder, edit):
    shutil.copytree(adapter.folder, folder)
    save_file(edit(load_file(adapter.folder / WEIGHTS)), folder / WEIGHTS)
    return folder


@pytest.mark.parametrize("name", ADAPTERS)
def test_a_merged_adapter_gives_pefts_logits(adapters, name):
    adapter = adapters(name)
    check(adapter, run := answer(adapter.folder, adapter.case))
    with pytest.raises(AssertionError):
        assert_all_same(run, answer(adapter.case.folder, adapter.case).tokens, tolerance=0.01)


@pytest.mark.parametrize("name", ["hybrid", "biases"])
def test_shards_are_cut_from_the_merged_weights(adapters, sharded_engine, name):  # noqa: F811
    adapter = adapters(name)
    case = SimpleNamespace(
        folder=adapter.folder, engine=lambda **s: make_engine(adapter.folder, **s)
    )
    check(adapter, Run(sharded_engine(case, 2), adapter.case.prompts[1:2], max_tokens=4))


def test_int8_rounds_the_merged_weights(adapters, tmp_path):
    adapter = adapters("tower and decoder")
    base = shutil.copytree(adapter.case.folder, tmp_path / "merged")
    model = peft.PeftModel.from_pretrained(Reference(base).model, adapter.folder)
    model.merge_and_unload().save_pretrained(base)
    ours, theirs = (
        answer(one, adapter.case, quantization="int8") for one in (adapter.folder, base)
    )
    assert_all_same(ours, theirs.tokens, tolerance=0.01)


def test_released_pages_do_not_undo_a_merge(adapters, tmp_path):
    """float32 weights are the ones that could be merged where the file is mapped."""
    adapter = adapters("biases")
    base = shutil.copytree(adapter.case.folder, tmp_path / "base")
    Reference(base).model.save_pretrained(base)
    changes = {"base_model_name_or_path": "../base"}
    folder = copy_with(adapter.folder, tmp_path / "adapter", "adapter_config.json", **changes)
    check(adapter, answer(folder, adapter.case, kernels="reference"))


@pytest.mark.parametrize("size", [1, 2])
def test_only_the_weights_in_use_are_merged_and_held(adapters, monkeypatch, size):
    def merge(*args, **options):
        merged = real_merge(*args, **options)
        storages.append(torch.multiprocessing.reductions.StorageWeakRef(merged.untyped_storage()))
        held.append(sum(not storage.expired() for storage in storages))
        return merged

    real_merge, storages, held = lora._merge, [], []
    monkeypatch.setattr(lora, "_merge", merge)
    checkpoint = Checkpoint.find(str(adapters("hybrid").folder))
    loader = open_model(Settings(tensor_parallel_size=size), checkpoint)
    kernels = Kernels(torch.device("cpu"), torch.bfloat16)  # which keeps no float32 weight
    loader.load(kernels, kernels, lambda x: x, lambda: None)
    assert len(storages) >= 8 + 7 + 8
    assert max(held) <= 8  # the linear layers of one decoder layer


def test_a_shard_does_not_hold_the_rest_of_a_merged_weight(adapters):
    checkpoint = Checkpoint.find(str(adapters("hybrid").folder))
    store = open_model(Settings(tensor_parallel_size=2), checkpoint).open_store()
    shards = [parts[0][0].read().values for _, _, parts in store.items() if parts[0][0].is_merged]
    assert shards
    assert all(shard.untyped_storage().nbytes() == shard.nbytes for shard in shards)


def test_the_generic_backend_merges_an_adapter(adapters):
    adapter = adapters("tower and decoder")
    settings = {"model_impl": "transformers"}
    processor = load_processor(Settings(model=adapter.folder, **settings))
    chat = adapter.case.chats[1]
    engine = make_engine(adapter.folder, **settings)
    (tokens,) = Run(engine, make_prompts(processor, chat), max_tokens=3).tokens
    native = Run(make_engine(adapter.folder), adapter.case.prompts[1:2], max_tokens=3)
    assert_all_same(native, [tokens])


def test_tokens_that_training_added_are_honoured(cases, tmp_path):
    reference = Reference(cases("qwen3").folder)
    reference.processor.add_tokens(["<new>"])
    reference.processor.save_pretrained(tmp_path)
    reference.model.resize_token_embeddings(size := len(reference.processor), mean_resizing=False)
    config = peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False)
    reference.model = peft.get_peft_model(reference.model, config).eval()
    reference.model.save_pretrained(tmp_path, save_embedding_layers=True)
    (prompt,) = make_prompts(load_processor(Settings(model=tmp_path)), ask("A <new> one."))
    (tokens,) = Run(make_engine(tmp_path), [prompt], max_tokens=4).tokens
    assert size - 1 in prompt.token_ids
    reference.check(tokens, reference.inputs(ask("A <new> one.")))

    tensors = load_file(tmp_path / WEIGHTS)
    save_file({k: v.clone() for k, v in tensors.items() if "lm_head" not in k}, tmp_path / WEIGHTS)
    with pytest.raises(ConfigError, match=r"resizes the vocabulary, but lacks lm_head\.weight"):
        make_engine(tmp_path)


OLD_NAMES = {
    "dora": [
        (r"model\.model\.language_model\.", "model.language_model.model."),
        (r"model\.model\.vision_tower\.", "model.vision_tower.vision_model."),
        (r"(lora_\w+)", r"\1.default"),
    ],
    "saved modules": [
        (r"model\.model\.language_model\.", "model.model."),
        (r"model\.model\.visual\.", "model.visual."),
        (r"lm_head\.", "lm_head.modules_to_save.default."),
    ],
}


@pytest.mark.parametrize("name", OLD_NAMES)
def test_names_from_older_releases_are_understood(adapters, tmp_path, name):
    def rename(tensors):
        for old, new in OLD_NAMES[name]:
            assert any(re.search(old, key) for key in tensors)
            tensors = {re.sub(old, new, key): tensor for key, tensor in tensors.items()}
        return tensors

    adapter = adapters(name)
    check(adapter, answer(edited(adapter, tmp_path / "old", rename), adapter.case))


Q_PROJ = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({f"{Q_PROJ}.lora_B.weight": None}, "lacks lora_B for model.layers.0.self_attn.q_proj"),
        ({f"{Q_PROJ}.lora_A.weight": (5, 96)}, r"shape \[5, 96\], .* call for \[4, 96\]"),
        ({f"{Q_PROJ}.lora_magnitude_vector": (96,)}, "though use_dora is off"),
        ({f"{Q_PROJ}.lora_E": (4,)}, "has no .*q_proj.lora_E"),
        ({"base_model.model.model.layers.9.mlp.up_proj.lora_A.weight": (4, 96)}, "layers.9"),
        ({"base_model.model.model.layers.0.mlp.up_proj.lora_B.bias": (160,)}, "up_proj.bias"),
        ({"base_model.model.model.norm.lora_A.weight": (4, 96)}, "target_modules leave out"),
        ({"base_model.model.lm_head.weight": (999, 96)}, "If training added tokens"),
    ],
)
def test_a_tensor_that_cannot_be_merged_is_refused_by_name(adapters, tmp_path, changes, reason):
    def edit(tensors):
        kept = {key: tensor for key, tensor in tensors.items() if key not in changes}
        return kept | {key: torch.ones(shape) for key, shape in changes.items() if shape}

    folder = edited(adapters("biases"), tmp_path / "adapter", edit)
    with pytest.raises(ConfigError, match=reason):
        open_model(Settings(), Checkpoint.find(str(folder)))


def test_lora_on_a_norm_is_refused_by_name(adapters, tmp_path):
    more = {"base_model.model.model.norm.lora_A.weight": torch.ones(4, 96)}
    folder = edited(adapters("biases"), tmp_path / "adapter", lambda tensors: tensors | more)
    folder = copy_with(folder, tmp_path / "any", "adapter_config.json", target_modules=".*")
    with pytest.raises(ConfigError, match="unsupported Qwen2RMSNorm"):
        open_model(Settings(), Checkpoint.find(str(folder)))


def test_an_adapter_may_share_a_folder_with_its_base_model(adapters, tmp_path):
    adapter = adapters("biases")
    folder = shutil.copytree(adapter.case.folder, tmp_path / "both")
    shutil.copy(adapter.folder / WEIGHTS, folder)
    config = json.loads((adapter.folder / "adapter_config.json").read_text())
    (folder / "adapter_config.json").write_text(
        json.dumps(config | {"base_model_name_or_path": "."})
    )
    check(adapter, answer(folder, adapter.case))
