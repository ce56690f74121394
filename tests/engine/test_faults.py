"""A fault that belongs to one request fails it, and its neighbours' answers do not move."""

from dataclasses import replace

import pytest
import torch

from foveal.errors import UnavailableError
from tests.engines import Run, assert_same, make_engine, make_prompts
from tests.helpers import ask, image, picture


def raises(embeddings):
    raise RuntimeError("the encoder fell")


@pytest.fixture(scope="module")
def prompts(processor):
    return make_prompts(
        processor, *(ask(image(picture(i), "low"), f"Is it {i}?") for i in range(3))
    )


def check_isolation(tiny_model, engine, prompts, cause):
    expected = Run(make_engine(tiny_model), prompts).tokens
    vars(engine.scheduler.config)["max_num_pixels"] = 10**9  # so the tiles fail in one batch
    for _ in range(2):  # the second time, from whatever the first left in the caches
        run = Run(engine, prompts)
        assert cause in str(run.outputs[1][-1].error)
        assert sum(output.is_last for output in run.outputs[1]) == 1
        assert_same(run.tokens[0], expected[0])
        assert_same(run.tokens[2], expected[2])


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (raises, "the encoder fell"),
        (lambda embeddings: embeddings[1:], "3 embeddings for 4 placeholders"),
        (lambda embeddings: embeddings * torch.nan, "not finite"),
    ],
)
def test_a_bad_image(tiny_model, prompts, monkeypatch, spoil, cause):
    engine = make_engine(tiny_model)
    doomed = engine.runner.encoder_runner.encoder._inputs(prompts[1].tiles[0].tile)["pixels"]
    encode = engine.runner.encoder_runner.encoder._adapter.get_image_features

    def faulty(model, inputs):
        pairs = zip(encode(model, inputs), inputs, strict=True)
        return [spoil(out) if torch.equal(tile["pixels"], doomed) else out for out, tile in pairs]

    monkeypatch.setattr(engine.runner.encoder_runner.encoder._adapter, "get_image_features", faulty)
    check_isolation(tiny_model, engine, prompts, cause)


def test_logits_that_are_not_numbers(tiny_model, processor, prompts):
    engine = make_engine(tiny_model)
    model = engine.runner.model
    model.embed_tokens = model.embed_tokens.clone()  # or the mapped file would change
    model.embed_tokens[processor.tokenizer.encode("1")] = torch.nan
    check_isolation(tiny_model, engine, prompts, "logits were not finite")


def test_a_token_that_crashes_the_batch(tiny_model, processor, prompts, monkeypatch):
    engine, doomed = make_engine(tiny_model), processor.tokenizer.encode("1")[0]
    prepare = engine.runner.model.prepare_inputs

    def out_of_range(batch):
        ids = batch.token_ids
        return prepare(replace(batch, token_ids=ids + 9999 * (ids == doomed)))

    monkeypatch.setattr(engine.runner.model, "prepare_inputs", out_of_range)
    check_isolation(tiny_model, engine, prompts, "IndexError")


def test_a_failed_request_leaves_a_shared_prefix_in_the_cache(tiny_model, processor):
    shared = "The quick brown fox jumps over the lazy dog. " * 8
    good, bad, later = make_prompts(processor, *(ask(shared + end) for end in "?1!"))
    engine = make_engine(tiny_model)
    model = engine.runner.model
    model.embed_tokens = model.embed_tokens.clone()
    model.embed_tokens[processor.tokenizer.encode("1")] = torch.nan
    Run(engine, [good])
    failed = Run(engine, [bad])
    assert failed.outputs[0][-1].error
    assert Run(engine, [later]).stats.prefix_hits == failed.stats.prefix_hits > 64


@pytest.mark.parametrize("stage", ["encoder", "decoder"])
def test_a_failed_allocation_is_not_blamed_on_the_request(tiny_model, prompts, monkeypatch, stage):
    engine = make_engine(tiny_model)
    encoder, model = engine.runner.encoder_runner.encoder, engine.runner.model
    target = (encoder, "encode") if stage == "encoder" else (model, "prepare_inputs")
    monkeypatch.setattr(*target, lambda _: torch.empty(2**60, dtype=torch.uint8))
    error = Run(engine, prompts[:1]).outputs[0][-1].error
    assert (type(error), error.code) == (UnavailableError, "out_of_memory")
