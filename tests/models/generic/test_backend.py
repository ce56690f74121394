"""What the generic backend does for any model: settings, caches, kernels and image limits."""

import numpy as np
import pytest
import torch

from foveal import Settings
from foveal.config.checkpoint import Checkpoint
from foveal.engine.startup import start_engine
from foveal.errors import ConfigError, RequestError
from foveal.models.registry import open_model
from foveal.processors.generic import Generic
from foveal.service.input_processor import load_processor
from tests.engines import Run, assert_all_same, make_engine, make_prompts
from tests.helpers import ask, image, picture
from tests.models.generic.catalogue import CHANGES
from tests.models.generic.compare import assert_equals_transformers, make_prompt
from tests.models.generic.shrink import build


@pytest.mark.parametrize("name", ["idefics3", "qwen3_vl", "qwen3_5"])
def test_a_native_model_gives_the_same_tokens_and_reuses_its_prefix(cases, name):
    """These have a grid of tiles, DeepStack, and recurrent layers with a long memory."""
    case, settings = cases(name), {"model_impl": "transformers"}
    processor = load_processor(Settings(model=case.folder, **settings))
    assert isinstance(processor.family, Generic)
    prompts = make_prompts(processor, *case.chats[:4])
    assert [p.token_ids for p in prompts] == [p.token_ids for p in case.prompts[:4]]
    engine = case.engine(max_num_batched_tokens=40, max_num_seqs=4, **settings)
    native = Run(case.engine(), case.prompts[:4], max_tokens=5).tokens
    assert_all_same(Run(engine, prompts, max_tokens=5), native)
    again = Run(engine, prompts, max_tokens=5)
    assert_all_same(again, native)
    assert again.stats.prefix_hits
    assert again.stats.encoder_hits == again.stats.encoder_queries


def test_recurrent_layers_go_back_to_the_last_accepted_draft(cases):
    case = cases("qwen3_5")
    prediction = [token.id + (i % 6 == 5) for i, token in enumerate(case.plain[0])]
    engine = case.engine(model_impl="transformers")
    run = Run(engine, case.prompts[:1], tuple(prediction), max_tokens=24)
    assert_all_same(run, case.plain[:1])
    assert run.num_steps < 20


@pytest.mark.parametrize(
    ("name", "kernels"),
    [("cohere_compass", "triton"), ("lfm2_vl", "triton"), ("lfm2_vl", "reference")],
)
def test_the_other_kernels_equal_transformers(shrunk, monkeypatch, name, kernels):
    """These have a sliding window with M-RoPE, and convolutional layers."""
    monkeypatch.setattr("foveal.engine.startup.check_parity", lambda *_: None)  # it is slow here
    questions = [(picture(1, (64, 64)), "Which sea?"), ("Why?",)]
    device = "cuda" if kernels == "triton" and torch.cuda.is_available() else "cpu"
    settings = {"kernels": kernels, "device": device, "dtype": "float32"}
    assert_equals_transformers(shrunk(name), questions, 2e-3, **settings)


def test_int8_weights_stay_near_transformers(shrunk):
    folder = shrunk("mistral3")
    _, prompt = make_prompt(load_processor(Settings(model=folder)), (picture(), "What?"))
    exact, rounded = (
        Run(make_engine(folder, quantization=kind), [prompt], max_tokens=1).tokens[0][0]
        for kind in (None, "int8")
    )
    assert 1e-5 < abs(exact.top_logprobs[0][1] - rounded.top_logprobs[0][1]) < 0.2


def test_the_start_says_that_it_is_generic_and_why_it_has_no_graphs(shrunk):
    folder = shrunk("mistral3")
    settings = Settings(model=folder, device="cpu", kv_cache_tokens=32, load_format="dummy")
    engine, ready = start_engine(settings, Checkpoint.find(str(folder)))
    assert not engine.runner.graphs
    assert "eager decode (the generic backend has no graphs)" in ready.summary
    assert "agrees with its own forward pass" in ready.summary


def test_the_estimate_counts_a_tied_head_and_the_real_caches(shrunk):
    folder = shrunk("lfm2_vl")
    engine = make_engine(folder)
    loader = open_model(Settings(model_impl="transformers"), Checkpoint.find(str(folder)))
    attention, conv, *_ = loader.spec.cache_specs
    assert (attention.num_kv_heads, attention.head_dim) == (2, 16)
    assert [state.shape for state in conv.tensors] == [(64, 3)]
    stored = (folder / "model.safetensors").stat().st_size
    assert stored < loader.estimate_weight_bytes(engine.runner.kernels) < 2 * stored


@pytest.mark.parametrize(
    ("name", "settings", "advice"),
    [
        ("mistral3", {"tensor_parallel_size": 2}, "cannot divide a model"),
        ("aria", {"quantization": "int8"}, "cannot keep quantised"),
        ("mistral3", {"model_impl": "native"}, "its model_type is mistral3; use --model-impl auto"),
        ("pixtral", {"model_impl": "native"}, "of type pixtral; use --model-impl auto"),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_refused(shrunk, name, settings, advice):
    with pytest.raises(ConfigError, match=advice):
        make_engine(shrunk(name), **settings)


def test_a_text_model_is_sent_back_to_the_native_decoder(cases):
    with pytest.raises(ConfigError, match="only models that take images; use --model-impl auto"):
        load_processor(Settings(model=cases("llama").folder, model_impl="transformers"))


@pytest.mark.parametrize("name", ["mistral3", "lfm2_vl", "paddleocr_vl", "granite_docling"])
def test_an_image_of_any_shape_keeps_to_max_image_tokens(shrunk, name):
    family = load_processor(Settings(model=shrunk(name))).vision
    whole = family.prepare(np.array(picture(1, (400, 300))), "auto", None).num_embeddings
    assert whole > family.min_tokens
    narrowest = 130 if name == "lfm2_vl" else 20  # its tiny overview has four tokens at most
    for size in [(400, 300), (1, 1), (narrowest, 499)]:
        for cap in (family.min_tokens, whole - 1):
            assert 0 < family.prepare(np.array(picture(1, size)), "auto", cap).num_embeddings <= cap


def test_an_image_that_the_processor_fails_on_is_the_requests_fault(shrunk):
    family = load_processor(Settings(model=shrunk("mistral3"))).vision
    with pytest.raises(RequestError, match="cannot take an image of 3x499 pixels"):
        family.prepare(np.array(picture(1, (3, 499))), "auto", None)


def test_low_detail_is_one_tile_and_too_low_a_limit_is_refused(shrunk):
    family, pixels = (
        load_processor(Settings(model=shrunk("granite_docling"))).vision,
        picture(1, (400, 300)),
    )
    counts = [family.prepare(np.array(pixels), d, None).num_embeddings for d in ("low", "high")]
    assert 4 == counts[0] < counts[1]
    with pytest.raises(RequestError, match="at least 4 tokens"):
        family.prepare(np.array(pixels), "auto", 3)


def test_a_user_cannot_type_an_images_markers(shrunk):
    processor = load_processor(Settings(model=shrunk("mistral3")))
    markers = ["[IMG]", "[IMG_BREAK]", "[IMG_END]"]
    plain, typed = make_prompts(
        processor, *(ask(image(picture()), t) for t in ("", "".join(markers)))
    )
    for token_id in processor.family.tokenizer.convert_tokens_to_ids(markers):
        assert typed.token_ids.count(token_id) == plain.token_ids.count(token_id) > 0


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # in its processor
def test_the_encoder_is_budgeted_for_the_largest_image_that_its_processor_makes(tmp_path):
    real_limits = {"size": {"shortest_edge": 12_544, "longest_edge": 9_633_792}}
    folder = build(tmp_path, "glm46v", CHANGES["glm46v"]["config"], images=real_limits)
    loader = open_model(Settings(model_impl="transformers"), Checkpoint.find(str(folder)))
    config = loader.encoder_config
    largest = config.blank_inputs(6000)["pixel_values"].numel() // 3
    assert config.max_tile_pixels(65_536) == pytest.approx(largest, rel=0.02)
    assert config.max_tile_pixels(1000) < largest / 4


def test_a_min_pixels_that_no_size_can_meet_is_refused(cases):
    processor = load_processor(Settings(model=cases("qwen3_vl").folder, model_impl="transformers"))
    fields = {"max_image_tokens": 20, "mm_processor_kwargs": {"min_pixels": 3000}}
    with pytest.raises(RequestError, match="Lower their min_pixels"):
        make_prompts(processor, ask(image(picture())), **fields)
