"""A fault that belongs to one request fails it, and its neighbours' answers do not move."""

import pytest
import torch

from tests.engines import Run, assert_same, make_engine, make_prompts
from tests.helpers import ask, image, picture


def raises(embeddings):
    raise RuntimeError("the tower fell")


@pytest.fixture(scope="module")
def prompts(processor):
    return make_prompts(
        processor, *(ask(image(picture(i), "low"), f"Is it {i}?") for i in range(3))
    )


def check_isolation(tiny_model, engine, prompts, cause):
    expected = Run(make_engine(tiny_model), prompts).tokens
    vars(engine.scheduler.capacity)["max_num_pixels"] = 10**9  # so the tiles fail in one batch
    for _ in range(2):  # the second time, from whatever the first left in the caches
        run = Run(engine, prompts)
        assert cause in run.deltas[1][-1].error
        assert sum(delta.is_last for delta in run.deltas[1]) == 1
        assert_same(run.tokens[0], expected[0])
        assert_same(run.tokens[2], expected[2])


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (raises, "the tower fell"),
        (lambda embeddings: embeddings[1:], "3 embeddings for 4 slots"),
        (lambda embeddings: embeddings * torch.nan, "not finite"),
    ],
)
def test_a_bad_image(tiny_model, prompts, monkeypatch, spoil, cause):
    engine = make_engine(tiny_model)
    doomed = engine.tower._inputs(prompts[1].tiles[0].tile)["pixels"]
    encode = engine.tower._family.encode

    def faulty(model, inputs):
        pairs = zip(encode(model, inputs), inputs, strict=True)
        return [spoil(out) if torch.equal(tile["pixels"], doomed) else out for out, tile in pairs]

    monkeypatch.setattr(engine.tower._family, "encode", faulty)
    check_isolation(tiny_model, engine, prompts, cause)


def test_logits_that_are_not_numbers(tiny_model, processor, prompts):
    engine = make_engine(tiny_model)
    engine.decoder.embeddings = engine.decoder.embeddings.clone()  # not the mapped file
    engine.decoder.embeddings[processor.tokenizer.encode("1")] = torch.nan
    check_isolation(tiny_model, engine, prompts, "logits were not finite")


def test_a_token_that_crashes_the_batch(tiny_model, processor, prompts, monkeypatch):
    engine, doomed = make_engine(tiny_model), processor.tokenizer.encode("1")[0]
    embed = engine.decoder.embed
    monkeypatch.setattr(engine.decoder, "embed", lambda ids: embed(ids + 9999 * (ids == doomed)))
    check_isolation(tiny_model, engine, prompts, "IndexError")
