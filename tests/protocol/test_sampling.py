import pytest

from foveal import RequestError, Sampling


@pytest.mark.parametrize("word", ["a" + " " * 1000, " " * 1000 + "a", "a" * 1001, " ", ""])
def test_blanks_count_towards_a_bad_words_length(word):
    with pytest.raises(RequestError, match="1 to 1,000 characters"):
        Sampling(bad_words=[word])
