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
    distribution, asked = count([(0, (1,)), (0, (2, 9)), (1, (3,))], {(): {1: 0.1, 2: 0.2, 3: 0.1}})
    assert distribution.probabilities == pytest.approx((0.75, 0.25))
    assert (distribution.confidence, distribution.best, asked) == (pytest.approx(0.3), 0, [()])


def test_the_model_is_asked_only_where_options_part():
    spellings = [(0, (1,)), (1, (2,)), (0, (7, 8, 1)), (1, (7, 8, 2))]
    distribution, asked = count(spellings, {(): {1: 0.2, 2: 0.2, 7: 0.4}, (7, 8): {1: 0.1, 2: 0.3}})
    assert distribution.probabilities == pytest.approx((0.25 + 0.125, 0.25 + 0.375))
    assert (distribution.confidence, asked) == (pytest.approx(0.2 + 0.4 * 0.3), [(), (7, 8)])
    assert count(spellings, {(): {1: 0.2, 2: 0.2, 7: 1e-5}})[1] == [()]


def test_an_option_may_begin_another_or_be_spelled_like_it():
    distribution, _ = count([(0, (1,)), (1, (1, 2)), (2, (1, 2))], {(1,): {2: 0.4}})
    assert distribution.probabilities == pytest.approx((0.6, 0.2, 0.2))
    assert distribution.expected_index == pytest.approx(0.6)
