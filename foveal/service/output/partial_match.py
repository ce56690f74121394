"""Finds the end of a text that may be the beginning of a stop string or a tag."""

from collections.abc import Iterable


def split_partial_match(text: str, words: Iterable[str]) -> tuple[str, str]:
    """Splits `text` before its longest suffix that is a prefix of one of `words`."""
    for i in range(len(text)):
        if any(word.startswith(text[i:]) for word in words):
            return text[:i], text[i:]
    return text, ""
