"""What the engine shares between requests, and what must not move an answer."""

import re
import sys

import pytest
import torch

from foveal import Sampling, Settings
from foveal.engine.messages import EngineCoreRequest
from foveal.engine.runner.graphs import DecodeGraphs
from foveal.kernels.reference import Kernels
from foveal.service.input_processor import load_processor
from tests import tiny
from tests.engines import Reference, Run, assert_all_same, assert_same, make_engine, make_prompts
from tests.helpers import ask, image, picture, say

CHATS = [
    ask("Tell me about the sea."),
    ask(image(picture(1)), "Describe this image."),
    ask("First:", image(picture(2, (40, 200))), "Second:", image(picture(3, (7, 5))), "Compare."),
    [*ask(image(picture(1)), "What?"), say("assistant", "A cat."), *ask(image(picture(1)), "Now?")],
]


@pytest.fixture(scope="module")
def prompts(processor):
    return make_prompts(processor, *CHATS)


@pytest.fixture(scope="module")
def plain(tiny_model, prompts):
    """Each prompt whole, alone and cold, on the reference kernels."""
    answers = []
    for prompt in prompts:
        engine = make_engine(tiny_model, kernels="reference")
        vars(engine.scheduler.config)["max_num_pixels"] = 10**9
        run = Run(engine, [prompt], max_tokens=30)
        assert run.num_steps == 30
        answers += run.tokens
    return answers


@pytest.mark.parametrize("stored", [torch.float32, torch.float16])
def test_smolvlm2_equals_transformers_whatever_it_is_stored_in(tmp_path, stored):
    folder = tiny.idefics3(tmp_path, "smolvlm", stored)
    prompts = make_prompts(load_processor(Settings(model=folder)), CHATS[1])
    reference = Reference(folder)
    reference.check(Run(make_engine(folder), prompts).tokens[0], reference.inputs(CHATS[1]))


def test_eager_decoding_gives_the_same(tiny_model, prompts, plain):
    engine = make_engine(tiny_model, enforce_eager=True)
    assert engine.runner.graphs is None
    assert_all_same(Run(engine, prompts, max_tokens=30), plain)


def test_a_seeded_answer_survives_batching_and_preemption(tiny_model, prompts):
    options = {"max_tokens": 40, "temperature": 1}
    alone = Run(make_engine(tiny_model), prompts[:1], **options).tokens[0]
    crowd = Run(make_engine(tiny_model, kv_cache_tokens=96), prompts[:1] * 3, **options)
    assert crowd.stats.preemptions
    assert_all_same(crowd, [alone] * 3)


def test_another_image_under_the_same_text_is_not_taken_from_the_cache(tiny_model, processor):
    one, other = make_prompts(processor, *(ask(image(picture(i)), "What?") for i in (1, 2)))
    assert one.token_ids == other.token_ids
    engine = make_engine(tiny_model)
    first, second = Run(engine, [one]), Run(engine, [other])
    assert second.stats.prefix_hits == 0
    assert first.tokens[0][0].top_logprobs != second.tokens[0][0].top_logprobs
    assert_same(second.tokens[0], Run(make_engine(tiny_model), [other]).tokens[0])


def test_a_changed_corner_costs_its_tile_and_the_overview(tiny_model, processor):
    before = picture(1, (96, 96))
    after = before.copy()
    after.paste("red", (80, 80, 90, 90))
    prompts = make_prompts(processor, ask(image(before), "What?"), ask(image(after), "What?"))
    engine = make_engine(tiny_model)
    Run(engine, prompts[:1])
    stats = Run(engine, prompts[1:]).stats
    assert stats.encoder_queries - stats.encoder_hits == 2
    assert stats.prefix_hits >= 48


def test_requests_that_arrive_together_share_one_encode_and_one_prefill(tiny_model, prompts):
    prompt = prompts[1]
    stats = Run(make_engine(tiny_model), [prompt] * 4).stats
    assert stats.encoder_queries - stats.encoder_hits == len(prompt.tiles)
    assert stats.prefix_hits == 3 * ((len(prompt.token_ids) - 1) // 16 * 16)


def test_a_salt_keeps_caches_apart(tiny_model, processor):
    engine = make_engine(tiny_model)
    hits = []
    for salt in ("ann", "bob", "ann"):
        stats = Run(engine, make_prompts(processor, CHATS[1], cache_salt=salt)).stats
        hits.append(stats.prefix_hits + stats.encoder_hits)
    assert hits[:2] == [0, 0]
    assert hits[2] > 0


@pytest.mark.skipif(sys.platform != "linux", reason="Triton is for Linux")
def test_the_whole_engine_on_triton(tiny_model, prompts, plain):
    """Chunked, batched, cached, and padded into the graphs' fixed buffers."""
    options = {"kernels": "triton", "device": "auto", "dtype": "float32", "max_num_seqs": 4}
    engine = make_engine(tiny_model, max_num_batched_tokens=40, **options)
    assert engine.runner.kernels.name == "triton"
    assert engine.runner.graphs
    run = Run(engine, [prompts[0], prompts[1], prompts[1]], max_tokens=12)
    assert run.stats.prefix_hits
    assert_all_same(run, [plain[0], plain[1], plain[1]])


def test_a_recording_that_misses_a_step_is_not_used(tiny_model, prompts, plain, monkeypatch):
    # The reference uses torch, which a CPU graph does not capture.
    monkeypatch.setattr("foveal.kernels.cpu.CpuKernels.act_and_mul", Kernels.act_and_mul)
    engine = make_engine(tiny_model)
    assert engine.runner.graphs is None
    assert re.fullmatch(r"a graph's output .* off an eager step's", engine.runner.eager_reason)
    assert_all_same(Run(engine, prompts[:1]), plain[:1])


def test_a_graph_that_only_rounds_differently_is_used(tiny_model, monkeypatch):
    replay = DecodeGraphs.replay
    monkeypatch.setattr(DecodeGraphs, "replay", lambda *args: replay(*args) * (1 + 1e-5))
    assert make_engine(tiny_model).runner.graphs


def test_running_ahead_takes_one_more_call_and_stops_where_it_should(tiny_model, prompts, plain):
    engine = make_engine(tiny_model)
    engine.async_scheduling = True
    run = Run(engine, prompts[:1], max_tokens=30)
    assert run.num_steps == 31
    assert_all_same(run, plain[:1])
    ids = [token.id for token in plain[0]]
    engine.add_request(EngineCoreRequest(-1, prompts[0], Sampling(), frozenset(ids[5:6])))
    outputs = []
    while engine.has_work:
        outputs += engine.step().outputs
    assert [token.id for output in outputs for token in output.tokens] == ids[
        : ids.index(ids[5]) + 1
    ]
    assert outputs[-1].finish_reason == "stop"


def test_repetition_penalty_equals_transformers(tiny_model, prompts, plain):
    reference = Reference(tiny_model)
    expected, _ = reference.generate(reference.inputs(CHATS[0]), 30, repetition_penalty=1.5)
    run = Run(make_engine(tiny_model), prompts[:1], max_tokens=30, repetition_penalty=1.5)
    assert [token.id for token in run.tokens[0]] == expected != [token.id for token in plain[0]]


@pytest.mark.parametrize("is_aborted", [False, True])
def test_tokens_are_sent_before_an_image_is_encoded(tiny_model, prompts, plain, is_aborted):
    engine = make_engine(tiny_model)
    engine.async_scheduling = True
    engine.add_request(EngineCoreRequest(-1, prompts[0], Sampling(max_tokens=2)))
    engine.step()
    engine.add_request(EngineCoreRequest(-2, prompts[1], Sampling(max_tokens=1)))
    assert [output.tokens[0].id for output in engine.step().outputs] == [plain[0][0].id]
    assert not engine.runner.encoder_cache.nbytes
    if is_aborted:
        engine.abort_request(-1)
        engine.abort_request(-2)
    assert_all_same(Run(engine, prompts[1:2]), plain[1:2])
