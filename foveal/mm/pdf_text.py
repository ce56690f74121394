"""Reads the part of a PDF page's text layer that can be seen, as lines with their places."""

import ctypes
import math
from collections.abc import Iterator
from functools import reduce
from itertools import groupby
from typing import TYPE_CHECKING, NamedTuple

from PIL import Image

from foveal.mm.boxes import Box

if TYPE_CHECKING:
    from pypdfium2 import PdfPage

_STEPS = 100_000  # along each side of a page, as pdfium places points on whole pixels
_LINE_BREAKS = (0x0A, 0x0D)
_SOFT_HYPHENS = (0x02, 0xFFFE)  # pdfium's marks for one that a line break made, with no break after
_MIN_CONTRAST = 16  # between the greys around a character that is drawn

_Characters = list[tuple[int, str]]  # each with its index on the page


class TextLine(NamedTuple):
    text: str
    box: Box


class TextLayer(NamedTuple):
    lines: tuple[TextLine, ...] = ()
    is_scan: bool = False  # images cover most of the page, so the text is probably some OCR's

    @property
    def text(self) -> str:
        return " ".join(line.text for line in self.lines)


class LayerReader:
    """Reads the lines of one part of a page. Its boxes are fractions of that part.

    A word that the part's `image` does not show is left out, so what was blacked out stays hidden.
    """

    def __init__(self, page: "PdfPage", part: Box, image: Image.Image) -> None:
        self._page = page
        self._text_page = page.get_textpage()
        self._part = part
        self._greys = image.convert("L")

    def read(self, region: Box) -> TextLayer:
        """Returns the lines whose centres are in a region of the page."""
        from pypdfium2.raw import FPDF_PAGEOBJ_IMAGE

        lines: list[TextLine] = []
        for words in self._split_lines():
            ends = self._place_character(words[0][0][0]), self._place_character(words[-1][-1][0])
            line = self._read_line(words) if region.has_centre_of(Box.join(*ends)) else None
            if line and not (lines and _is_shadow(line, lines[-1])):
                lines.append(line)
        images = self._page.get_objects([FPDF_PAGEOBJ_IMAGE])
        image_area = sum(self._place(*image.get_bounds()).area for image in images)
        return TextLayer(tuple(lines), is_scan=image_area > 0.5)

    def _split_lines(self) -> Iterator[list[_Characters]]:
        """Yields each line's words. A word that a line break split is joined, with its lines."""
        from pypdfium2.raw import FPDFText_GetUnicode

        indices = range(self._text_page.count_chars())
        codes = ((index, FPDFText_GetUnicode(self._text_page, index)) for index in indices)
        for _, line in groupby(codes, lambda pair: pair[1] in _LINE_BREAKS):
            characters = [(index, chr(code)) for index, code in line if _is_character(code)]
            runs = groupby(characters, lambda pair: pair[1].isspace())
            words = [list(run) for is_space, run in runs if not is_space]
            if words:
                yield words

    def _read_line(self, words: list[_Characters]) -> TextLine | None:
        texts = []
        boxes = []
        for word in words:
            ends = [self._place_character(index) for index, _ in (word[0], word[-1])]
            ends = [box.to_part(self._part) for box in ends]
            if any(map(self._is_drawn, ends)):
                texts.append("".join(character for _, character in word))
                boxes += ends
        if not texts:
            return None
        # pdfium may give a character beyond the first plane as two halves.
        halves = " ".join(texts).encode("utf-16", "surrogatepass")
        return TextLine(halves.decode("utf-16", "replace"), reduce(Box.join, boxes))

    def _is_drawn(self, box: Box) -> bool:
        """Says whether a box is not all one grey. It takes a pixel more, for a dash or an l."""
        width, height = self._greys.size
        left = max(0, math.floor(box.left * width) - 1)
        top = max(0, math.floor(box.top * height) - 1)
        right = min(width, math.ceil(box.right * width) + 1)
        bottom = min(height, math.ceil(box.bottom * height) + 1)
        if left >= right or top >= bottom:
            return False
        greys = self._greys.crop((left, top, right, bottom)).tobytes()
        return max(greys) - min(greys) >= _MIN_CONTRAST

    def _place_character(self, index: int) -> Box:
        return self._place(*self._text_page.get_charbox(index))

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


def _is_character(code: int) -> bool:
    return 0 < code < 0x110000 and code not in _SOFT_HYPHENS


def _is_shadow(line: TextLine, previous: TextLine) -> bool:
    """Says whether a line is the one before, drawn again for a shadow or to make it bold."""
    return line.text == previous.text and previous.box.has_centre_of(line.box)
