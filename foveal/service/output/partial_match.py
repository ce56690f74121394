"""Text that may be the start of something else cannot be sent yet."""

from collections.abc import Iterable


def split_partial_match(text: str, words: Iterable[str]) -> tuple[str, str]:
    """Split `text` before the longest ending that begins one of `words`."""
    for i in range(len(text)):
        if any(word.startswith(text[i:]) for word in words):
            return text[:i], text[i:]
    return text, ""
