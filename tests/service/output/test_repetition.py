import pytest

from foveal.service.output.repetition import RepetitionDetector


@pytest.mark.parametrize(
    ("text", "end"),
    [
        ("xyababab!", 8),
        ("abcabcabc", 9),
        ("abcdabcdabcd", None),
        ("abab.abab.", None),
        ("aaaaaa", 6),
    ],
)
def test_a_pattern_of_two_or_three_tokens_is_found_at_its_third_time(text, end):
    detector = RepetitionDetector(min_pattern_size=2, max_pattern_size=3, min_count=3)
    assert next((n for n, letter in enumerate(text, 1) if detector.add(ord(letter))), None) == end
