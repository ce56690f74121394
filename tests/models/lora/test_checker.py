"""Whatever of an adapter would not be applied stops its load, and is named."""

import json
import shutil

import pytest
import torch

from foveal import ConfigError
from foveal.config.overlay import find_added_tokens
from foveal.kernels.reference import Kernels
from tests.engines import Reference
from tests.helpers import copy_with
from tests.loras import edit_weights, read_lora, train

pytest.importorskip("peft")

Q_PROJ = "base_model.model.model.text_model.layers.0.self_attn.q_proj"


@pytest.fixture(scope="module")
def saved(tiny_model, tmp_path_factory):
    """As a trainer saves it: with the processor, and the frozen embeddings and head."""
    folder = tmp_path_factory.mktemp("saved")
    targets = r"lm_head|.*text_model.*(q_proj|embed_tokens)"
    train(Reference(tiny_model), folder, target_modules=targets).processor.save_pretrained(folder)
    return folder


@pytest.fixture
def folder(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "mine")


def test_what_a_trainer_saves_unchanged_is_accepted(saved, tiny_model):
    lora = read_lora(saved, tiny_model)
    assert {"lm_head", "model.text_model.embed_tokens"} < lora.pairs.keys()
    assert {pair.scaling for pair in lora.pairs.values()} == {6 / 4}
    assert not lora.adapts_encoder


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"use_dora": True}, r"has \S+q_proj.lora_magnitude_vector\S*, from DoRA"),
        ({"modules_to_save": ["connector"]}, r"has \S+connector.modality_projection.proj.weight"),
        ({"bias": "all"}, r"has \S+\.bias, from modules_to_save or bias"),
        ({"target_modules": ["position_embedding"]}, "position_embedding.lora_embedding_A"),
        ({"rank_pattern": {r"1\.self_attn\.q_proj": 24}}, "rank 24, .* with --max-lora-rank 24"),
    ],
)
def test_an_option_that_needs_merging_is_refused(tiny_model, tmp_path, options, reason):
    train(Reference(tiny_model), tmp_path, **{"target_modules": ["q_proj"]} | options)
    with pytest.raises(ConfigError, match=reason):
        read_lora(tmp_path, tiny_model)


@pytest.mark.parametrize(
    ("key", "change", "reason"),
    [
        ("base_model.model.lm_head.base_layer.weight", 0.01, "has .*lm_head.base_layer.weight"),
        (f"{Q_PROJ}.lora_B.weight", torch.nan, f"has {Q_PROJ}.lora_B.weight, which is not"),
    ],
)
def test_one_changed_number_is_noticed(folder, tiny_model, key, change, reason):
    def edit(tensors):
        tensors[key][-1, -1] += change
        return tensors

    edit_weights(folder, edit)
    with pytest.raises(ConfigError, match=reason):
        read_lora(folder, tiny_model)


def test_another_models_adapter_is_refused(saved, cases):
    with pytest.raises(ConfigError, match="check that it was trained on this model"):
        read_lora(saved, cases("qwen3").folder)


def test_a_template_of_its_own_is_refused_until_the_operator_chooses_one(folder, tiny_model):
    (folder / "chat_template.jinja").write_text("{{ messages }}")
    with pytest.raises(ConfigError, match="mine has a chat template of its own"):
        read_lora(folder, tiny_model)
    assert read_lora(folder, tiny_model, chat_template="{{ messages }}").pairs


def test_a_token_that_the_base_lacks_is_refused(folder, tiny_model):
    (folder / "added_tokens.json").write_text(json.dumps({"<box>": 999}))
    with pytest.raises(ConfigError, match="adds the token '<box>'"):
        read_lora(folder, tiny_model)


def test_a_token_that_transformers_adds_as_it_loads_is_no_new_one(cases, tmp_path):
    base = cases("qwen2").folder
    train(Reference(base), tmp_path, target_modules=["q_proj"]).processor.save_pretrained(tmp_path)
    assert find_added_tokens(tmp_path) - find_added_tokens(base)
    assert read_lora(tmp_path, base).pairs


@pytest.mark.parametrize(
    ("file", "changes", "reason"),
    [
        ("adapter_config.json", {"lora_alpha": None}, "has a null lora_alpha"),
        ("adapter_config.json", {"target_modules": ["q_proj"]}, "its target_modules leave out"),
        ("tokenizer.json", {"added_tokens": ["x"]}, "added tokens in tokenizer.json"),
    ],
)
def test_a_file_that_was_edited_wrongly_is_named(
    saved, tiny_model, tmp_path, file, changes, reason
):
    with pytest.raises(ConfigError, match=reason):
        read_lora(copy_with(saved, tmp_path / "edited", file, **changes), tiny_model)


def test_other_weights_in_the_folder_are_not_ignored(folder, tiny_model):
    for name in ("config.json", "model.safetensors"):
        shutil.copy(tiny_model / name, folder)
    with pytest.raises(ConfigError, match="a whole model's weights"):
        read_lora(folder, tiny_model)
    (folder / "non_lora_trainables.bin").touch()
    with pytest.raises(ConfigError, match=r"more weights in non_lora_trainables\.bin"):
        read_lora(folder, tiny_model)


def test_names_from_torch_compile_are_read(folder, saved, tiny_model):
    edit_weights(folder, lambda tensors: {f"_orig_mod.{k}": v for k, v in tensors.items()})
    assert read_lora(folder, tiny_model).pairs.keys() == read_lora(saved, tiny_model).pairs.keys()


def test_an_embedding_adapter_has_to_pool_as_its_base_does(cases, tmp_path):
    base = shutil.copytree(cases("qwen3").folder, tmp_path / "base")
    folder = tmp_path / "mine"
    train(Reference(base), folder, target_modules=["q_proj"])
    kinds = {"": "Transformer", "1_Pooling": "Pooling"}
    modules = [{"path": k, "type": f"sentence_transformers.models.{v}"} for k, v in kinds.items()]
    for owner in (base, folder):
        (owner / "modules.json").write_text(json.dumps(modules))
        (owner / "1_Pooling").mkdir()
        (owner / "1_Pooling/config.json").write_text(json.dumps({"pooling_mode": "lasttoken"}))
    assert read_lora(folder, base).pairs
    own = {"prompts": {"query": "Find: "}}
    (folder / "config_sentence_transformers.json").write_text(json.dumps(own))
    with pytest.raises(ConfigError, match="sentence-transformers' prompts"):
        read_lora(folder, base)


def test_the_memory_plan_counts_every_slot(cases):
    case = cases("qwen3_vl")
    kernels = Kernels(torch.device("cpu"), torch.float32)
    loader = case.loader(enable_lora=True, max_loras=3, max_lora_rank=8)
    planned = loader.estimate_weight_bytes(kernels) - case.loader().estimate_weight_bytes(kernels)
    taken = []
    kernels.lora = lambda weights: taken.append(weights.lora_a.nbytes + weights.lora_b.nbytes)
    loader.load(kernels, kernels, lambda x: x, lambda: None)
    table = 3 * 8 * loader.spec.vocab_size * 4
    assert planned == pytest.approx(sum(taken) + table, rel=0.03)
