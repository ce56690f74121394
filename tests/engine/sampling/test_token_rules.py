import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import NoRepeatNGramLogitsProcessor

from foveal import Sampling
from foveal.engine.messages import EngineCoreRequest, ThinkingBudget
from foveal.engine.sampling import token_rules
from foveal.engine.sampling.logits_processor import Row
from foveal.engine.sampling.sampler import Sampler
from foveal.engine.sampling.token_rules import Answer, RequestRules
from foveal.engine.scheduling.sequence import Sequence, SequenceGroup
from foveal.kernels.reference import Kernels
from foveal.protocol.prompt import Prompt

TOKENS = st.lists(st.integers(0, 2), max_size=30)


def bans_after_each_token(request, answer, vocab_size=3):
    so_far = Answer.begin(request, RequestRules(request, vocab_size))
    for length in range(len(answer) + 1):
        yield answer[:length], set(so_far.banned_ids().tolist())
        so_far = so_far.extended(answer[length : length + 1])


def transformers_bans(token_ids, size):
    token_ids = torch.tensor([token_ids], dtype=torch.int64)
    scores = NoRepeatNGramLogitsProcessor(size)(token_ids, torch.zeros(1, 3))
    return set(scores[0].isinf().nonzero()[:, 0].tolist())


@given(TOKENS.filter(bool), TOKENS, st.integers(1, 6), st.none() | st.integers(1, 9), TOKENS)
def test_repeats_are_banned_as_in_transformers(prompt, answer, size, window, exempt):
    sampling = Sampling(
        no_repeat_ngram_size=size, no_repeat_window=window, no_repeat_exempt_ids=exempt[:1]
    )
    request = EngineCoreRequest(0, Prompt(tuple(prompt)), sampling)
    for written, banned in bans_after_each_token(request, answer):
        counted = written[-window:] if window else prompt + written
        assert banned == transformers_bans(counted, size) - set(exempt[:1])


@given(st.lists(st.lists(st.integers(0, 3), min_size=1, max_size=4).map(tuple)), TOKENS)
def test_the_last_token_of_a_begun_bad_word_is_banned(words, answer):
    request = EngineCoreRequest(0, Prompt((0,)), Sampling(), bad_words=tuple(words))
    for written, banned in bans_after_each_token(request, answer):
        assert banned == {i for i in range(3) for w in words if (*written, i)[-len(w) :] == w}


def test_long_lists_and_a_repetitive_prompt_do_not_stall_a_step():
    """Comparing each repeat with each exempt id would take hours."""
    exempt = [*range(1, 10_000), 10**30]
    sampling = Sampling(no_repeat_ngram_size=10_000, no_repeat_exempt_ids=exempt)
    request = EngineCoreRequest(0, Prompt((0,) * 200_000), sampling)
    bans = [banned for _, banned in bans_after_each_token(request, [0] * 100, 100_000)]
    assert bans == [{0}] * 101


def test_a_requests_lists_are_indexed_once_for_all_of_its_choices(monkeypatch):
    indexed = []

    def index(request, vocab_size):
        indexed.append(request)
        return RequestRules(request, vocab_size)

    monkeypatch.setattr(token_rules, "RequestRules", index)
    biased = Sampling(logit_bias={1: 9, 2: 5})
    request = EngineCoreRequest(0, Prompt((0,)), biased, bad_words=((1,),))
    group = SequenceGroup(0)
    choices = [Sequence(request, 9, group=group) for _ in range(8)]
    budget = ThinkingBudget(0, (), (3,))
    other = Sequence(EngineCoreRequest(1, Prompt((0,)), Sampling(), thinking_budget=budget), 9)
    kernels = Kernels(torch.device("cpu"), torch.float32)
    rows = [Row(sequence) for sequence in (*choices, other)]
    results = Sampler(kernels, 9).sample(torch.zeros(9, 4), rows, None)
    assert results[:, 0].tolist() == [2] * 8 + [3]
    assert len(indexed) == 2
