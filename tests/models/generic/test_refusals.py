"""The generic backend never guesses: what it cannot run, or runs differently, stops the start."""

import json
import shutil

import pytest
import transformers
from transformers.models.mistral import modeling_mistral as mistral

from foveal import Settings
from foveal.errors import ConfigError
from foveal.service.input_processor import load_processor
from tests.engines import make_engine, make_prompts
from tests.helpers import ask, image, picture
from tests.models.generic.catalogue import text
from tests.models.generic.compare import assert_equals_transformers
from tests.models.generic.shrink import build


@pytest.mark.parametrize(
    ("model_type", "reason"),
    [
        ("mllama", "cross-attention layers"),
        ("florence2", "encoder-decoder"),
        ("llama4", "layers of type chunked_attention"),
        ("unlimited_ocr", "layers of type reference_sliding_attention"),
        ("paligemma", "attend to later ones"),
        ("blip", "no placeholder token"),
    ],
)
def test_some_are_refused_from_the_config_alone(tmp_path, model_type, reason):
    transformers.AutoConfig.for_model(model_type).save_pretrained(tmp_path)
    with pytest.raises(ConfigError, match=f"is not supported, as .*{reason}"):
        load_processor(Settings(model=tmp_path))


def test_capped_attention_is_refused_before_any_weight_is_downloaded(shrunk, tmp_path):
    folder = shutil.copytree(shrunk("mistral3"), tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    config["text_config"] |= {"model_type": "gemma2", "sliding_window": 24}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "model.safetensors").unlink()
    with pytest.raises(ConfigError, match="its attention takes softcap"):
        load_processor(Settings(model=folder))


def test_bidirectional_images_are_refused_even_if_no_config_tells(cases, monkeypatch):
    with pytest.raises(ConfigError, match="attend to later ones"):
        load_processor(Settings(model=cases("gemma4_unified").folder, model_impl="transformers"))
    monkeypatch.setattr("foveal.config.generic._SEE_LATER_TOKENS", ())
    with pytest.raises(ConfigError, match="attend to later ones"):
        cases("gemma3").engine(model_impl="transformers")


def test_a_processor_that_rewrites_the_text_around_images_is_refused(tmp_path):
    with pytest.raises(ConfigError, match="does more to a prompt than expand each image"):
        make_engine(build(tmp_path, "idefics2", image_text="{}"))


def test_a_checkpoint_without_a_chat_template_needs_one_given(shrunk, tmp_path):
    folder = shutil.copytree(shrunk("mistral3"), tmp_path / "model")
    template = (folder / "chat_template.jinja").rename(tmp_path / "own.jinja")
    with pytest.raises(ConfigError, match=r"has no template.*--chat-template"):
        load_processor(Settings(model=folder))
    assert load_processor(Settings(model=folder, chat_template=template)).vision


@pytest.mark.parametrize(
    ("model_type", "question", "text"),
    [("got_ocr2", " OCR: ", None), ("deepseek_ocr2", "Free OCR.", "<image_token>\nFree OCR.")],
)
def test_a_type_that_is_published_without_a_template_gets_its_own_prompt(
    shrunk, tmp_path, model_type, question, text
):
    folder = shutil.copytree(shrunk(model_type), tmp_path / "model")
    (folder / "chat_template.jinja").unlink()
    processor = load_processor(Settings(model=folder))
    (prompt,) = make_prompts(processor, ask(question, image(picture())))
    expected = processor.family.processor(images=picture(), text=text)["input_ids"][0]
    assert list(prompt.token_ids) == list(expected)
    assert processor.family.make_sample(None)
    if model_type == "got_ocr2":
        assert processor.tokenizer.encode("<|im_end|>")[0] in processor.eos_token_ids


def test_a_layer_that_mixes_tokens_unseen_fails_the_comparison(shrunk, monkeypatch):
    forward = mistral.MistralMLP.forward
    monkeypatch.setattr(mistral.MistralMLP, "forward", lambda m, x: forward(m, x.cumsum(1) / 9))
    with pytest.raises(ConfigError, match=r"\d% off those of its own forward pass"):
        make_engine(shrunk("mistral3"))


def test_wrong_positions_fail_the_comparison(shrunk, monkeypatch):
    monkeypatch.setattr("foveal.processors.generic.Generic.find_positions", lambda *_: None)
    with pytest.raises(ConfigError, match=r"\d% off those of its own forward pass"):
        make_engine(shrunk("paddleocr_vl"))


def test_an_unusual_mlp_or_norm_is_not_fused(shrunk, monkeypatch):
    def clamped(mlp, x):
        return mlp.down_proj(mlp.act_fn(mlp.gate_proj(x)) * mlp.up_proj(x).clamp(max=1))

    norm = mistral.MistralRMSNorm.forward
    monkeypatch.setattr(mistral.MistralMLP, "forward", clamped)
    monkeypatch.setattr(
        mistral.MistralRMSNorm, "forward", lambda m, x: norm(m, x - x.mean(-1, True))
    )
    assert_equals_transformers(shrunk("mistral3"))


def test_an_unlisted_decoder_with_its_own_scales_is_served(tmp_path):
    scales = {"embedding_multiplier": 3.0, "attention_multiplier": 0.4, "residual_multiplier": 0.5}
    config = text(model_type="granite", **scales)
    assert_equals_transformers(build(tmp_path, "lighton_ocr", config))
