"""An adapter's config and small files. tests/models/test_lora.py covers its weights."""

import json
import shutil

import pytest
from safetensors.numpy import save_file

from foveal import ConfigError, Settings
from foveal.config.checkpoint import Checkpoint
from foveal.service.input_processor import load_processor
from tests import tiny


def write_adapter(folder, base, files=None, **options):
    config = {"peft_type": "LORA", "base_model_name_or_path": str(base)} | options
    folder.mkdir(exist_ok=True)
    save_file({}, folder / "adapter_model.safetensors")
    for name, content in ({"adapter_config.json": config} | (files or {})).items():
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
    return folder


def read(path):
    return json.loads(path.read_text())


@pytest.mark.parametrize(
    "option",
    [
        {"peft_type": "PROMPT_TUNING", "num_virtual_tokens": 8},
        {"init_lora_weights": "pissa_niter_4"},
        {"layer_replication": [[0, 2], [1, 2]]},
        {"alora_invocation_tokens": [5]},
        {"trainable_token_indices": [5]},
        {"target_parameters": ["experts.down_proj"]},
        {"use_a_later_invention": True},
        {"lora_alpha": "16"},
        {"rank_pattern": {"(": 2}},
        {"base_model_name_or_path": None},
    ],
    ids=lambda option: next(iter(option)),
)
def test_an_option_that_cannot_be_honoured_is_refused_by_name(tiny_model, tmp_path, option):
    with pytest.raises(ConfigError, match=f"has (no )?{next(iter(option))}"):
        Checkpoint.find(str(write_adapter(tmp_path, tiny_model, **option)))


def test_a_base_that_is_missing_or_an_adapter_is_named(tmp_path):
    first = write_adapter(tmp_path / "first", tmp_path / "gone")
    with pytest.raises(ConfigError, match=r"gone is not a folder.* base_model_name_or_path"):
        Checkpoint.find(str(first))
    with pytest.raises(ConfigError, match="first, itself an adapter"):
        Checkpoint.find(str(write_adapter(tmp_path / "second", first)))


def test_its_config_may_not_change_the_model(tiny_model, tmp_path):
    config = read(tiny_model / "config.json") | {"dtype": "float16", "use_cache": False}
    load_processor(Settings(model=write_adapter(tmp_path, tiny_model, {"config.json": config})))
    config["text_config"]["rope_parameters"]["rope_theta"] = 7.0
    with pytest.raises(ConfigError, match=r"changes text_config\.rope_parameters\.rope_theta"):
        load_processor(Settings(model=write_adapter(tmp_path, tiny_model, {"config.json": config})))


OWN, TEXT_ONLY = "Tuned: " + tiny.SMOLVLM_TEMPLATE, "{{ messages }}"


@pytest.fixture(scope="module")
def base(tiny_model, tmp_path_factory):
    """As in many real ones, its processor and its tokenizer have different templates."""
    folder = shutil.copytree(tiny_model, tmp_path_factory.mktemp("base") / "model")
    (folder / "chat_template.jinja").unlink()
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": tiny.SMOLVLM_TEMPLATE}))
    path = folder / "tokenizer_config.json"
    path.write_text(json.dumps(read(path) | {"chat_template": TEXT_ONLY}))
    return folder


@pytest.mark.parametrize("template", [OWN, TEXT_ONLY], ids=["its own", "the base tokenizer's"])
@pytest.mark.parametrize(
    "file", ["chat_template.jinja", "chat_template.json", "tokenizer_config.json"]
)
def test_its_own_template_wins_in_whichever_file_it_is(base, tmp_path, file, template):
    stated = read(base / file) | {"chat_template": template} if file.endswith("json") else template
    processor = load_processor(Settings(model=write_adapter(tmp_path, base, {file: stated})))
    assert processor.family.chat_template == (OWN if template == OWN else tiny.SMOLVLM_TEMPLATE)


def test_so_do_its_tokenizer_image_processor_and_generation_config(base, tmp_path):
    tokenizer = read(base / "tokenizer.json") | {"normalizer": {"type": "Lowercase"}}
    images = read(base / "processor_config.json")["image_processor"] | {
        "size": {"longest_edge": 64}
    }
    files = {
        "tokenizer.json": tokenizer,
        "preprocessor_config.json": images,
        "generation_config.json": {"eos_token_id": 9},
    }
    processor = load_processor(Settings(model=write_adapter(tmp_path, base, files)))
    assert processor.encode("SEA", False) == processor.encode("sea", False)
    assert processor.family.processor.image_processor.size["longest_edge"] == 64
    assert 9 in processor.eos_token_ids


@pytest.mark.parametrize("base", ["someone/gone", ""])
def test_weights_beside_an_adapter_are_its_base(tiny_model, tmp_path, base):
    folder = write_adapter(shutil.copytree(tiny_model, tmp_path / "model"), base)
    checkpoint = Checkpoint.find(str(folder))
    assert checkpoint.weight_files() == [folder / "model.safetensors"]
    assert checkpoint.adapter.folder == folder


def test_a_config_and_an_index_without_weights_are_no_base(tiny_model, tmp_path):
    files = {
        "config.json": read(tiny_model / "config.json"),
        "model.safetensors.index.json": {"weight_map": {"a": "model-1.safetensors"}},
    }
    assert Checkpoint.find(str(write_adapter(tmp_path, tiny_model, files))).folder == tiny_model
