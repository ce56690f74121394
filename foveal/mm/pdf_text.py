"""Reads a PDF page's text layer as lines, each with its place on the page."""

import ctypes
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from foveal.mm.boxes import Box

if TYPE_CHECKING:
    from pypdfium2 import PdfPage, PdfTextPage

_STEPS = 100_000  # along each side of a page, as pdfium places points on whole pixels
_LINE_BREAKS = (0x0A, 0x0D)
_SOFT_HYPHENS = (0x02, 0xFFFE)  # pdfium's marks for one that a line break made, with no break after


class TextLine(NamedTuple):
    text: str
    box: Box


class TextLayer(NamedTuple):
    lines: tuple[TextLine, ...] = ()
    is_scan: bool = False  # pictures cover most of the page, so the text is probably some OCR's

    @property
    def text(self) -> str:
        return " ".join(line.text for line in self.lines)


def read_layer(page: "PdfPage") -> TextLayer:
    """Returns a whole page's lines. A word that a line break split is joined, with its lines."""
    from pypdfium2.raw import FPDF_PAGEOBJ_IMAGE

    images = page.get_objects([FPDF_PAGEOBJ_IMAGE])
    image_area = sum(_place(page, *image.get_bounds()).area for image in images)
    return TextLayer(tuple(_read_lines(page)), is_scan=image_area > 0.5)


def _read_lines(page: "PdfPage") -> Iterator[TextLine]:
    text_page = page.get_textpage()
    for characters in _split_lines(text_page):
        shown = [index for index, character in characters.items() if not character.isspace()]
        if not shown:
            continue
        first = _place(page, *text_page.get_charbox(shown[0]))
        last = _place(page, *text_page.get_charbox(shown[-1]))
        # pdfium may give a character beyond the first plane as two halves.
        halves = "".join(characters.values()).encode("utf-16", "surrogatepass")
        text = " ".join(halves.decode("utf-16", "replace").split())
        yield TextLine(text, first.join(last))


def _split_lines(text_page: "PdfTextPage") -> Iterator[dict[int, str]]:
    """Yields each line's characters, by their index."""
    from pypdfium2.raw import FPDFText_GetUnicode

    line: dict[int, str] = {}
    for index in range(text_page.count_chars()):
        code = FPDFText_GetUnicode(text_page, index)
        if code in _LINE_BREAKS:
            yield line
            line = {}
        elif 0 < code < 0x110000 and code not in _SOFT_HYPHENS:
            line[index] = chr(code)
    yield line


def _place(page: "PdfPage", left: float, bottom: float, right: float, top: float) -> Box:
    """Returns where a rectangle of the PDF's own coordinates is seen on the turned page."""
    from pypdfium2.raw import FPDF_PageToDevice

    corners = []
    for point in ((left, bottom), (right, top)):
        x, y = ctypes.c_int(), ctypes.c_int()
        FPDF_PageToDevice(page, 0, 0, _STEPS, _STEPS, 0, *point, x, y)
        corners.append(Box(x.value / _STEPS, y.value / _STEPS, x.value / _STEPS, y.value / _STEPS))
    return corners[0].join(corners[1])
