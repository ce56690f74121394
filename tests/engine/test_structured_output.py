import threading

import numpy as np
import pytest
import torch

from foveal.engine.structured_output import StructuredOutputManager, allocate_bitmask, fill_bitmask
from foveal.processors.vocabulary import guidance_vocabulary
from tests.engine.sampling.test_sampler import sample, sequence
from tests.helpers import wait_until


@pytest.fixture
def allowed(processor):
    """The spellings that each grammar allows after its own text."""

    def ask(*pairs):
        matchers = [g.matcher_after(processor.tokenizer.encode(text)) for g, text in pairs]
        bitmask = allocate_bitmask(len(matchers), processor.vocab_size)
        fill_bitmask(bitmask, dict(enumerate(matchers)))
        masks = np.unpackbits(bitmask.view(np.uint8), 1, bitorder="little")
        return [set(map(processor.tokenizer.token_bytes, mask.nonzero()[0])) for mask in masks]

    return ask


@pytest.fixture(scope="module")
def compile_grammar(processor):
    return StructuredOutputManager(lambda: guidance_vocabulary(processor)).start_compiling


def test_each_row_gets_its_own_mask_and_a_retry_gets_the_same(compile_grammar, allowed):
    rows = [(compile_grammar("start: /1[23]/"), "1"), (compile_grammar("start: /[78]9/"), "")]
    assert allowed(*rows) == allowed(*rows) == [{b"2", b"3"}, {b"7", b"8"}]


def test_a_slow_grammar_holds_up_no_other(monkeypatch):
    manager, may_finish = StructuredOutputManager(lambda: None), threading.Event()
    monkeypatch.setattr(manager, "_compile", lambda text: text == "slow" and may_finish.wait())
    try:
        slow = manager.start_compiling("slow", is_slow=True)
        quick = manager.start_compiling("quick")
        wait_until(lambda: quick.is_ready)
        assert not slow.is_ready
    finally:
        may_finish.set()


def test_a_matcher_in_error_raises_and_leaves_its_neighbour_usable(compile_grammar, processor):
    good, bad = (sequence(outputs=processor.tokenizer.encode(text)) for text in "15")
    good.grammar, bad.grammar = (compile_grammar("start: /12/") for _ in range(2))
    logits = torch.zeros(2, processor.vocab_size)
    with pytest.raises(ValueError, match="cannot go on"):
        sample(logits, [good, bad])
    assert [sample(logits[:1], [good])[0].id] == processor.tokenizer.encode("2")
