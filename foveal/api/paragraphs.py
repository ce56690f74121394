"""Keeps the separate texts of one message from running into each other."""

from collections.abc import Iterable
from itertools import groupby

from foveal.protocol.chat import Part


def join_paragraphs(texts: Iterable[str]) -> str:
    """Joins texts with a blank line, except where a line already ends between them."""
    pieces: list[str] = []
    for text in filter(None, texts):
        if pieces and not pieces[-1].endswith("\n") and not text.startswith("\n"):
            pieces.append("\n\n")
        pieces.append(text)
    return "".join(pieces)


def as_paragraphs(parts: Iterable[Part]) -> tuple[Part, ...]:
    """Makes each run of texts one part. Templates put nothing between parts, and some trim each."""
    joined: list[Part] = []
    for are_texts, run in groupby(parts, lambda part: isinstance(part, str)):
        if not are_texts:
            joined += run
            continue
        text = join_paragraphs(map(str, run))
        if text:
            joined.append(text)
    return tuple(joined)
