"""The encoder is paused between its layers, and nobody's answer moves."""

import itertools

import pytest

from foveal import Sampling
from foveal.engine.messages import EngineCoreRequest
from tests.engines import Run, assert_all_same, make_engine, make_prompts
from tests.helpers import ask, image, picture


@pytest.fixture
def engine(tiny_model):
    engine = make_engine(tiny_model)
    engine.runner.encoder_runner.slicer.seconds = 0  # every layer is a slice
    return engine


@pytest.fixture(scope="module")
def prompts(processor):
    return make_prompts(processor, ask("Tell me."), *(ask(image(picture(i))) for i in (1, 2)))


def test_a_new_text_request_is_answered_inside_a_tile(engine, prompts):
    engine.add_request(EngineCoreRequest(-1, prompts[1], Sampling(max_tokens=1)))
    for _ in range(3):
        engine.step()
    engine.add_request(EngineCoreRequest(-2, prompts[0], Sampling(max_tokens=3)))
    while not any(output.finish_reason for output in engine.step().outputs):
        pass
    assert engine.scheduler.admission.sequences.keys() == {-1}
    assert not engine.runner.encoder_cache.nbytes


@pytest.mark.parametrize("name", ["qwen3_vl", "idefics3"])
def test_an_operation_that_is_split_gives_the_same_answer(cases, name, monkeypatch):
    monkeypatch.setattr("foveal.models.vision.splitter._ROW_MULTIPLE", 5)
    case, sizes = cases(name), []
    engine = case.engine()
    splitter, attend = (
        engine.runner.encoder_runner.encoder.splitter,
        engine.runner.kernels.encoder_attention,
    )
    splitter.max_flops = 1
    engine.runner.kernels.encoder_attention = lambda q, *rest: (
        sizes.append(q.shape),
        attend(q, *rest),
    )[1]
    assert_all_same(Run(engine, case.prompts), case.plain)
    assert {(length <= 5, num_heads) for length, num_heads, _ in sizes} == {(True, 1)}


def test_a_tile_is_given_up_when_its_request_is(engine, tiny_model, prompts):
    engine.add_request(EngineCoreRequest(-1, prompts[1], Sampling()))
    for _ in range(3):
        engine.step()
    engine.abort_request(-1)
    assert_all_same(Run(engine, prompts[2:]), Run(make_engine(tiny_model), prompts[2:]).tokens)
    assert prompts[1].tiles[0].key not in engine.runner.encoder_cache


def test_each_tile_is_encoded_once(engine, prompts, monkeypatch):
    calls, encode = itertools.count(), engine.runner.encoder_runner.encoder.encode
    monkeypatch.setattr(
        engine.runner.encoder_runner.encoder,
        "encode",
        lambda tiles: (next(calls), encode(tiles))[1],
    )
    engine.runner.encoder_cache.max_bytes = 1
    vars(engine.scheduler.config)["max_num_batched_tokens"] = 3  # so chunks end inside tiles
    Run(engine, prompts[1:])
    assert next(calls) == sum(len(prompt.tiles) for prompt in prompts)
