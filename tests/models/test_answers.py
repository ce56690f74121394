"""Every family gives transformers' answers, however the work is cut up, shared or interrupted."""

import sys
from dataclasses import replace

import pytest

from foveal.config.families import NATIVE_TYPES
from foveal.config.model import ModelConfig
from foveal.engine.runner.model_runner import ModelRunner
from foveal.engine.scheduling.fairness import PriorityClass
from tests import zoo
from tests.engines import Run, assert_all_same, make_prompts
from tests.helpers import ask, image, picture, say


def test_the_zoo_has_every_model_type():
    chat_types = {name: one for name, one in NATIVE_TYPES.items() if not one.is_bidirectional}
    vision_types = {name for name, family in chat_types.items() if family.vision_adapter}
    assert {name.partition("-")[0] for name in zoo.BUILDERS} == set(chat_types)
    assert {name.partition("-")[0] for name in zoo.VISION} == vision_types


def test_tokens_and_logits_equal_transformers(case):
    for chat, prompt, tokens in zip(case.chats, case.prompts, case.plain, strict=True):
        inputs = case.reference.inputs(chat)
        assert list(prompt.token_ids) == inputs["input_ids"][0].tolist()
        case.reference.check(tokens, inputs)
    window = ModelConfig.from_hf_config(case.processor.family.hf_config).sliding_window
    assert len(case.prompts[0].token_ids) > 2 * (window or 0)


@pytest.mark.parametrize("budget", [1, 37])
def test_chunked_equals_whole(case, budget):
    span = getattr(case.loader().encoder_config, "max_bidirectional_tokens", 1)
    # With no room for embeddings, only the tiles that a sequence has reached may stay.
    engine = case.engine(max_num_batched_tokens=max(budget, span), encoder_cache_bytes=1)
    assert_all_same(Run(engine, case.prompts[1:3], max_tokens=4), case.plain[1:3])
    assert engine.runner.encoder_cache.nbytes == 0


def test_batched_and_cached_equal_alone_and_cold(case):
    engine = case.engine()
    assert engine.runner.graphs
    assert_all_same(Run(engine, case.prompts, max_tokens=24), case.plain)
    again = Run(engine, case.prompts)
    assert_all_same(again, case.plain)
    for prompt, outputs in zip(case.prompts, again.outputs, strict=True):
        assert outputs[-1].num_cached_tokens == (len(prompt.token_ids) - 1) // 16 * 16


def test_preempted_equals_uninterrupted(case):
    """The engine runs a step ahead, so the token of a preempted sequence is still on its way."""
    # Room for the first three prompts, but not for their answers.
    room = sum(len(prompt.token_ids) + 16 for prompt in case.prompts[:3])
    engine = case.engine(kv_cache_tokens=room)
    engine.async_scheduling = True
    # Every step takes every request, so that no answer ends ahead of the others.
    plan = engine.scheduler.fair_share.plan
    engine.scheduler.fair_share.plan = lambda *args: [
        one for one in plan(*args) if one.priority is PriorityClass.ALL
    ]
    run = Run(engine, case.prompts[:4], max_tokens=24)
    assert run.stats.preemptions
    assert {len(tokens) for tokens in run.tokens} == {24}
    assert_all_same(run, case.plain[:4])


def test_a_follow_up_or_another_question_does_not_redo_the_image(seeing):
    photo, preamble = image(picture(1)), say("system", "The picture shows a cat on the table.")
    first = [preamble, *ask(photo, "Describe this image, and then tell me about the sea.")]
    later = [[*first, say("assistant", "A cat."), *ask("Why?")], [preamble, *ask(photo, "What?")]]
    opening, *prompts = make_prompts(seeing.processor, first, *later)
    engine = seeing.engine()
    Run(engine, [opening])
    run, image_end = Run(engine, prompts), opening.mm_positions[0][-1] + 1
    assert run.stats.encoder_hits == run.stats.encoder_queries
    assert run.outputs[0][-1].num_cached_tokens > image_end
    assert run.outputs[1][-1].num_cached_tokens >= image_end // 16 * 16
    for chat, tokens in zip(later, run.tokens, strict=True):
        seeing.reference.check(tokens, seeing.reference.inputs(chat))


def test_a_encoder_in_slices_equals_one_in_a_piece(seeing):
    engine = seeing.engine()
    engine.runner.encoder_runner.slicer.seconds = 0
    assert_all_same(Run(engine, seeing.prompts[:3]), seeing.plain[:3])


def test_int8_stays_near(case):
    run = Run(case.engine(quantization="int8"), case.prompts[1:2], max_tokens=1)
    ours, exact = (dict(tokens[0].top_logprobs) for tokens in (run.tokens[0], case.plain[1]))
    best = case.plain[1][0].id
    assert 0 < abs(ours[best] - exact[best]) < 0.3


@pytest.mark.parametrize(
    ("settings", "most"),
    [
        ({"quantization": "int4"}, 1),
        ({"quantization": "fp8"}, 0.4),
        ({"quantization": "int8", "dtype": "bfloat16", "kv_cache_dtype": "fp8_e4m3"}, 0.4),
    ],
    ids=str,
)
def test_each_rounding_stays_near(cases, settings, most):
    case = cases("qwen3_vl")
    run = Run(case.engine(**settings), case.prompts[1:2], max_tokens=1, top_logprobs=20)
    ours, best = dict(run.tokens[0][0].top_logprobs), case.plain[1][0]
    assert 1e-4 < abs(ours[best.id] - best.logprob) < most


def test_another_image_under_the_same_text_is_seen(seeing):
    chats = [ask(image(picture(seed)), "Describe this image.") for seed in (1, 2)]
    engine = seeing.engine()
    for chat, prompt in zip(chats, make_prompts(seeing.processor, *chats), strict=True):
        seeing.reference.check(Run(engine, [prompt]).tokens[0], seeing.reference.inputs(chat))


@pytest.mark.skipif(sys.platform != "linux", reason="Triton is for Linux")
@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen2_5_vl", "qwen3_5_moe", "gemma4-small"])
def test_each_kind_of_layer_on_triton(cases, name, monkeypatch):
    """Chunked, batched and cached. The kernels' own tests cover the start-up check."""
    monkeypatch.setattr(ModelRunner, "_check_kernels", lambda *_: None)
    case, options = cases(name), {"kernels": "triton", "device": "auto", "dtype": "float32"}
    engine = case.engine(max_num_batched_tokens=40, max_num_seqs=2, **options)
    assert (engine.runner.kernels.name, bool(engine.runner.graphs)) == ("triton", True)
    which = 0 if name.startswith("gemma") else 5  # the shortest that shows what is particular
    run = Run(engine, [case.prompts[which]] * 2, max_tokens=3)
    assert run.stats.prefix_hits
    assert_all_same(run, [case.plain[which]] * 2)


def break_images(**changes):
    return lambda engine, prompt: replace(
        prompt, images=tuple(replace(image, **changes) for image in prompt.images)
    )


def break_decoder(change):
    def spoil(engine, prompt):
        change(engine.runner)
        return prompt

    return spoil


def swap_rows_and_columns(engine, prompt):
    return break_images(positions=prompt.images[0].positions[[0, 2, 1]])(engine, prompt)


def drop_deep_features(engine, prompt):
    encode = engine.runner.encoder_runner.encoder.encode
    engine.runner.encoder_runner.encoder.encode = lambda tiles: [
        levels[:, :-1] for levels in encode(tiles)
    ]
    return prompt


def narrow_the_window(runner):
    config = runner.model.config
    runner.model.config = replace(config, sliding_window=config.sliding_window - 1)


def make_every_layer_bidirectional(runner):
    architecture = replace(runner.model.config.architecture, full_layers_are_causal=False)
    runner.model.config = replace(runner.model.config, architecture=architecture)


def take_half_of_the_rope_table(runner):
    for rope in runner.model._ropes.values():
        rope._is_interleaved, rope._table = False, None


def forget_between_chunks(runner):
    remember = runner.kernels.gated_delta_rule

    def forget(qkv, gates, rates, memory, metadata):
        return remember(qkv, gates, rates, memory.zero_(), metadata)

    runner.kernels.gated_delta_rule = forget


@pytest.mark.parametrize(
    ("name", "spoil"),
    [
        ("qwen2_vl", break_images(positions=None)),
        ("qwen2_5_vl", swap_rows_and_columns),
        ("qwen3_vl", swap_rows_and_columns),
        ("qwen3_vl", drop_deep_features),
        ("qwen3_5", swap_rows_and_columns),
        ("qwen3_5", break_decoder(forget_between_chunks)),
        ("gemma3", break_images(is_bidirectional=False)),
        ("gemma3", break_decoder(narrow_the_window)),
        ("gemma4", break_images(is_bidirectional=False)),
        ("gemma4", break_decoder(make_every_layer_bidirectional)),
        ("glm4v", break_decoder(take_half_of_the_rope_table)),
    ],
)
def test_a_wrong_position_mask_or_state_would_fail_these_tests(cases, name, spoil):
    case = cases(name)
    engine = case.engine(enforce_eager=True)
    run = Run(engine, [spoil(engine, case.prompts[1])])
    assert len(run.tokens[0]) == 10
    with pytest.raises(AssertionError):
        assert_all_same(run, [case.plain[1]], tolerance=1e-2)
