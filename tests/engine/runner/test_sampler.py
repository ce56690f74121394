import pytest
import torch
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from foveal import Sampling
from foveal.engine.messages import EngineCoreRequest
from foveal.engine.runner.sampler import sample
from foveal.engine.scheduling.sequence import Sequence
from foveal.protocol.prompt import Prompt
from foveal.protocol.sampling import with_defaults


def sequence(seed=0, outputs=(), **sampling):
    made = Sequence(EngineCoreRequest(0, Prompt((0,)), Sampling(**sampling), seed=str(seed)))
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


def test_defaults_come_from_the_generation_config():
    config = {"do_sample": True, "temperature": 0.6, "top_k": 20, "repetition_penalty": 1.1}
    filled = with_defaults(Sampling(top_k=0), config)
    assert (filled.temperature, filled.top_k, filled.repetition_penalty) == (0.6, 0, 1.1)


@pytest.mark.parametrize(
    ("asked", "temperature"),
    [
        ({}, 0),
        ({"top_p": 1, "n": 1}, 0),
        ({"top_p": 0.9}, 1),
        ({"n": 2}, 1),
        ({"temperature": 2}, 2),
    ],
)
def test_a_greedy_checkpoint_samples_only_when_asked(asked, temperature):
    assert with_defaults(Sampling(**asked), {}).temperature == temperature
