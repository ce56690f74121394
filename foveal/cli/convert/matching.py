"""Finds how much of each line of a text layer a model wrote.

Texts are compared as runs of letters and digits, so spacing, hyphens and ligatures do not count,
and neither does the order of the lines. Lines that stand side by side, as cells do, make a row.
"""

import unicodedata
from collections import Counter
from collections.abc import Iterable
from statistics import fmean
from typing import NamedTuple

from foveal.mm.pdf_text import TextLine, join_lines

_RUN = 5  # letters in a row make a match. A shorter cell may be found by chance.
_MIN_CELL_LETTERS = 3  # fewer are found in any text, or are a list's number


class Match(NamedTuple):
    """How much of one line the model wrote."""

    line: TextLine
    num_letters: int
    num_found: int

    @property
    def share(self) -> float:
        return self.num_found / self.num_letters if self.num_letters else 1


Row = list[Match]


def match_rows(lines: Iterable[TextLine], written: str) -> list[Row]:
    """Counts each line's letters that are in `written`, which serves no two lines with one run.

    The lines that are most surely there go first, or a lost one would take the words they share.
    """
    letters = letters_of(written)
    unclaimed = Counter(run for length in range(1, _RUN + 1) for run in _runs(letters, length))
    rows = _split_rows(lines)
    certainties = {}  # by a line's row and column
    for row_index, row in enumerate(rows):
        shares = [_share_among(unclaimed, line) for line in row]
        row_share = fmean(shares)
        for column, share in enumerate(shares):
            certainties[row_index, column] = (share, row_share)

    matches = [[Match(line, 0, 0) for line in row] for row in rows]
    for row_index, column in sorted(certainties, key=certainties.__getitem__, reverse=True):
        matches[row_index][column] = _claim(unclaimed, rows[row_index][column])
    return matches


def list_lost(row: Row, min_share: float) -> list[TextLine]:
    """Returns a row's lines of which less than `min_share` came out.

    If none of the others is long enough to be surely there, it returns the whole row.
    """
    lost = [match for match in row if match.share < min_share]
    if len(row) > 1:
        lost = [match for match in lost if match.num_letters >= _MIN_CELL_LETTERS]
    is_partly_there = any(match.num_letters >= _RUN and match.share >= min_share for match in row)
    if lost and not is_partly_there:
        lost = row
    return [match.line for match in lost]


def letters_of(text: str) -> str:
    """Returns a text's letters and digits, without case or accents, which PDFs often set apart."""
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKD", text).casefold()))


def _split_rows(lines: Iterable[TextLine]) -> list[list[TextLine]]:
    """Groups the lines that follow each other at one height. A row of tiny cells is one line."""
    rows: list[list[TextLine]] = []
    for line in lines:
        if not (rows and rows[-1][-1].box.is_beside(line.box)):
            rows.append([])
        rows[-1].append(line)
    for row in rows:
        if all(len(letters_of(cell.text)) < _MIN_CELL_LETTERS for cell in row):
            row[:] = [join_lines(row, " ")]
    return rows


def _share_among(runs: Counter[str], line: TextLine) -> float:
    line_runs = _line_runs(letters_of(line.text))
    return fmean(run in runs for run in line_runs) if line_runs else 1


def _claim(unclaimed: Counter[str], line: TextLine) -> Match:
    """Takes a line's runs out of those that no other line has taken."""
    letters = letters_of(line.text)
    found: set[int] = set()
    for start, run in enumerate(_line_runs(letters)):
        if unclaimed[run] > 0:
            unclaimed[run] -= 1
            found.update(range(start, start + len(run)))
    return Match(line, len(letters), len(found))


def _line_runs(letters: str) -> list[str]:
    return _runs(letters, min(_RUN, len(letters))) if letters else []


def _runs(letters: str, length: int) -> list[str]:
    return [letters[start : start + length] for start in range(len(letters) - length + 1)]
