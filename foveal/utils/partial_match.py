"""Finds tags and stop strings in text that arrives in pieces, reading each piece only once."""

from collections.abc import Collection


def split_partial_match(text: str, words: Collection[str]) -> tuple[str, str]:
    """Splits `text` before its longest suffix that is a prefix of one of `words`."""
    longest = max(map(len, words), default=0)
    for i in range(max(0, len(text) - longest), len(text)):
        if any(word.startswith(text[i:]) for word in words):
            return text[:i], text[i:]
    return text, ""


class TagFinder:
    """Passes text on up to a tag, and holds back what may be the tag or the blanks before it.

    `blanks` are the characters that count as blank; None stands for all whitespace.
    """

    def __init__(self, tag: str, blanks: str | None = None) -> None:
        self._tag = tag
        self._blanks = blanks
        self._held_blanks: list[str] = []
        self._partial_tag = ""

    def feed(self, text: str) -> tuple[str, str | None]:
        """Returns the text that can be sent, and what follows the tag, or None before the tag."""
        before, found, after = (self._partial_tag + text).partition(self._tag)
        self._partial_tag = ""
        partial_tag = ""
        if not found:
            before, partial_tag = split_partial_match(before, [self._tag])
        trimmed = before.rstrip(self._blanks)
        shown = self.release() + trimmed if trimmed else ""
        self._held_blanks.append(before[len(trimmed) :])
        self._partial_tag = partial_tag
        return shown, after if found else None

    def release(self) -> str:
        """Returns the held text, and forgets it. After the tag, that is the blanks before it."""
        held = "".join(self._held_blanks) + self._partial_tag
        self._held_blanks.clear()
        self._partial_tag = ""
        return held


class OpeningTag:
    """Holds a text's beginning until it is known whether a tag opens it, perhaps after blanks."""

    def __init__(self, tag: str) -> None:
        self.is_found: bool | None = None  # None until that is known
        self._tag = tag
        self._held: list[str] = []
        self._after_blanks = ""

    def feed(self, text: str, is_last: bool) -> str:
        """Returns the text that can be sent, without the tag and the blanks before it."""
        if self.is_found is not None:
            return text
        self._held.append(text)
        self._after_blanks = (self._after_blanks + text).lstrip()
        if self._after_blanks.startswith(self._tag):
            self.is_found = True
            return self._after_blanks.removeprefix(self._tag)
        if self._tag.startswith(self._after_blanks) and not is_last:
            return ""
        self.is_found = False
        return "".join(self._held)
