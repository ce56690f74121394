"""Where `foveal serve` takes its settings from: flags, --config, and variables."""

import argparse
import os
import re
import shlex

import pytest

from foveal.cli import serve
from foveal.cli.flags import option
from foveal.config import environment
from foveal.errors import ConfigError
from tests.helpers import ROOT


@pytest.fixture
def start(monkeypatch, tmp_path):
    """Runs `serve --dry-run`, and returns every setting by its name."""
    for name in [name for name in os.environ if name.startswith("VLLM_")]:
        monkeypatch.delenv(name)
    found = {}

    def keep(models, options):
        found.update(vars(models[0].settings) | vars(options), models=models)
        return []

    def run(line="", config=None, **variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        words = ["--dry-run", *shlex.split(line)]
        if config is not None:
            (tmp_path / "serve.yaml").write_text(config)
            words += ["--config", str(tmp_path / "serve.yaml")]
        parser = argparse.ArgumentParser()
        serve.configure(parser)
        serve.run(parser.parse_args(words))
        return found

    monkeypatch.setattr(serve, "_describe", keep)
    return run


def test_vllms_key_is_one_key_and_foveals_own_settings_win(start):
    assert start(VLLM_API_KEY="")["api_key"] is None
    assert start(VLLM_API_KEY="a,b")["api_key"] == ("a,b",)
    assert start(FOVEAL_API_KEY="c")["api_key"] == ("c",)
    assert start(config="api-key: d")["api_key"] == ("d",)
    assert start("--api-key e,f", config="api-key: d")["api_key"] == ("e,f",)


@pytest.mark.parametrize(
    ("name", "items"),
    [
        ("api_key", ("a", "b")),
        ("served_model_name", ("my model", "org/b")),
        ("allowed_media_domains", ("a.test", "b.test")),
        ("allowed_origins", ("https://a.test", "https://b.test")),
    ],
)
def test_a_list_in_a_variable_is_separated_by_commas(start, name, items):
    assert start(**{f"FOVEAL_{name.upper()}": ", ".join(items)})[name] == items


def test_a_key_with_a_comma_is_given_in_json_and_a_client_sends_the_first(start):
    assert start(FOVEAL_API_KEY='["a,b", "c"]')["api_key"] == ("a,b", "c")
    assert option(argparse.Namespace(api_key=None), "api_key", "") == "a,b"
    with pytest.raises(ConfigError, match="FOVEAL_API_KEY lists nothing"):
        start(FOVEAL_API_KEY=" , ")


def test_vllms_variables_are_honoured_or_listed(start, capsys):
    settings = start(
        VLLM_IMAGE_FETCH_TIMEOUT="100",
        VLLM_VIDEO_FETCH_TIMEOUT="60",
        VLLM_MAX_IMAGE_PIXELS="5000",
        VLLM_MAX_MEDIA_DOWNLOAD_SIZE_MB="2",
        VLLM_HTTP_MAX_REQUEST_BODY_SIZE="9000",
        VLLM_ENABLE_RESPONSES_API_STORE="0",
        VLLM_USE_MODELSCOPE="False",
        VLLM_ROCM_USE_AITER="1",
    )
    assert settings["media_timeout"] == 100
    assert settings["max_image_pixels"] == 5000
    assert settings["max_image_bytes"] == 2 * 2**20
    assert settings["max_body_bytes"] == 9000
    assert settings["response_store_bytes"] == 0
    assert capsys.readouterr().out.endswith("no effect here: VLLM_ROCM_USE_AITER\n")


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("VLLM_MEDIA_URL_ALLOW_REDIRECTS", "0"),
        ("VLLM_USE_MODELSCOPE", "True"),
        ("VLLM_MODEL_REDIRECT_PATH", "/models.json"),
        ("VLLM_MAX_N_SEQUENCES", "4"),
        ("VLLM_IMAGE_FETCH_TIMEOUT", "soon"),
    ],
)
def test_a_variable_that_cannot_be_met_stops_the_start(start, name, value):
    with pytest.raises(ConfigError, match=name):
        start(**{name: value})


def test_the_manual_has_each_of_vllms_variables():
    page = (ROOT / "docs/from-vllm.md").read_text()
    names = {
        *environment.VLLM_HONOURED,
        *environment.VLLM_REFUSED,
        environment.VLLM_STORE_SWITCH,
        environment.VLLM_LORA_SWITCH,
    }
    assert set(re.findall(r"VLLM_\w+", page)) == names


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("""--structured-outputs-config '{"enable_in_reasoning": true}'""", "enable_in_reasoning"),
        ("--guided-decoding-backend guidance:no-additional-properties", "no-additional-properties"),
        ("""--speculative-config '{"rejection_sample_method": "synthetic"}'""", "rejection_sample"),
        ("""--model-loader-extra-config '{"tensorizer_uri": "a"}'""", "tensorizer_uri"),
        ("--chat-template-content-format string", "auto or openai"),
    ],
)
def test_an_idle_flag_is_refused_with_a_value_that_changes_answers(start, line, words):
    with pytest.raises(ConfigError, match=words):
        start(line)


CONFIG = """
model: org/from-file
port: 8217
max_model_len: 4k
tensor-parallel: 2
served-model-name: [a, org/b]
allowed-origins: [https://a.test]
enforce-eager: true
enable-prefix-caching: false
trust-remote-code: true
enable-lora: false
revision:
mm-processor-cache-gb: 1
limit-mm-per-prompt: {image: 3}
limit-mm-per-prompt.video: 1
hf-overrides:
  text_config: {rope_theta: 5}
structured-outputs-config: {backend: xgrammar, reasoning_parser: qwen3}
"""


def test_a_config_file_gives_what_its_flags_would(start):
    line = (
        "org/from-file --port 8217 --max-model-len 4k -tp 2 --served-model-name a org/b "
        "--allowed-origins https://a.test --enforce-eager --no-enable-prefix-caching "
        "--image-cache-bytes 1GiB --limit-mm-per-prompt 3 --limit-videos-per-prompt 1 "
        """--hf-overrides '{"text_config": {"rope_theta": 5}}' --reasoning-parser qwen3"""
    )
    expected = dict(start(line))
    assert start(config=CONFIG) == expected


def test_a_key_or_a_name_that_looks_like_a_number_stays_as_it_was_typed(start):
    settings = start(config="api-key: [012345, 1_0]\nserved-model-name: 1.10\nrevision: 2026-01-02")
    assert settings["api_key"] == ("012345", "1_0")
    assert (settings["served_model_name"], settings["revision"]) == (("1.10",), "2026-01-02")


def test_the_command_line_wins_over_the_file_and_the_file_over_variables(start):
    line = "org/mine --no-enforce-eager --allowed-origins https://b.test --image-cache-bytes 5"
    settings = start(line, config=CONFIG, FOVEAL_PORT="1", FOVEAL_SEED="2")
    assert settings["model"] == "org/mine"
    assert settings["enforce_eager"] is False
    assert settings["allowed_origins"] == ("https://b.test",)
    assert settings["image_cache_bytes"] == 5
    assert (settings["port"], settings["seed"]) == (8217, 2)


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ("warp-drive: 9", "serve.yaml: warp-drive is not a flag"),
        ("config: other.yaml", "serve.yaml: config is not a flag"),
        ("port: many", "serve.yaml: port must be a port"),
        ("port: [1, 2]", "port takes one value"),
        ("api-key: no", "put text in quotes"),
        ("api-key:", "api-key is empty"),
        ("enforce-eager: sometimes", "true or false"),
        ("default-mm-loras: true", "put the adapter in --lora-modules"),
        ("- port", "must name a flag on each line"),
        ("port: 1\napi-key: secret: [", "not valid YAML at line 2"),
    ],
)
def test_a_bad_config_file_is_explained(start, config, words):
    with pytest.raises(ConfigError, match=words) as caught:
        start(config=config)
    assert "secret" not in str(caught.value)


def test_a_missing_config_file_is_explained(start, tmp_path):
    with pytest.raises(ConfigError, match="cannot be read"):
        start(f"--config {tmp_path / 'absent.yaml'}")


SEVERAL = """
max-model-len: 100
models:
  - a/first
  - model: a/second
    served-model-name: [007, second]
    max-model-len: 200
    hf-overrides: {rope_theta: 5}
"""


def test_each_model_has_the_shared_flags_under_its_own(start):
    first, second = start("--dtype bfloat16", SEVERAL)["models"]
    assert (first.names, second.names) == (("a/first",), ("007", "second"))
    assert (first.settings.max_model_len, second.settings.max_model_len) == (100, 200)
    assert (first.settings.hf_overrides, second.settings.hf_overrides) == (None, {"rope_theta": 5})
    assert first.settings.dtype == second.settings.dtype == "bfloat16"

    chosen, third = start("a/second a/third", SEVERAL)["models"]
    assert (chosen.names, third.settings.model) == (second.names, "a/third")
    named = start("a/b a/c --served-model-name b c")["models"]
    assert [(model.names, model.settings.model) for model in named] == [
        (("b",), "a/b"),
        (("c",), "a/c"),
    ]


@pytest.mark.parametrize(
    ("line", "config", "words"),
    [
        ("a/b a/b", None, "Two models are named a/b"),
        ("a/b a/c --served-model-name b", None, "a name for each of the 2"),
        ("a/b a/c -dp 2", None, "Replicas serve one model"),
        ("-dp 2 --idle-timeout 5", None, "Replicas keep"),
        ("", "models: [a/b]\nmodels: [a/c]", "two lists of models"),
        ("", "models: a/b", "must be a list"),
        ("", "models: [{dtype: half}]", "names no model"),
        ("", "models: [{model: a/b, port: 1}]", "--port, which cannot be set for one"),
        ("", "models: [{model: a/b, max-queued-bytes: 1}]", "--max-queued-bytes, which cannot"),
        ("", "models: [a/b, {model: a/c, dtype: wide}]", r"models\[1\]: dtype must be"),
        ("", "{model: a/b, models: [a/c]}", "both model and models"),
    ],
)
def test_a_wrong_list_of_models_stops_the_start(start, line, config, words):
    with pytest.raises(ConfigError, match=words):
        start(line, config)


def test_adapters_are_named_as_in_vllm_or_under_their_model(start):
    described = shlex.quote('{"name": "b", "path": "y", "base_model_name": "m"}')
    found = start(f"--enable-lora --lora-modules a=x=1 {described} some/model")
    assert found["lora_modules"] == (("a", "x=1", None), ("b", "y", "m"))
    assert found["model"] == "some/model"
    config = "models: [one, {model: two, enable-lora: true, lora-modules: [{name: a, path: x}]}]"
    found = start(config=config)
    assert found["lora_modules"] == (("a", "x", "two"),)
    assert [model.settings.num_lora_slots for model in found["models"]] == [0, 4]


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("--lora-modules a=x", "--lora-modules needs --enable-lora"),
        ("--max-lora-rank 8", "--max-lora-rank needs --enable-lora"),
        ("--enable-lora --lora-modules a", "must be words of the form NAME=PATH"),
        ("--enable-lora --lora-modules a=", "must be words of the form NAME=PATH"),
        ("--enable-lora --lora-modules a=x a=y", "The name a in --lora-modules is taken"),
        ("m --enable-lora --lora-modules m=x", "The name m in --lora-modules is taken"),
        ("--enable-lora --max-lora-rank 513", "from 1 to 512"),
        ("--enable-lora --ray-address auto", "cannot read this one's adapters"),
    ],
)
def test_flags_for_adapters_that_cannot_be_honoured_are_refused(start, line, reason):
    with pytest.raises(ConfigError, match=reason):
        start(line)


def test_vllms_switch_for_loading_adapters_needs_a_folder(start, tmp_path):
    with pytest.raises(ConfigError, match="name the one for adapters in --allowed-lora-path"):
        start("--enable-lora", VLLM_ALLOW_RUNTIME_LORA_UPDATING="True")
    assert start(f"--enable-lora --allowed-lora-path {tmp_path}")["allowed_lora_path"]
