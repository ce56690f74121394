"""Tells a text layer that says something from a poor OCR's, or that of a font with no encoding."""

import re
import unicodedata

_PUNCTUATION = re.compile(r"[-_.,:;()\[\]*/=\u00b7]")  # of prose, code, and the dots of an index
_LATIN_WORD = re.compile(r"[a-z]{4,}")
_GARBLE = re.compile(r"^[^aeiouy]{4,}$|[^aeiouy]{6}|q[^u]")
_NO_CHARACTERS = ("Cc", "Co", "Cn")  # control, private and unassigned codes


def is_junk(text: str, is_scan: bool) -> bool:
    """Judges a scan's layer by its words, and any other, which may be codes, by its characters."""
    pieces = _PUNCTUATION.sub(" ", text).casefold().split()
    characters = "".join(pieces)
    if is_scan:
        return sum(len(piece) for piece in pieces if _is_wordlike(piece)) < 0.7 * len(characters)
    num_broken = sum(unicodedata.category(character) in _NO_CHARACTERS for character in characters)
    num_symbols = sum(not character.isalnum() for character in characters if character.isascii())
    latin_words = _LATIN_WORD.findall(text.casefold())
    num_garbled = sum(len(word) for word in latin_words if _GARBLE.search(word))
    total = len(characters)
    return num_broken > 0.1 * total or num_symbols > 0.5 * total or num_garbled > 0.3 * total


def _is_wordlike(piece: str) -> bool:
    letters = "".join(filter(str.isalnum, piece))
    if len(letters) < 2 or 2 * len(letters) <= len(piece):
        return False
    if letters.isdigit() or not letters.isascii():
        return True
    return letters.isalpha() and not _GARBLE.search(letters)
