import math

import pytest

from foveal.service.decisions.tally import Tally


def count(spellings, model):
    """Returns the result, and where the model was asked. `model` has each start's next tokens."""
    tally = Tally(1 + max(option for option, _ in spellings))
    forks = tally.begin(spellings)
    asked = []
    while forks:
        fork = forks.pop()
        asked.append(fork.token_ids)
        logprobs = {i: math.log(model[fork.token_ids][i]) for i in fork.next_token_ids}
        forks += tally.divide(fork, logprobs)
    return tally.distribution(), asked


def test_an_options_spellings_add_up():
    result, asked = count([(0, (1,)), (0, (2,)), (1, (3,))], {(): {1: 0.1, 2: 0.2, 3: 0.1}})
    assert result.probabilities == pytest.approx((0.75, 0.25))
    assert (result.confidence, result.best, asked) == (pytest.approx(0.3), 0, [()])


def test_the_model_is_not_asked_about_what_the_options_share():
    spellings = [(0, (1,)), (1, (2,)), (0, (7, 8, 1)), (1, (7, 8, 2))]
    result, asked = count(spellings, {(): {1: 0.2, 2: 0.2, 7: 0.4}, (7, 8): {1: 0.25, 2: 0.75}})
    assert result.probabilities == pytest.approx((0.3 / 0.8, 0.5 / 0.8))
    assert (result.confidence, asked) == (pytest.approx(0.5), [(), (7, 8)])
    assert count(spellings, {(): {1: 0.2, 2: 0.2, 7: 1e-5}})[1] == [()]


def test_an_answer_that_only_begins_like_an_option_is_not_taken_for_it():
    model = {(): {1: 0.9, 5: 0.05}, (1,): {2: 0.01}, (1, 2): {3: 0.5}}
    result, asked = count([(0, (1, 2, 3, 4)), (1, (5,))], model)
    assert (result.best, result.confidence) == (1, pytest.approx(0.05))
    assert asked == list(model)


def test_an_option_may_begin_another_or_be_spelled_like_it():
    result, _ = count([(0, (1,)), (1, (1, 2)), (2, (1, 2))], {(1,): {2: 0.4}})
    assert result.probabilities == pytest.approx((0.6, 0.2, 0.2))
    assert result.expected_index == pytest.approx(0.6)
