"""Measures how much of a page's text layer a model wrote, and finds the lines that it left out.

docs/convert.md has the pages that the limits were set on.
"""

import re
from collections.abc import Iterable
from itertools import chain, pairwise
from typing import NamedTuple

from foveal.cli.convert.junk import is_junk
from foveal.cli.convert.matching import (
    Match,
    Row,
    count_found,
    count_letters,
    letters_of,
    list_lost,
    match_rows,
)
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
_PROSE_WORDS = 6  # a figure's label has fewer
_PAGE_NUMBER = re.compile(r"[-\u2013\u2014 ]*\d{1,4}[-\u2013\u2014 ]*")
_BODY = Box(top=0.15, bottom=0.8)  # where no page number stands
_LINE_NUMBER = re.compile(r"[0-9]{1,3}")
_MIN_NUMBERED_LINES = 10
_ARABIC = re.compile("[\u0600-\u06ff\ufb50-\ufdff\ufe70-\ufeff]")
_CLOSING_BRACKETS = re.compile(r"[)\]};, ]+")
_MAX_LINE_GAP = 0.016  # of the page's height, within a paragraph
_MAX_COLUMNS = 8  # whose paragraphs may be in progress at once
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


def check_page(written: str, regions: Regions, layer: TextLayer, has_failed: bool = False) -> Check:
    """Compares a model's text with a page's layer, unless that is junk.

    A figure's labels do not count, as the model does not copy them. They are still added, since
    what it took for a figure may be a table. A model that `has_failed` is not believed over a
    scan's layer.
    """
    num_written = len(letters_of(written))
    rows = match_rows(layer.lines, written)
    matches = list(chain.from_iterable(rows))
    if not _is_usable(layer, matches, num_written, has_failed):
        return Check()
    labels = () if layer.is_scan else _find_labels(rows, regions.figures)
    boxes = regions.figures + regions.formulas
    expected = [[match for match in row if not _is_label(match.line, boxes)] for row in rows]
    num_letters = sum(map(count_letters, expected))
    if num_letters < _MIN_LETTERS:
        return Check(missing=labels)

    num_found = sum(map(count_found, expected))
    check = Check(num_found / num_letters)
    if check.is_poor:
        missing = _find_missing(expected, _COMPLETE_FROM)
    else:
        skipped = _without_line_numbers(_find_missing(expected, _SKIPPED_BELOW))
        missing = [line for line in skipped if not _is_page_number(line)]
        if layer.is_scan:
            agreement = count_found(matches) / num_written
            missing = [line for line in missing if _is_text(line, agreement)]
    return check._replace(missing=_join_neighbours(missing) + labels)


def _is_usable(layer: TextLayer, matches: list[Match], num_written: int, has_failed: bool) -> bool:
    """Says whether a layer has what the model read, or else is to be believed over the model."""
    num_found = count_found(matches)
    num_letters = count_letters(matches)
    if 2 * len(_ARABIC.findall(layer.text)) > num_letters:  # of which pdfium may turn words round
        return num_found >= _ACCURATE_FROM * max(num_written, _MIN_LETTERS)
    if num_written >= _MIN_LETTERS and num_found >= _MIN_AGREEMENT * num_written:
        return True
    # Where the two have read a scan differently, nothing says which is right.
    has_read_much = num_written >= max(_MIN_LETTERS, num_letters / 4)
    if layer.is_scan and has_read_much and not has_failed:
        return False
    return not is_junk(layer.text, layer.is_scan)


def _is_label(line: TextLine, boxes: Iterable[Box]) -> bool:
    return not _is_prose(line) and any(box.has_centre_of(line.box) for box in boxes)


def _is_prose(line: TextLine) -> bool:
    return len(_WORD.findall(line.text)) >= _PROSE_WORDS


def _find_missing(rows: Iterable[Row], min_share: float) -> list[TextLine]:
    """Returns what the model left out. A row's cells make one line, unless they are of prose."""
    missing = []
    lost: list[TextLine] = []
    for row in rows:
        lines = [match.line for match in row]
        # Brackets have no letters to be judged by, so they go with the row that they close.
        is_closing = all(_CLOSING_BRACKETS.fullmatch(line.text) for line in lines)
        lost = lines if lost and is_closing else list_lost(row, min_share)
        if sum(map(_is_prose, lost)) > 1:
            missing += lost
        elif lost:
            missing.append(join_lines(lost, " "))
    return missing


def _is_page_number(line: TextLine) -> bool:
    return bool(_PAGE_NUMBER.fullmatch(line.text)) and not _BODY.has_centre_of(line.box)


def _without_line_numbers(lines: list[TextLine]) -> list[TextLine]:
    """Leaves out the numbers that count down the margin of a manuscript or a pleading."""
    numbers = [int(line.text) for line in lines if _LINE_NUMBER.fullmatch(line.text)]
    num_steps = sum(second == first + 1 for first, second in pairwise(numbers))
    if num_steps < _MIN_NUMBERED_LINES:
        return lines
    return [line for line in lines if not _LINE_NUMBER.fullmatch(line.text)]


def _is_text(line: TextLine, agreement: float) -> bool:
    """Tells a scan's line from a speck. A short one is believed only of an accurate layer."""
    is_long_enough = len(letters_of(line.text)) > _MAX_SPECK_LETTERS
    is_believed = agreement >= _ACCURATE_FROM and is_long_enough
    is_sentence = _is_prose(line) and "|" not in line.text  # which OCR makes of a table's rules
    return (is_believed or is_sentence) and not is_junk(line.text, is_scan=True)


def _find_labels(rows: list[Row], figures: Iterable[Box]) -> tuple[TextLine, ...]:
    """Returns a block for each figure, with the labels in it that the model did not write."""
    blocks = []
    for figure in figures:
        inside = [[match for match in row if _is_label(match.line, [figure])] for row in rows]
        rows = [[match for match in row if not _is_label(match.line, [figure])] for row in rows]
        labels = _find_missing(inside, _COMPLETE_FROM)
        if labels:
            blocks.append(join_lines(labels, "\n")._replace(box=figure))
    return tuple(blocks)


def _join_neighbours(lines: Iterable[TextLine]) -> tuple[TextLine, ...]:
    """Makes one block of lines that follow each other closely, as a paragraph's do."""
    blocks: list[list[TextLine]] = []
    for line in lines:
        for block in reversed(blocks[-_MAX_COLUMNS:]):
            if _is_next_line(line.box, block[-1].box):
                block.append(line)
                break
        else:
            blocks.append([line])
    return tuple(join_lines(block, "\n") for block in blocks)


def _is_next_line(box: Box, above: Box) -> bool:
    return abs(box.top - above.bottom) <= _MAX_LINE_GAP and box.shares_column_with(above)
