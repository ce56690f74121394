import json
import re
import shutil

import pytest

from foveal import ConfigError, Model, Sampling, Settings
from foveal.service.defaults import SamplingDefaults
from foveal.service.input_processor import load_processor
from tests.helpers import ask


def fill(config, **asked):
    return SamplingDefaults(Settings(), config).fill(Sampling(**asked))


def test_defaults_come_from_the_generation_config():
    config = {"do_sample": True, "temperature": 0.6, "top_k": 20, "repetition_penalty": 1.1}
    filled = SamplingDefaults(Settings(), config).fill(Sampling(top_k=0))
    assert (filled.temperature, filled.top_k, filled.repetition_penalty) == (0.6, 0, 1.1)


@pytest.mark.parametrize(
    ("asked", "temperature"),
    [
        ({}, 0),
        ({"top_p": 1, "n": 1}, 0),
        ({"top_p": 0.9}, 1),
        ({"n": 2}, 1),
        ({"temperature": 2}, 2),
    ],
)
def test_a_greedy_checkpoint_samples_only_when_asked(asked, temperature):
    assert fill({"eos_token_id": 2}, **asked).temperature == temperature


def test_the_checkpoints_defaults_can_be_set_aside_and_a_servers_seed_repeats():
    def filled():
        defaults = SamplingDefaults(Settings(generation_config="vllm", seed=1), {"top_k": 20})
        return [defaults.fill(Sampling()) for _ in range(2)]

    first, second = filled()
    assert (first.temperature, first.top_k) == (1, None)
    assert first.seed != second.seed
    assert filled() == [first, second]


def test_a_checkpoint_without_a_generation_config_is_sampled(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    (folder / "generation_config.json").unlink()
    config = load_processor(Settings(model=folder)).generation_config
    assert fill(config).temperature == 1
    assert fill(config, temperature=0).temperature == 0


@pytest.mark.parametrize(
    ("name", "field", "value"),
    [
        ("presence_penalty", "presence_penalty", 1.5),
        ("frequency_penalty", "frequency_penalty", 0.5),
        ("no_repeat_ngram_size", "no_repeat_ngram_size", 3),
        ("min_new_tokens", "min_tokens", 4),
    ],
)
def test_a_default_holds_unless_the_request_turns_it_off(name, field, value):
    assert getattr(fill({name: value}), field) == value
    assert getattr(fill({name: value}, **{field: 0}), field) == 0


def test_a_default_minimum_gives_way_to_the_requests_maximum():
    assert fill({"min_new_tokens": 9}, max_tokens=2).min_tokens == 2


def test_the_ends_of_an_answer_come_from_the_generation_config():
    assert fill({"stop_strings": ["</a>"]}).stop == ("</a>",)
    config = {"eos_token_id": [1, 2], "bad_words_ids": [[2], [2, 3]], "suppress_tokens": [7]}
    assert SamplingDefaults(Settings(), config).bad_words == ((2, 3), (7,))


@pytest.mark.parametrize("entry", [{"num_beams": 4}, {"typical_p": 0.2}, {"min_length": 9}])
def test_an_entry_that_cannot_be_honoured_is_refused_with_a_remedy_that_works(entry):
    with pytest.raises(ConfigError, match=next(iter(entry))) as refusal:
        fill(entry)
    remedy = re.search(r"--override-generation-config '(.*)'", str(refusal.value))[1]
    defaults = SamplingDefaults(Settings(override_generation_config=remedy), entry)
    assert defaults.fill(Sampling()) == fill({"num_beams": 1, "typical_p": 1.0, "min_length": 0})


def test_a_suppressed_token_is_never_written(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps({"suppress_tokens": [70, 10**6]}))
    with Model(Settings(model=folder, kernels="reference")) as model:
        tokenizer = load_processor(Settings(model=folder)).tokenizer
        reply = model.chat(ask("Hello."), Sampling(logit_bias={70: 100, 71: 50}, max_tokens=3))
    assert reply.text == 3 * tokenizer.token_bytes(71).decode()
