"""Measures how much of a page's text layer a model wrote, and finds the lines that it left out.

Texts are compared as runs of letters and digits, so spacing, hyphens and ligatures do not count,
and neither does the order of the lines. docs/convert.md has the pages that the limits were set on.
"""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from foveal.cli.convert.junk import is_junk
from foveal.cli.convert.words import UNSPACED
from foveal.mm.boxes import Box
from foveal.mm.pdf_text import TextLayer, TextLine, join_lines

MIN_COVERAGE = 0.7
# A line was skipped if less than this share of it came out.
_SKIPPED_BELOW = 0.35
# On a poor page, a line is added unless this share of it came out.
_COMPLETE_FROM = 0.9
# A layer that has this share of the model's text is trusted, however it reads.
_MIN_AGREEMENT = 0.7
# A scan's layer that has this share of the model's text is accurate.
_ACCURATE_FROM = 0.95
_MAX_SPECK_LETTERS = 5
_MIN_LETTERS = 20  # fewer cannot be judged
_RUN = 5  # letters in a row make a match
_PROSE_WORDS = 6  # a figure's label has fewer
_PAGE_NUMBER = re.compile(r"[-\u2013\u2014 ]*\d{1,4}[-\u2013\u2014 ]*")
_BODY = Box(top=0.12, bottom=0.85)  # where no page number stands
_MAX_LINE_GAP = 0.016  # of the page's height, within a paragraph
_WORD = re.compile(rf"[{UNSPACED}]{{2}}|[^\W\d_{UNSPACED}]{{2,}}")


class Regions(NamedTuple):
    """Where a model saw things whose text it does not copy."""

    figures: tuple[Box, ...] = ()
    formulas: tuple[Box, ...] = ()


class Check(NamedTuple):
    coverage: float | None = None  # of the layer's letters. None if the layer is of no use.
    missing: tuple[TextLine, ...] = ()  # the blocks of lines to add

    @property
    def is_poor(self) -> bool:
        return self.coverage is not None and self.coverage < MIN_COVERAGE


class _Match(NamedTuple):
    """How much of one line the model wrote."""

    line: TextLine
    num_letters: int
    num_found: int

    @property
    def share(self) -> float:
        return self.num_found / self.num_letters


def check_page(written: str, regions: Regions, layer: TextLayer, has_failed: bool = False) -> Check:
    """Compares a model's text with a page's layer, unless that is junk.

    A figure's labels do not count, as the model does not copy them. They are still added, since
    what it took for a figure may be a table. A model that `has_failed` is not believed over a
    scan's layer.
    """
    letters = _letters(written)
    matches = _match_lines(layer.lines, letters)
    if not _is_usable(layer, matches, len(letters), has_failed):
        return Check()
    labels = () if layer.is_scan else _find_labels(matches, regions.figures)
    boxes = regions.figures + regions.formulas
    expected = [match for match in matches if not _is_label(match.line, boxes)]
    num_letters = sum(match.num_letters for match in expected)
    if num_letters < _MIN_LETTERS:
        return Check(missing=labels)

    check = Check(sum(match.num_found for match in expected) / num_letters)
    if check.is_poor:
        missing = [match.line for match in expected if match.share < _COMPLETE_FROM]
    else:
        agreement = sum(match.num_found for match in matches) / len(letters)
        missing = [match.line for match in expected if _was_skipped(match)]
        if layer.is_scan:
            missing = [line for line in missing if _is_no_speck(line, agreement)]
    return check._replace(missing=_join_neighbours(missing) + labels)


def _is_usable(layer: TextLayer, matches: list[_Match], num_written: int, has_failed: bool) -> bool:
    """Says whether a layer has what the model read, or else is to be believed over the model."""
    num_found = sum(match.num_found for match in matches)
    if num_written >= _MIN_LETTERS and num_found >= _MIN_AGREEMENT * num_written:
        return True
    # Where the two have read a scan differently, nothing says which is right.
    num_letters = sum(match.num_letters for match in matches)
    has_read_much = num_written >= max(_MIN_LETTERS, num_letters / 4)
    if layer.is_scan and has_read_much and not has_failed:
        return False
    return not is_junk(layer.text, layer.is_scan)


def _is_label(line: TextLine, boxes: Iterable[Box]) -> bool:
    return not _is_prose(line) and any(box.has_centre_of(line.box) for box in boxes)


def _is_prose(line: TextLine) -> bool:
    return len(_WORD.findall(line.text)) >= _PROSE_WORDS


def _was_skipped(match: _Match) -> bool:
    """Says whether a good page lacks a line. A page number is not missed."""
    text, box = match.line
    is_page_number = _PAGE_NUMBER.fullmatch(text) and not _BODY.has_centre_of(box)
    return match.share < _SKIPPED_BELOW and not is_page_number


def _is_no_speck(line: TextLine, agreement: float) -> bool:
    """Says whether a scan's line is text. A short one is believed only of an accurate layer."""
    is_long_enough = len(_letters(line.text)) > _MAX_SPECK_LETTERS
    is_believed = agreement >= _ACCURATE_FROM and is_long_enough
    return (is_believed or _is_prose(line)) and not is_junk(line.text, is_scan=True)


def _find_labels(matches: list[_Match], figures: Iterable[Box]) -> tuple[TextLine, ...]:
    """Returns a block for each figure, with the labels in it that the model did not write."""
    unwritten = [match.line for match in matches if match.share < _COMPLETE_FROM]
    blocks = []
    for figure in figures:
        labels = [line.text for line in unwritten if _is_label(line, [figure])]
        unwritten = [line for line in unwritten if not _is_label(line, [figure])]
        if labels:
            blocks.append(TextLine("\n".join(labels), figure))
    return tuple(blocks)


def _join_neighbours(lines: Iterable[TextLine]) -> tuple[TextLine, ...]:
    """Makes one block of lines that follow each other closely, as a paragraph's do."""
    blocks: list[list[TextLine]] = []
    for line in lines:
        gap = line.box.top - blocks[-1][-1].box.bottom if blocks else math.inf
        if abs(gap) > _MAX_LINE_GAP:
            blocks.append([])
        blocks[-1].append(line)
    return tuple(join_lines(block, "\n") for block in blocks)


def _letters(text: str) -> str:
    """Returns a text's letters and digits, without case or accents, which PDFs often set apart."""
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKD", text).casefold()))


def _runs(letters: str, length: int) -> list[str]:
    return [letters[start : start + length] for start in range(len(letters) - length + 1)]


def _match_lines(lines: Iterable[TextLine], written: str) -> list[_Match]:
    """Counts each line's letters that are in `written`, which serves no two lines with one run.

    The lines that are most surely there go first, or a lost one would take the words they share.
    """
    lines = [line for line in lines if _letters(line.text)]
    letters = [_letters(line.text) for line in lines]
    runs = [_runs(text, min(_RUN, len(text))) for text in letters]
    unclaimed = Counter(run for length in range(1, _RUN + 1) for run in _runs(written, length))
    shares = [sum(run in unclaimed for run in line_runs) / len(line_runs) for line_runs in runs]
    counts = [0] * len(lines)
    for index in sorted(range(len(lines)), key=shares.__getitem__, reverse=True):
        found: set[int] = set()
        for start, run in enumerate(runs[index]):
            if unclaimed[run] > 0:
                unclaimed[run] -= 1
                found.update(range(start, start + len(run)))
        counts[index] = len(found)
    return list(map(_Match, lines, map(len, letters), counts))
