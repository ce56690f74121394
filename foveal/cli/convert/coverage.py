"""Measures how much of a page's text layer a model wrote, and finds the lines that it left out.

Texts are compared as runs of letters and digits, so spacing, hyphens, ligatures and LaTeX's syntax
do not count, and neither does the order of the lines.
"""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from functools import reduce
from typing import NamedTuple

from foveal.mm.boxes import Box
from foveal.mm.pdf_text import TextLayer, TextLine

# docs/convert.md has the pages on which these were chosen.
MIN_COVERAGE = 0.7  # of a page that is not poor
_SKIPPED_BELOW = 0.35  # of a line that a good page has left out
_INCOMPLETE_BELOW = 0.9  # of a line that a poor page has lost some of
_MIN_AGREEMENT = 0.7  # of the model's text, that a layer has to have to be trusted for that alone
_MIN_WORDLIKE = 0.7  # of the letters of a layer that reads as language
_MIN_LETTERS = 20  # that can be judged
_RUN = 5  # letters in a row that make a match
_PROSE_WORDS = 6  # in a line that is no label of a figure
_MAX_LINE_GAP = 0.012  # of the page's height
_WORD = re.compile(r"[^\W\d_]{2,}")
_PUNCTUATION = re.compile(r"[-_.,:;()\[\]*/=\u00b7]")  # of prose, code, and the dots of an index
_LATIN_GARBLE = re.compile(r"^[^aeiouy]{4,}$|[^aeiouy]{6}|q[^u]")


class Regions(NamedTuple):
    """Where a model saw things whose text it does not copy."""

    figures: tuple[Box, ...] = ()
    formulas: tuple[Box, ...] = ()


class Check(NamedTuple):
    coverage: float | None = None  # of the layer's letters. None if the layer is of no use.
    missing: tuple[TextLine, ...] = ()  # the blocks of lines to append

    @property
    def is_poor(self) -> bool:
        return self.coverage is not None and self.coverage < MIN_COVERAGE


def check_page(written: str, regions: Regions, layer: TextLayer) -> Check:
    """Compares a model's text with a page's layer, unless that is junk."""
    lines = [line for line in layer.lines if _letters(line.text) and _is_expected(line, regions)]
    expected = [_letters(line.text) for line in lines]
    num_expected = sum(map(len, expected))
    if num_expected < _MIN_LETTERS:
        return Check()
    found = _letters(written)
    counts = _count_matches(expected, found)
    if not _is_usable(layer, num_expected, len(found), sum(counts)):
        return Check()

    check = Check(sum(counts) / num_expected)
    missing = []
    for line, letters, count in zip(lines, expected, counts, strict=True):
        share = count / len(letters)
        is_incomplete = check.is_poor and share < _INCOMPLETE_BELOW
        if is_incomplete or _was_skipped(line, share, layer.is_scan):
            missing.append(line)
    return check._replace(missing=_join_neighbours(missing))


def _was_skipped(line: TextLine, share: float, is_scan: bool) -> bool:
    """Says whether a good page lacks a line. A page number or a scan's speck is not missed."""
    min_words = _PROSE_WORDS if is_scan else 1
    return share < _SKIPPED_BELOW and len(_WORD.findall(line.text)) >= min_words


def _join_neighbours(lines: Iterable[TextLine]) -> tuple[TextLine, ...]:
    """Makes one block of lines that follow each other closely, as a paragraph's do."""
    blocks: list[list[TextLine]] = []
    for line in lines:
        gap = line.box.top - blocks[-1][-1].box.bottom if blocks else math.inf
        if abs(gap) > _MAX_LINE_GAP:
            blocks.append([])
        blocks[-1].append(line)
    return tuple(
        TextLine("\n".join(text for text, _ in block), reduce(Box.join, (box for _, box in block)))
        for block in blocks
    )


def _letters(text: str) -> str:
    """Returns a text's letters and digits, without case or accents, which PDFs often set apart."""
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKD", text).casefold()))


def _is_expected(line: TextLine, regions: Regions) -> bool:
    """Says whether a line is the page's own text. Prose is, even if it was taken for a figure."""
    if len(_WORD.findall(line.text)) >= _PROSE_WORDS:
        return True
    return not any(box.has_centre_of(line.box) for box in regions.figures + regions.formulas)


def _runs(letters: str, length: int = _RUN) -> list[str]:
    return [letters[start : start + length] for start in range(len(letters) - length + 1)]


def _count_matches(lines: list[str], found: str) -> list[int]:
    """Counts each line's letters that are in `found`, which serves no two lines with one run.

    The lines that are most surely there go first, or a lost one would take the words they share.
    """
    spare = Counter(run for length in range(1, _RUN + 1) for run in _runs(found, length))
    runs = [_runs(line, min(_RUN, len(line))) for line in lines]
    shares = [sum(run in spare for run in own) / len(own) for own in runs]
    counts = [0] * len(lines)
    for index in sorted(range(len(lines)), key=shares.__getitem__, reverse=True):
        matched: set[int] = set()
        for start, run in enumerate(runs[index]):
            if spare[run] > 0:
                spare[run] -= 1
                matched.update(range(start, start + len(run)))
        counts[index] = len(matched)
    return counts


def _is_usable(layer: TextLayer, num_expected: int, num_found: int, num_matched: int) -> bool:
    """Says whether a layer has what the model read, or else is to be believed over the model."""
    if num_found >= _MIN_LETTERS and num_matched >= _MIN_AGREEMENT * num_found:
        return True
    # Where the two have read a scan differently, nothing says which is right.
    has_read_something = num_found >= max(_MIN_LETTERS, num_expected / 10)
    return _reads_as_language(layer.text) and not (layer.is_scan and has_read_something)


def _reads_as_language(text: str) -> bool:
    """Tells words and numbers from the output of a poor OCR, or of a font without an encoding."""
    pieces = _PUNCTUATION.sub(" ", text).split()
    num_wordlike = sum(len(piece) for piece in pieces if _is_wordlike(piece))
    return num_wordlike >= _MIN_WORDLIKE * sum(map(len, pieces))


def _is_wordlike(piece: str) -> bool:
    if any(unicodedata.category(character) in ("Cc", "Co", "Cn") for character in piece):
        return False
    letters = _letters(piece)
    if len(letters) < 2 or 2 * len(letters) <= len(piece):
        return False
    if letters.isdigit() or not letters.isascii():
        return True
    return letters.isalpha() and not _LATIN_GARBLE.search(letters)
