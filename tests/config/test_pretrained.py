import json
import shutil

import pytest

from foveal import ConfigError, Settings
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
