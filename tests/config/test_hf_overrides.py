import json

import pytest

from foveal import ConfigError, Settings
from foveal.config.checkpoint import Checkpoint
from foveal.config.pretrained import load_hf_config

YARN = {"factor": 4.0, "original_max_position_embeddings": 1000}
SIZES = {"num_hidden_layers": 2, "max_position_embeddings": 1000}
MROPE = {"type": "mrope", "mrope_section": [16, 24, 24]}
CONFIGS = {
    "flat": {"model_type": "qwen2_5_vl", "rope_scaling": MROPE, "rope_theta": 9.0, **SIZES},
    "nested": {"model_type": "qwen3_vl", "text_config": SIZES},
    "by layer": {"model_type": "gemma3", "text_config": SIZES},
    "text": {"model_type": "llama", **SIZES},
}


def load_decoder(folder, config, overrides=None):
    (folder / "config.json").write_text(json.dumps(config))
    checkpoint = Checkpoint.of(Settings(model=folder, hf_overrides=overrides))
    return load_hf_config(checkpoint).get_text_config()


def rope_of(decoder):
    return decoder.rope_parameters.get("full_attention", decoder.rope_parameters)


@pytest.mark.parametrize("name", CONFIGS)
@pytest.mark.parametrize(
    "overrides",
    [
        {"rope_scaling": {"type": "yarn", **YARN}, "rope_theta": 5.0},
        {"text_config": {"rope_parameters": {"rope_type": "yarn", "rope_theta": 5.0, **YARN}}},
    ],
)
def test_an_override_reaches_the_decoder(tmp_path, name, overrides):
    decoder = load_decoder(tmp_path, CONFIGS[name], overrides | {"max_position_embeddings": 4000})
    assert decoder.max_position_embeddings == 4000
    assert rope_of(decoder).items() >= {"rope_type": "yarn", "rope_theta": 5.0, **YARN}.items()


def test_yarn_can_be_written_into_a_flat_config(tmp_path):
    config = CONFIGS["flat"] | {"rope_scaling": MROPE | {"type": "yarn", **YARN}}
    rope = rope_of(load_decoder(tmp_path, config))
    assert (rope["rope_type"], rope["rope_theta"]) == ("yarn", 9.0)


@pytest.mark.parametrize(
    ("rope", "message"),
    [({"rope_type": "yran"}, "rope_type yran"), ({"rope_type": "linear", "factor": 0.5}, "0.5")],
)
def test_rope_that_transformers_only_warns_about_is_refused(tmp_path, rope, message):
    with pytest.raises(ConfigError, match=message):
        load_decoder(tmp_path, CONFIGS["text"], {"rope_scaling": rope})
