"""A fault that belongs to one request fails it, and its neighbours' answers do not move."""

from dataclasses import replace

import pytest
import torch

from foveal.engine.runner import executor
from foveal.errors import UnavailableError
from tests.engines import Run, assert_all_same, assert_same, make_engine, make_prompts
from tests.helpers import ask, image, picture


def raises(embeddings):
    raise RuntimeError("the encoder fell")


@pytest.fixture(scope="module")
def prompts(processor):
    return make_prompts(
        processor, *(ask(image(picture(i), "low"), f"Is it {i}?") for i in range(3))
    )


@pytest.fixture(params=[False, True], ids=["sync", "async"])
def engine(request, tiny_model):
    """When it runs ahead, a fault may come to light only after the next step has been launched."""
    engine = make_engine(tiny_model)
    engine.async_scheduling = request.param
    return engine


def spoil_token(engine, processor, text):
    table = engine.runner.model.embed_tokens
    table.weight = table.weight.clone()  # or the mapped file would change
    table.weight[processor.tokenizer.encode(text)] = torch.nan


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
def test_a_bad_image(tiny_model, engine, prompts, monkeypatch, spoil, cause):
    doomed = engine.runner.encoder_runner.encoder._inputs(prompts[1].tiles[0].tile.inputs)["pixels"]
    encode = engine.runner.encoder_runner.encoder._adapter.get_image_features

    def faulty(model, inputs):
        pairs = zip(encode(model, inputs), inputs, strict=True)
        return [spoil(out) if torch.equal(tile["pixels"], doomed) else out for out, tile in pairs]

    monkeypatch.setattr(engine.runner.encoder_runner.encoder._adapter, "get_image_features", faulty)
    check_isolation(tiny_model, engine, prompts, cause)


def test_logits_that_are_not_numbers(tiny_model, engine, processor, prompts):
    spoil_token(engine, processor, "1")
    check_isolation(tiny_model, engine, prompts, "logits were not finite")


def test_a_token_that_crashes_the_batch(tiny_model, engine, processor, prompts, monkeypatch):
    doomed = processor.tokenizer.encode("1")[0]
    prepare = engine.runner.model.prepare_inputs

    def out_of_range(batch):
        ids = batch.token_ids
        return prepare(replace(batch, token_ids=ids + 9999 * (ids == doomed)))

    monkeypatch.setattr(engine.runner.model, "prepare_inputs", out_of_range)
    check_isolation(tiny_model, engine, prompts, "IndexError")


@pytest.mark.parametrize("stage", ["forward", "logits", "sampler"])
def test_a_fault_in_the_middle_of_an_answer(tiny_model, engine, prompts, monkeypatch, stage):
    """The neighbours' penalties and draws must also survive being run again alone."""
    options = {"temperature": 1, "repetition_penalty": 1.5}
    expected = Run(make_engine(tiny_model), prompts, **options).tokens
    pack, sample = executor.pack_batch, engine.runner.sampler._sample
    failed_batches = []

    def is_doomed(sequence):
        return sequence.prompt is prompts[1] and sequence.num_outputs >= 3

    def faulty_pack(requests, *rest):
        if stage == "forward" and any(is_doomed(request.sequence) for request in requests):
            failed_batches.append(len(requests))
            raise RuntimeError
        return pack(requests, *rest)

    def faulty_sample(logits, rows, num_logprobs):
        doomed = [i for i, row in enumerate(rows) if is_doomed(row.sequence)]
        if stage == "logits":
            logits[doomed] = torch.nan
        results = sample(logits, rows, num_logprobs)
        if stage == "sampler" and doomed:
            raise RuntimeError
        return results

    monkeypatch.setattr(executor, "pack_batch", faulty_pack)
    monkeypatch.setattr(engine.runner.sampler, "_sample", faulty_sample)
    run = Run(engine, prompts, **options)
    assert [len(tokens) for tokens in run.tokens[::2]] == [10, 10]
    assert 3 <= len(run.tokens[1]) <= 4
    assert [output for output in run.outputs[1] if output.is_last] == run.outputs[1][-1:]
    assert run.outputs[1][-1].error.code == "request_failed"
    assert failed_batches == ([3, 1] if stage == "forward" else [])  # once together, once alone
    assert_all_same(run, expected)


def test_a_failed_request_leaves_a_shared_prefix_in_the_cache(engine, processor):
    shared = "The quick brown fox jumps over the lazy dog. " * 8
    good, bad, later = make_prompts(processor, *(ask(shared + end) for end in "?1!"))
    spoil_token(engine, processor, "1")
    Run(engine, [good])
    failed = Run(engine, [bad])
    assert failed.outputs[0][-1].error
    assert Run(engine, [later]).stats.prefix_hits == failed.stats.prefix_hits > 64


@pytest.mark.parametrize("max_tokens", [512, 48], ids=["whole", "chunked"])
def test_a_nan_does_not_reach_those_who_share_the_text_before_it(tiny_model, processor, max_tokens):
    """The reference's attention, like Triton's, multiplies later values by zero."""
    shared = "The quick brown fox jumps over the lazy dog."
    bad, *good = make_prompts(processor, *(ask(shared + end) for end in ("1" + "?" * 60, "?", "!")))
    engine = make_engine(tiny_model, kernels="reference", max_num_batched_tokens=max_tokens)
    engine.async_scheduling = True
    spoil_token(engine, processor, "1")
    run = Run(engine, [bad, *good], max_tokens=3)
    assert [bool(outputs[-1].error) for outputs in run.outputs] == [True, False, False]


@pytest.mark.parametrize("stage", ["encoder", "decoder"])
def test_a_failed_allocation_is_not_blamed_on_the_request(tiny_model, prompts, monkeypatch, stage):
    engine = make_engine(tiny_model)
    encoder, model = engine.runner.encoder_runner.encoder, engine.runner.model
    target = (encoder, "encode") if stage == "encoder" else (model, "prepare_inputs")
    monkeypatch.setattr(*target, lambda _: torch.empty(2**60, dtype=torch.uint8))
    error = Run(engine, prompts[:1]).outputs[0][-1].error
    assert (type(error), error.code) == (UnavailableError, "out_of_memory")
