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


def test_streams_get_as_much_time_as_the_encoder(engine, prompts, monkeypatch):
    """On a clock by which a slice takes three seconds, and a step of the decoder one."""
    now, turns = [0], []

    def timed(name, seconds, work):
        def run(*args):
            now[0] += seconds
            turns.append(name)
            return work(*args)

        return run

    monkeypatch.setattr("time.perf_counter", lambda: now[0])
    monkeypatch.setattr(
        engine.runner.encoder_runner.slicer,
        "run",
        timed("T", 3, engine.runner.encoder_runner.slicer.run),
    )
    monkeypatch.setattr(engine.runner, "_compute", timed("d", 1, engine.runner._compute))
    for number, prompt in enumerate(prompts[:2]):
        engine.add_request(EngineCoreRequest(number, prompt, Sampling()))
    for _ in range(15):
        engine.step()
    assert "".join(turns) == "Tddd" * 5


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
