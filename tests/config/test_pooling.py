"""How a checkpoint's files and the flags decide whether it pools, and how."""

import json

import pytest

from foveal import ConfigError, Settings
from foveal.config.checkpoint import Checkpoint
from tests.pooling_models import with_messages, write_files

LAST = {"Pooling": {"pooling_mode": "lasttoken"}}
MEAN = {"Pooling": {"pooling_mode": "mean"}}
SCORE = {"LogitScore": {"true_token_id": 7, "false_token_id": 0}}
FROM_TOKENS = {
    "architectures": ["Qwen3VLForSequenceClassification"],
    "classifier_from_token": ["no", "yes"],
    "is_original_qwen3_reranker": True,
}


@pytest.fixture
def pooling_of(tmp_path):
    def read(model_type, modules=None, transformer=None, model=None, **settings):
        (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
        if modules:
            write_files(tmp_path, modules, transformer, model)
        return Checkpoint.of(Settings(model=tmp_path, **settings)).pooling

    return read


def test_a_chat_model_pools_only_if_it_is_told_to(pooling_of):
    assert pooling_of("qwen3") is None
    for flags in ({"runner": "pooling"}, {"convert": "embed"}):
        pooling = pooling_of("qwen3", **flags)
        assert (pooling.pooling_type, pooling.normalize, pooling.is_reranker) == (
            "last",
            True,
            False,
        )
    assert pooling_of("qwen3_vl", convert="classify").score_tokens == ("yes", "no")
    assert pooling_of("qwen3_vl", hf_overrides=FROM_TOKENS).score_tokens == ("yes", "no")


def test_the_flags_win_over_the_files(pooling_of):
    assert pooling_of("qwen3", SCORE).score_tokens == (7, 0)
    embedding = pooling_of("qwen3", SCORE, convert="embed")
    assert (embedding.is_reranker, embedding.uses_template) == (False, False)
    limits = pooling_of("qwen3_vl", SCORE, convert="embed").image_limits
    assert limits["max_pixels"] == 1800 * 32**2
    assert pooling_of("qwen3", {"Dense": {}}, runner="generate") is None


def test_the_files_give_the_rest(pooling_of):
    transformer = with_messages(enable_thinking=False) | {"max_seq_length": 512}
    model = {"prompts": {"a": "A: "}, "default_prompt_name": "a", "truncate_dim": 64}
    pooling = pooling_of("qwen3", LAST, transformer, model)
    assert (pooling.normalize, pooling.dimensions, pooling.max_seq_length) == (False, 64, 512)
    assert (pooling.uses_template, pooling.add_generation_prompt) == (True, False)
    assert (pooling.default_prompt, pooling.template_kwargs) == ("A: ", {"enable_thinking": False})


@pytest.mark.parametrize(
    ("model_type", "modules", "options", "words"),
    [
        ("qwen3", LAST | {"Dense": {}}, {}, "modules are Transformer, Pooling, Dense"),
        ("qwen3", {"Pooling": {"pooling_mode_cls_token": True}}, {}, "mode is cls_token"),
        ("qwen3", {"Pooling": {"pooling_mode": ["mean", "max"]}}, {}, "mode is mean and max"),
        ("qwen3", MEAN, {}, "causal decoder by the mean"),
        ("embedding_gemma2", {"Pooling": {"include_prompt": False}}, {}, "include_prompt"),
        ("qwen3", LAST, {"transformer": {"do_lower_case": True}}, "sets do_lower_case"),
        (
            "qwen3_vl",
            LAST,
            {"transformer": {"processing_kwargs": {"image": {"max_pixels": 9}}}},
            "set max_pixels for image",
        ),
        ("qwen3", LAST, {"transformer": with_messages(chat_template="../../a")}, "outside"),
        ("qwen3", {"Pooling": None}, {}, "files of .* are not valid"),
        ("bert", MEAN, {}, "of type bert"),
        ("qwen3_vl", LAST, {"model_impl": "transformers"}, "only a native family"),
        ("embedding_gemma2", None, {"runner": "generate"}, "only embeds"),
        ("embedding_gemma2", None, {"convert": "classify"}, "only embeds"),
        ("qwen3", None, {"runner": "generate", "convert": "embed"}, "needs --runner pooling"),
        ("qwen3", None, {"runner": "pooling", "convert": "none"}, "no pooler of its own"),
        ("qwen3", None, {"hf_overrides": {"classifier_from_token": "no"}}, "must be two tokens"),
        (
            "qwen3",
            None,
            {"runner": "pooling", "hf_overrides": {"architectures": FROM_TOKENS["architectures"]}},
            "classification head",
        ),
    ],
)
def test_what_is_not_run_stops_the_start_by_name(pooling_of, model_type, modules, options, words):
    with pytest.raises(ConfigError, match=words):
        pooling_of(model_type, modules, **options)
