"""Reads the part of a PDF page's text layer that can be seen, as lines with their places."""

import ctypes
import re
from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from itertools import groupby, pairwise
from operator import itemgetter
from typing import TYPE_CHECKING, NamedTuple

from PIL import Image

from foveal.mm.boxes import Box
from foveal.mm.pdf_ink import Colour, Ink

if TYPE_CHECKING:
    from pypdfium2 import PdfPage

_STEPS = 100_000  # along each side of a page, as pdfium places points on whole pixels
_LINE_BREAKS = (0x0A, 0x0D)
_HYPHEN_BREAKS = (0x02, 0xFFFE)  # pdfium's marks for a hyphen that ends a line, with no break after
_BROKEN_WORD = re.compile(r"(?<=\w)-\n")
_MAX_WORD_GAP = 1.5  # times a line's height. A wider one is between cells or columns.
_MAX_GAP_IN_LARGE_TYPE = 0.04  # of the page's width


class _Character(NamedTuple):
    text: str
    index_on_page: int


_Word = list[_Character]


class TextLine(NamedTuple):
    text: str
    box: Box


class TextLayer(NamedTuple):
    lines: tuple[TextLine, ...] = ()
    is_scan: bool = False  # images cover most of the page, so the text is probably some OCR's

    @property
    def text(self) -> str:
        """The lines as a model would write them, with no word broken at the end of one."""
        lines = "\n".join(line.text for line in self.lines)
        return _BROKEN_WORD.sub("", lines).replace("\n", " ")


class LayerReader:
    """Reads the lines of one part of a page. Its boxes are fractions of that part.

    `render` draws that part. What it does not show is left out.
    """

    def __init__(self, page: "PdfPage", part: Box, render: Callable[[], Image.Image]) -> None:
        from pypdfium2.raw import FPDF_PAGEOBJ_IMAGE

        self._page = page
        self._text_page = page.get_textpage()
        self._part = part
        images = page.get_objects([FPDF_PAGEOBJ_IMAGE])
        self._is_scan = sum(self._place(*image.get_bounds()).area for image in images) > 0.5
        self._ink = Ink(page, render, self._is_scan)

    def read(self, region: Box) -> TextLayer:
        """Returns the lines whose centres are in a region of the page. Each cell has its own."""
        lines: list[TextLine] = []
        previous = None
        for words in self._split_lines():
            first = self._place_character(words[0][0])
            last = self._place_character(words[-1][-1])
            if not region.has_centre_of(first.join(last)):
                continue
            pieces = [piece for word in words for piece in self._read_word(word)]
            if not pieces:
                continue
            whole = join_lines(pieces, " ")
            if not (previous and _is_shadow(whole, previous)):
                lines += self._split_at_gaps(pieces, whole.box)
            previous = whole
        return TextLayer(tuple(lines), self._is_scan)

    def _split_lines(self) -> Iterator[list[_Word]]:
        for _, line in groupby(self._list_characters(), lambda one: one.text == "\n"):
            runs = groupby(line, lambda one: one.text.isspace())
            words = [list(run) for is_space, run in runs if not is_space]
            if words:
                yield words

    def _list_characters(self) -> Iterator[_Character]:
        """Yields the page's characters, with a line feed at the end of each line."""
        from pypdfium2.raw import FPDFText_GetUnicode

        for index in range(self._text_page.count_chars()):
            code = FPDFText_GetUnicode(self._text_page, index)
            if code in _HYPHEN_BREAKS:
                yield _Character("-", index)
            if code in _HYPHEN_BREAKS + _LINE_BREAKS:
                yield _Character("\n", index)
            elif 0 < code < 0x110000:
                yield _Character(chr(code), index)

    def _split_at_gaps(self, pieces: list[TextLine], box: Box) -> list[TextLine]:
        """Parts what pdfium takes for one line, which runs through every column at its height."""
        height = (box.bottom - box.top) * self._ink.height / self._ink.width  # in page widths
        max_gap = min(_MAX_WORD_GAP * height, _MAX_GAP_IN_LARGE_TYPE)
        cells = [[pieces[0]]]
        for before, piece in pairwise(pieces):
            gap = max(piece.box.left - before.box.right, before.box.left - piece.box.right)
            if gap > max_gap:
                cells.append([])
            cells[-1].append(piece)
        return [_with_whole_characters(join_lines(cell, " ")) for cell in cells]

    def _read_word(self, word: _Word) -> Iterator[TextLine]:
        """Yields the pieces of a word that are shown, which is all of it unless a bar parts it."""
        characters = []
        is_shown = []
        for character in word:
            box = self._place_character(character).to_part(self._part)
            characters.append(TextLine(character.text, box))
            is_shown.append(self._ink.shows(character.text, box, self._find_colour(character)))
        if self._ink.is_ocr and is_shown.count(False) < min(3, len(word)):
            is_shown = [True] * len(word)  # OCR places a word well, but not each of its letters
        for has_ink, run in groupby(zip(is_shown, characters, strict=True), itemgetter(0)):
            if has_ink:
                yield join_lines([character for _, character in run], "")

    def _find_colour(self, character: _Character) -> Colour:
        from pypdfium2.raw import FPDFText_GetFillColor

        red, green, blue, alpha = (ctypes.c_uint() for _ in range(4))
        FPDFText_GetFillColor(self._text_page, character.index_on_page, red, green, blue, alpha)
        return red.value, green.value, blue.value

    def _place_character(self, character: _Character) -> Box:
        return self._place(*self._text_page.get_charbox(character.index_on_page))

    def _place(self, left: float, bottom: float, right: float, top: float) -> Box:
        """Returns where a rectangle of the PDF's own coordinates is seen on the turned page."""
        from pypdfium2.raw import FPDF_PageToDevice

        corners = []
        for point in ((left, bottom), (right, top)):
            x, y = ctypes.c_int(), ctypes.c_int()
            FPDF_PageToDevice(self._page, 0, 0, _STEPS, _STEPS, 0, *point, x, y)
            corner = (x.value / _STEPS, y.value / _STEPS)
            corners.append(Box(*corner, *corner))
        return Box.join(*corners)


def join_lines(lines: Sequence[TextLine], separator: str) -> TextLine:
    text = separator.join(line.text for line in lines)
    return TextLine(text, reduce(Box.join, (line.box for line in lines)))


def _with_whole_characters(line: TextLine) -> TextLine:
    """Joins the two halves in which pdfium may give a character beyond the first plane."""
    halves = line.text.encode("utf-16", "surrogatepass")
    return line._replace(text=halves.decode("utf-16", "replace"))


def _is_shadow(line: TextLine, previous: TextLine) -> bool:
    """Says whether a line is the one before, drawn again for a shadow or to make it bold."""
    return line.text == previous.text and previous.box.has_centre_of(line.box)
