import json
import shutil

import pytest
import transformers
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

from foveal import ConfigError, Settings
from foveal.config.checkpoint import Checkpoint
from foveal.config.pretrained import load_pretrained
from foveal.service.input_processor import load_processor


@pytest.mark.parametrize("name", ["qwen2", "qwen2_vl", "gemma3_text"])
@pytest.mark.parametrize("lost", ["tokenizer*", "tokenizer.json"])
def test_a_folder_without_its_tokenizer_is_refused(cases, tmp_path, name, lost):
    folder = tmp_path / "model"
    shutil.copytree(cases(name).folder, folder, ignore=shutil.ignore_patterns(lost))
    if (path := folder / "tokenizer_config.json").exists():
        # Real checkpoints name a class that can be made without a vocabulary.
        path.write_text(
            json.dumps(json.loads(path.read_text()) | {"tokenizer_class": "Qwen2Tokenizer"})
        )
    with pytest.raises(ConfigError, match=r"The tokenizer .*(add tokenizer\.json|is complete)"):
        load_processor(Settings(model=folder))


@pytest.mark.parametrize("name", ["glm4v", "qwen2_5_vl"])
def test_a_decoder_stated_at_the_top_level_is_not_replaced_by_the_default(cases, tmp_path, name):
    folder = shutil.copytree(cases(name).folder, tmp_path / "model")
    nested = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(nested.pop("text_config") | nested))
    flat = load_processor(Settings(model=folder))
    assert flat.family.model_config == cases(name).processor.family.model_config


@pytest.mark.parametrize(
    ("special", "words"), [("[INST]", ["Mc", "Coy"]), ("<|im_start|>", ["McCoy"])]
)
def test_mistrals_pattern_is_corrected_for_mistrals_vocabulary_alone(tmp_path, special, words):
    """transformers looks only at vocabularies of over 100,000 tokens."""
    tokens = [*pre_tokenizers.ByteLevel.alphabet(), *map(str, range(10, 100_010))]
    backend = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, []))
    by_words = pre_tokenizers.Split(Regex(r" ?\p{L}+"), "isolated")
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([by_words, as_bytes])
    backend.decoder = decoders.ByteLevel()
    backend.save(str(tmp_path / "tokenizer.json"))
    added = {len(tokens): {"content": special, "special": True}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"added_tokens_decoder": added}))
    config = {"model_type": "mistral3", "transformers_version": "4.50.0"}
    (tmp_path / "config.json").write_text(json.dumps(config))

    loaded = load_pretrained(Checkpoint("test", tmp_path), transformers.AutoTokenizer, "tokenizer")
    split = loaded.backend_tokenizer.pre_tokenizer.pre_tokenize_str("McCoy")
    assert [word for word, _ in split] == words


@pytest.mark.parametrize("is_in_config", [True, False])
def test_gemma_without_a_generation_config_ends_its_turn(cases, tmp_path, is_in_config):
    folder = shutil.copytree(cases("gemma3").folder, tmp_path / "model")
    (folder / "generation_config.json").unlink()
    for name, entries in {
        "tokenizer_config.json": {"eos_token": "<pad>"},
        "config.json": {"eos_token_id": [5, 6]} if is_in_config else {},
    }.items():
        (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | entries))
    processor = load_processor(Settings(model=folder))
    assert processor.tokenizer.encode("<end_of_turn>")[0] in processor.eos_token_ids
    assert ({5, 6} <= processor.eos_token_ids) == is_in_config
