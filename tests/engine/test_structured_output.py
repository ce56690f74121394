import pytest

from foveal.engine.structured_output import StructuredOutputManager, forbidden_tokens
from foveal.processors.vocabulary import guidance_vocabulary


@pytest.fixture
def allowed(processor):
    """The spellings that each grammar allows after its own text."""

    def ask(*pairs):
        matchers = [g.matcher_after(processor.tokenizer.encode(text)) for g, text in pairs]
        masks = forbidden_tokens(matchers, processor.vocab_size)
        return [set(map(processor.tokenizer.token_bytes, (~mask).nonzero()[0])) for mask in masks]

    return ask


@pytest.fixture(scope="module")
def compile_grammar(processor):
    return StructuredOutputManager(lambda: guidance_vocabulary(processor)).start_compiling


def test_each_row_gets_its_own_mask_and_a_retry_gets_the_same(compile_grammar, allowed):
    rows = [(compile_grammar("start: /1[23]/"), "1"), (compile_grammar("start: /[78]9/"), "")]
    assert allowed(*rows) == allowed(*rows) == [{b"2", b"3"}, {b"7", b"8"}]


def test_a_matcher_in_error_raises_and_leaves_its_neighbour_usable(compile_grammar, allowed):
    good, bad = (compile_grammar("start: /1[23]/") for _ in range(2))
    with pytest.raises(ValueError, match="cannot go on"):
        allowed((good, "1"), (bad, "5"))
    assert allowed((good, "1")) == [{b"2", b"3"}]
