"""Drafts change how many steps an answer takes, and nothing in it."""

import itertools
import random
from unittest.mock import Mock

import pytest

from foveal import Sampling
from foveal.engine.messages import EngineCoreRequest
from foveal.engine.scheduling.speculation import Draft, NgramProposer, choose_lengths
from tests.engines import assert_same

_ids = itertools.count(10**6)


def answer(engine, prompt, prediction=(), stop_ids=(), grammar=None, **sampling):
    """Returns the outputs that have tokens, and the number of steps."""
    defaults = {"max_tokens": 60, "logprobs": True, "top_logprobs": 3}
    request = EngineCoreRequest(
        next(_ids),
        prompt,
        Sampling(**defaults | sampling),
        stop_token_ids=frozenset(stop_ids),
        seed="7",
        grammar=grammar,
        prediction=tuple(prediction),
    )
    engine.add_request(request)
    reports = []
    while engine.has_work:
        reports.append(engine.step())
    assert reports[-1].kv_cache_usage == 0
    assert not any(output.error for report in reports for output in report.outputs)
    outputs = [output for report in reports for output in report.outputs if output.tokens]
    return outputs, len(outputs)


def tokens_of(outputs):
    return [token for output in outputs for token in output.tokens]


def ids_of(outputs):
    return [token.id for token in tokens_of(outputs)]


def spoiled(outputs, every=9):
    return [token_id + (i % every == every - 1) for i, token_id in enumerate(ids_of(outputs))]


@pytest.mark.parametrize("name", ["idefics3", "qwen3_vl_moe", "gemma4-small", "qwen3_5"])
@pytest.mark.parametrize("is_ahead", [False, True])
def test_a_prediction_with_mistakes_saves_steps(cases, name, is_ahead):
    """These have images, M-RoPE with experts, shared keys in windows, and recurrent states."""
    case = cases(name)
    plain, _ = answer(case.engine(num_speculative_tokens=0), case.prompts[1])
    engine = case.engine()
    engine.async_scheduling = is_ahead
    for _ in range(2):  # the second time, any rejected token in the prefix cache would show
        outputs, num_steps = answer(engine, case.prompts[1], spoiled(plain))
        assert_same(tokens_of(outputs), tokens_of(plain))
        assert num_steps < 45
        assert sum(output.num_draft_tokens for output in outputs) > 60 - num_steps


@pytest.mark.parametrize("name", ["llama", "qwen3_5"])
def test_caches_that_held_rejected_tokens_are_right_for_the_next_turn(cases, name):
    case = cases(name)
    engine, fresh = case.engine(), case.engine(num_speculative_tokens=0)
    plain, _ = answer(fresh, prompt := case.prompts[0])
    answer(engine, prompt, spoiled(plain, 7))
    longer = type(prompt)((*prompt.token_ids, *ids_of(plain), 5))
    resumed, _ = answer(engine, longer, max_tokens=3)
    assert resumed[0].num_cached_tokens >= len(prompt.token_ids) + 40
    assert_same(tokens_of(resumed), tokens_of(answer(case.engine(), longer, max_tokens=3)[0]))


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 1, "top_p": 0.9},
        {"repetition_penalty": 1.3, "frequency_penalty": 0.5},
        {"grammar": "start: /[a-m]{400}/"},
        {"no_repeat_ngram_size": 2, "logit_bias": {5: 2}},
        {"max_tokens": 21},
    ],
    ids=str,
)
def test_each_row_is_sampled_as_a_step_of_its_own_would_be(cases, options):
    case = cases("llama")
    plain, _ = answer(case.engine(num_speculative_tokens=0), case.prompts[0], **options)
    outputs, num_steps = answer(case.engine(), case.prompts[0], spoiled(plain, 13), **options)
    assert_same(tokens_of(outputs), tokens_of(plain))
    assert len(tokens_of(outputs)) > 1.5 * num_steps
    assert [output.finish_reason for output in outputs][-2:] == [None, "length"]


def test_a_draft_that_only_seems_to_fit_its_grammar_is_cut(cases):
    """llguidance checks a draft without its rules' max_tokens."""
    case = cases("llama")
    (letter,) = case.processor.tokenizer.encode("a")
    grammar = 'start: run "!" /[b-z]{30}/\nrun[max_tokens=5]: /a+/'
    options = {"grammar": grammar, "logit_bias": {letter: 50}, "max_tokens": 9}
    plain, _ = answer(case.engine(num_speculative_tokens=0), case.prompts[0], **options)
    outputs, num_steps = answer(case.engine(), case.prompts[0], [letter] * 30, **options)
    assert_same(tokens_of(outputs), tokens_of(plain))
    assert num_steps < len(tokens_of(outputs)) == 9


def test_a_stop_token_inside_a_draft_ends_the_answer(cases):
    case = cases("llama")
    ids = ids_of(answer(case.engine(), case.prompts[0], temperature=1)[0])
    end = next(i for i in range(20, 60) if ids[i] not in ids[:i])
    outputs, _ = answer(case.engine(), case.prompts[0], ids, [ids[end]], temperature=1)
    assert (len(tokens_of(outputs)), outputs[-1].finish_reason) == (end + 1, "stop")


def test_drafts_take_no_block_that_is_not_free(cases):
    case = cases("llama")
    plain, _ = answer(case.engine(), case.prompts[1], max_tokens=64)
    engine = case.engine(kv_cache_tokens=64)
    outputs, _ = answer(engine, case.prompts[1], spoiled(plain, 99), max_tokens=None)
    assert len(tokens_of(outputs)) == 64 - len(case.prompts[1].token_ids)
    assert_same(tokens_of(outputs), tokens_of(plain)[: len(tokens_of(outputs))])


def test_a_step_with_drafts_is_sampled_in_one_call(cases, monkeypatch):
    case = cases("llama")
    plain, _ = answer(case.engine(num_speculative_tokens=0), case.prompts[1])
    engine = case.engine()
    sample = Mock(wraps=engine.runner.sampler.sample)
    monkeypatch.setattr(engine.runner.sampler, "sample", sample)
    _, num_steps = answer(engine, case.prompts[1], ids_of(plain))
    assert sample.call_count == num_steps < 20


def count_rows(text, prediction=()):
    """Returns the steps and the draft rows that writing `text` takes."""
    drafter, length, num_steps, num_rows = NgramProposer(text[:1], prediction), 1, 0, 0
    while length < len(text):
        draft = drafter.propose(text[:length], 7)
        (count,) = choose_lengths([draft], 0.22, 8)
        pairs = zip(draft.token_ids[:count], text[length:], strict=False)
        length += 1 + len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))
        num_steps, num_rows = num_steps + 1, num_rows + count
    return num_steps, num_rows


def test_it_backs_off_where_guesses_are_wrong_and_returns_where_they_are_right():
    rng = random.Random(0)
    noise, misleading = ([rng.randrange(12) for _ in range(1000)] for _ in range(2))
    num_steps, num_rows = count_rows(noise, misleading)
    assert num_steps + 0.22 * num_rows < 1.03 * 1000
    assert count_rows(noise + noise, misleading)[0] - num_steps < 150


def test_a_batch_gives_its_spare_rows_to_the_likeliest_tokens():
    sure, doubtful = Draft((1, 2, 3), (0.9, 0.8, 0.7)), Draft((1, 2), (0.3, 0.1))
    assert choose_lengths([doubtful, sure], 0.2, 8) == [0, 3]
    assert choose_lengths([doubtful, sure], 0.2, 4) == [0, 2]
