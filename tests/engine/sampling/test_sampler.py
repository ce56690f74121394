import random
from collections import Counter

import pytest
import torch
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from foveal import Sampling
from foveal.engine.messages import EngineCoreRequest
from foveal.engine.sampling.logits_processor import Row
from foveal.engine.sampling.sampler import Sampler, count_logprobs, read_tokens
from foveal.engine.scheduling.sequence import Sequence
from foveal.kernels.cpu import CpuKernels
from foveal.kernels.reference import Kernels
from foveal.protocol.prompt import Prompt

CPU = torch.device("cpu")


def sample(logits, sequences, sampler=None):
    sampler = sampler or Sampler(Kernels(CPU, torch.float32), len(sequences))
    rows = [one if isinstance(one, Row) else Row(one) for one in sequences]
    return read_tokens(sampler.sample(logits, rows, count_logprobs(rows, logits.shape[1])), rows)


def sequence(seed=0, outputs=(), prompt=(0,), **sampling):
    request = EngineCoreRequest(0, Prompt(prompt), Sampling(**sampling), seed=str(seed))
    made = Sequence(request, 1000)
    for token in outputs:
        made.append(token)
    return made


@pytest.mark.parametrize(
    ("spread", "settings"),
    [
        (3, {}),
        (3, {"top_k": 5}),
        (3, {"top_p": 0.8}),
        (3, {"top_p": 0}),
        (3, {"min_p": 0.1}),
        (2, {"top_k": 20, "top_p": 0.7, "min_p": 0.2}),
        (0.1, {"top_p": 0.6}),  # a nucleus too wide for the quick path
    ],
)
def test_draws_follow_transformers_distribution(spread, settings):
    logits = spread * torch.randn(1, 600, generator=torch.Generator().manual_seed(0))
    warpers = {"top_k": TopKLogitsWarper, "top_p": TopPLogitsWarper, "min_p": MinPLogitsWarper}
    scores = logits / 0.7
    for name, value in settings.items():
        scores = warpers[name](value)(None, scores)
    expected = scores.softmax(-1)[0]

    rows = [sequence(seed, temperature=0.7, **settings) for seed in range(6000)]
    drawn = torch.tensor([token.id for token in sample(logits.repeat(6000, 1), rows)])
    shares = drawn.bincount(minlength=600) / 6000
    assert not shares[expected == 0].any()
    assert shares[expected > 0.002].all()
    assert (shares - expected).abs().max() < 0.025


@pytest.mark.parametrize(
    ("settings", "winner"),
    [
        ({}, 1),
        ({"presence_penalty": 0.4}, 1),
        ({"presence_penalty": 0.6}, 0),  # the prompt's token is not penalised
        ({"frequency_penalty": 0.2}, 0),
        ({"repetition_penalty": 2}, 2),
        ({"logit_bias": {3: 5}}, 3),
    ],
)
def test_penalties_and_bias_move_the_choice_but_not_the_logprob(settings, winner):
    logits = torch.tensor([[2.5, 3.0, 2.0, -1.0]])
    (token,) = sample(logits.clone(), [sequence(outputs=[1, 1, 1], logprobs=True, **settings)])
    assert token.id == winner
    assert token.logprob == pytest.approx(logits.log_softmax(-1)[0, winner].item())


def plainly_penalised(logits, row):
    scores, sampling = logits.clone(), row.request.sampling
    for token, bias in (sampling.logit_bias or {}).items():
        scores[token] += bias
    for token in set(row.token_ids):
        scores[token] *= (sampling.repetition_penalty or 1) ** (-1 if scores[token] > 0 else 1)
    for token, count in Counter(row.output_ids).items():
        scores[token] -= sampling.presence_penalty or 0
        scores[token] -= count * (sampling.frequency_penalty or 0)
    return scores


def test_the_state_on_the_device_follows_batches_that_keep_changing():
    rng, sampler = random.Random(0), Sampler(Kernels(CPU, torch.float32), 4)
    options = [{}, {"repetition_penalty": 1.3}, {"presence_penalty": 0.7}]
    options += [{"frequency_penalty": 0.02, "repetition_penalty": 0.9, "logit_bias": {1: 1}}]
    rows = [
        sequence(prompt=tuple(rng.choices(range(12), k=1 + i)), **options[i % 4]) for i in range(9)
    ]
    batch = rows[:4]
    for logits in torch.randn(900, 4, 12, generator=torch.Generator().manual_seed(0)):
        if rng.random() < 0.1:
            batch = rng.sample(rows, rng.randint(1, 4))
        for row, own, token in zip(
            batch, logits, sample(logits[: len(batch)], batch, sampler), strict=False
        ):
            assert token.id == plainly_penalised(own, row).argmax()
            row.append(token.id)
    assert max(row.num_outputs for row in rows) > 256, "the record never had to grow"


@pytest.mark.parametrize(
    "settings",
    [
        {"repetition_penalty": 3},
        {"frequency_penalty": 0.5, "presence_penalty": 0.3},
        {"no_repeat_ngram_size": 2},
        {"temperature": 1},
    ],
    ids=str,
)
def test_a_draft_row_is_sampled_as_if_its_draft_had_been_written(settings):
    """The same sampler goes on, so a rejected token that it kept would show in a later step."""
    rng, sampler = random.Random(0), Sampler(Kernels(CPU, torch.float32), 4)
    own = sequence(**settings)
    for logits in torch.randn(40, 4, 60, generator=torch.Generator().manual_seed(0)):
        draft = logits[1:].argmax(1).tolist()[: rng.randint(0, 3)]
        rows = [Row(own, tuple(draft[:length])) for length in range(len(draft) + 1)]
        tokens = sample(logits[: len(rows)], rows, sampler)
        written = [sequence(outputs=[*own.output_ids, *row.draft], **settings) for row in rows]
        assert tokens == sample(logits[: len(rows)], written)
        own.append(tokens[0].id)


def test_each_row_gets_the_logprobs_that_it_asked_for_and_a_bad_row_gets_nothing():
    logits = torch.tensor([[1.0, 3, 2], [1, torch.nan, 2], [3, 2, 1], [1, 2, 3], [0, torch.inf, 0]])
    wanted = [{"logprobs": True, "top_logprobs": n} for n in (20, 1, 1)]
    rows = [sequence(**own) for own in (*wanted, {}, {"temperature": 1, "top_p": 0.5})]
    many, bad, one, plain, overflowed = sample(logits, rows)
    assert [token for token, _ in many.top_logprobs] == [1, 2, 0]
    assert one.top_logprobs == ((0, one.logprob),)
    assert (bad, overflowed, plain) == (None, None, (2, None, ()))


@pytest.mark.parametrize("backend", [Kernels, CpuKernels])
def test_a_bitmask_forbids_the_tokens_whose_bits_are_clear(backend):
    logits, bitmask = (
        torch.zeros(3, 11),
        torch.tensor([[0b101, 0b100], [0, 0b1]], dtype=torch.uint8),
    )
    backend(CPU, torch.float32).apply_token_bitmask(logits, torch.tensor([2, 0]), bitmask)
    assert [row.isfinite().nonzero()[:, 0].tolist() for row in logits] == [
        [8],
        [*range(11)],
        [0, 2, 10],
    ]
