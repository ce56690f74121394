"""Finds how much of each line of a text layer a model wrote.

Texts are compared as runs of letters and digits, so spacing, hyphens and ligatures do not count,
and neither does the order of the lines. Lines that stand side by side, as cells do, make a row.
A short number would be found in any run of digits, so it has to be there as a number of its own.
"""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from statistics import fmean
from typing import NamedTuple

from foveal.mm.pdf_text import TextLine

_RUN = 5  # letters in a row make a match
_NUMBER = re.compile(r"\d+(?:(?:[.,]| [.,] )\d+)*")  # a model may write 0 . 5
_SPACED_THOUSANDS = re.compile(r"\b\d\s\d{3}\b")
_LIST_MARKER = re.compile(r"\(?(?:\d{1,3}|[a-z]|[ivxl]+)[.)]?", re.IGNORECASE)


class Match(NamedTuple):
    """How much of one line the model wrote."""

    line: TextLine
    num_letters: int
    num_found: int

    @property
    def share(self) -> float:
        return self.num_found / self.num_letters if self.num_letters else 1


Row = list[Match]


class _Unclaimed:
    """What a model wrote, less what the lines so far have taken. No two take the same."""

    def __init__(self, written: str) -> None:
        letters = letters_of(written)
        self._runs = Counter(run for length in range(_RUN) for run in _runs(letters, length + 1))
        self._numbers = Counter(_list_numbers(written))
        self._numbers.update(map(letters_of, _SPACED_THOUSANDS.findall(written)))

    def estimate_share(self, text: str) -> float:
        """Returns how much of a text is there, without taking it."""
        letters = letters_of(text)
        if not letters:
            return 1
        if _is_short_number(letters):
            return fmean(number in self._numbers for number in self._split_numbers(text))
        return fmean(run in self._runs for run in _line_runs(letters))

    def claim(self, line: TextLine) -> Match:
        letters = letters_of(line.text)
        wanted = self._split_numbers(line.text)
        numbers = [number for number in wanted if _take(self._numbers, number)]
        if _is_short_number(letters) or not letters:
            return Match(line, len(letters), sum(map(len, numbers)))
        found: set[int] = set()
        for start, run in enumerate(_line_runs(letters)):
            if _take(self._runs, run):
                found.update(range(start, start + len(run)))
        return Match(line, len(letters), len(found))

    def _split_numbers(self, text: str) -> list[str]:
        """Returns a text's numbers. One with spaces in it is whole if the model wrote it so."""
        letters = letters_of(text)
        return [letters] if self._numbers[letters] > 0 else _list_numbers(text)


def match_rows(lines: Iterable[TextLine], written: str) -> list[Row]:
    """Counts each line's letters that are in `written`.

    The lines that are most surely there go first, or a lost one would take the words they share.
    A short number is less surely there than a sentence that has it.
    """
    unclaimed = _Unclaimed(written)
    rows = _split_rows(lines)
    certainties = {}  # by a line's row and column
    for row_index, row in enumerate(rows):
        shares = [unclaimed.estimate_share(line.text) for line in row]
        row_share = fmean(shares)
        for column, share in enumerate(shares):
            is_number = _is_short_number(letters_of(row[column].text))
            certainties[row_index, column] = (share, not is_number, row_share)

    matches = [[Match(line, 0, 0) for line in row] for row in rows]
    for row_index, column in sorted(certainties, key=certainties.__getitem__, reverse=True):
        matches[row_index][column] = unclaimed.claim(rows[row_index][column])
    return matches


def list_lost(row: Row, min_share: float) -> list[TextLine]:
    """Returns a row's lines of which less than `min_share` came out.

    If that is most of the row, and the rest is too short to be surely there, it returns them all.
    """
    has_marker = len(row) > 1 and _LIST_MARKER.fullmatch(row[0].line.text)
    cells = row[1:] if has_marker else row  # a model leaves a list's markers out
    lost = [match for match in cells if match.share < min_share]
    found = [match for match in cells if match.share >= min_share]
    is_mostly_lost = count_letters(lost) >= count_letters(found)
    if lost and is_mostly_lost and all(match.num_letters < _RUN for match in found):
        lost = row
    return [match.line for match in lost]


def count_letters(matches: Iterable[Match]) -> int:
    return sum(match.num_letters for match in matches)


def count_found(matches: Iterable[Match]) -> int:
    return sum(match.num_found for match in matches)


def letters_of(text: str) -> str:
    """Returns a text's letters and digits, without case or accents, which PDFs often set apart."""
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKD", text).casefold()))


def _split_rows(lines: Iterable[TextLine]) -> list[list[TextLine]]:
    """Groups the lines that follow each other at one height."""
    rows: list[list[TextLine]] = []
    for line in lines:
        if not (rows and _are_in_one_row(rows[-1][-1], line)):
            rows.append([])
        rows[-1].append(line)
    return rows


def _are_in_one_row(first: TextLine, second: TextLine) -> bool:
    return first.box.is_beside(second.box) and not (_is_sideways(first) or _is_sideways(second))


def _is_sideways(line: TextLine) -> bool:
    text, box = line
    return len(text) >= _RUN and box.bottom - box.top > box.right - box.left


def _is_short_number(letters: str) -> bool:
    return letters.isdecimal() and len(letters) < _RUN


def _list_numbers(text: str) -> list[str]:
    """Returns each number's digits."""
    return [letters_of(number) for number in _NUMBER.findall(unicodedata.normalize("NFKD", text))]


def _take(counts: Counter[str], key: str) -> bool:
    if counts[key] <= 0:
        return False
    counts[key] -= 1
    return True


def _line_runs(letters: str) -> list[str]:
    """Returns the runs by which a line is looked for. A short one is a single run."""
    return _runs(letters, min(_RUN, len(letters)))


def _runs(letters: str, length: int) -> list[str]:
    return [letters[start : start + length] for start in range(len(letters) - length + 1)]
