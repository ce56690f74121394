"""Draws a PDF's pages, with pdfium."""

import ctypes
import io
import math
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING, NamedTuple

from PIL import Image

from foveal.errors import RequestError
from foveal.mm.boxes import Box, PagePart
from foveal.mm.pdf_text import LayerReader, TextLayer

if TYPE_CHECKING:
    from pypdfium2 import PdfDocument, PdfPage

_DOTS_PER_POINT = 150 / 72
_MIN_LONG_SIDE = 1024  # pixels, so that a label is legible
_MAX_LONG_SIDE = 3508  # pixels, so that a poster costs no more than A2
_A4_LENGTH = 842  # points
_OVERLAP = 14  # points that two parts share, so that a line of text is whole in one of them
_MAX_PARTS = 100  # of one page
_LAST_LATIN = 0x24F  # pdfium has fonts of its own up to here


class EncryptedPdfError(RequestError):
    """A PDF needs a password, or another one."""


class _Margins(NamedTuple):
    """What is cropped from a page, in points and in pdfium's order."""

    left: float = 0
    bottom: float = 0
    right: float = 0
    top: float = 0


class _Part(NamedTuple):
    """A page, or a part of one that is far longer than it is wide."""

    page_index: int  # of the PDF's own page
    width: float
    height: float
    margins: _Margins = _Margins()

    def find_box(self, inset: float = 0) -> Box:
        """Returns its place on its page, less `inset` points on each side where it was cut."""
        left, bottom, right, top = (margin + inset if margin >= 1 else 0 for margin in self.margins)
        width = max(1, self.width + self.margins.left + self.margins.right)
        height = max(1, self.height + self.margins.top + self.margins.bottom)
        return Box(left / width, top / height, 1 - right / width, 1 - bottom / height)


class PdfPages:
    """Opens a PDF once, for any number of its own pages."""

    def __init__(self, data: bytes, max_pixels: int) -> None:
        import pypdfium2

        self._max_pixels = max_pixels
        with _explaining_errors():
            document = pypdfium2.PdfDocument(data)
            self.document = document
            if document.get_formtype() == pypdfium2.raw.FORMTYPE_XFA_FULL:
                raise RequestError(
                    "the PDF is an XFA form, whose pages only Adobe Reader can draw. Print it to "
                    "a new PDF there.",
                    code="invalid_document",
                )
            document.init_forms()  # or the values in form fields would not be drawn
            self._parts: list[_Part] = []
            for index in range(len(document)):
                width, height = document.get_page_size(index)
                self._parts += _cut(index, width, height)

    def count_pages(self) -> int:
        return len(self._parts)

    def measure(self, page: int, min_side: int | None) -> tuple[int, int]:
        """Returns the bytes that `read` works in, and the pixels that it returns."""
        from pypdfium2.raw import FPDF_PAGEOBJ_IMAGE

        with self._open(page) as (opened, part):
            num_pixels = int(part.width * part.height * self._scale(part) ** 2)
            scans = opened.get_objects([FPDF_PAGEOBJ_IMAGE])  # pdfium decodes these whole
            num_scan_pixels = sum(math.prod(scan.get_px_size()) for scan in scans)
        return 8 * num_pixels + 4 * num_scan_pixels, num_pixels

    def read(self, page: int, min_side: int | None) -> Image.Image:
        with self._open(page) as (opened, part):
            _check_fonts(opened)
            return self._render(opened, part)

    def list_parts(self) -> list[PagePart]:
        return [PagePart(part.page_index + 1, part.find_box()) for part in self._parts]

    def read_text(self, page: int) -> TextLayer:
        """Returns the text layer. A line that two parts share is given to one that has it whole."""
        with self._open(page) as (opened, part):
            if not opened.get_textpage().count_chars():
                return TextLayer()
            reader = LayerReader(opened, part.find_box(), lambda: self._render(opened, part))
            return reader.read(part.find_box(inset=_OVERLAP / 2))

    def _render(self, opened: "PdfPage", part: _Part) -> Image.Image:
        bitmap = opened.render(scale=self._scale(part), crop=part.margins)
        image: Image.Image = bitmap.to_pil().convert("RGB")
        return image

    @contextmanager
    def _open(self, page: int) -> Iterator[tuple["PdfPage", _Part]]:
        part = self._parts[page - 1]
        with _explaining_errors():
            if not self.document.formenv:
                self._flatten_fields(part.page_index)
            with closing(self.document[part.page_index]) as opened:
                yield opened, part

    def _flatten_fields(self, index: int) -> None:
        """Makes fields part of the page. pdfium draws none on a page copied out of its form."""
        from pypdfium2 import raw

        with closing(self.document[index]) as opened:
            for number in range(raw.FPDFPage_GetAnnotCount(opened)):
                annotation = raw.FPDFPage_GetAnnot(opened, number)
                is_field = raw.FPDFAnnot_GetSubtype(annotation) == raw.FPDF_ANNOT_WIDGET
                raw.FPDFPage_CloseAnnot(annotation)
                if is_field:
                    raw.FPDFPage_Flatten(opened, raw.FLAT_NORMALDISPLAY)
                    return

    def _scale(self, part: _Part) -> float:
        """Returns the pixels for each point."""
        width = max(part.width, 1)
        height = max(part.height, 1)
        long_side = max(width, height)
        scale = max(_DOTS_PER_POINT, _MIN_LONG_SIDE / long_side)
        exact_fit = math.sqrt(self._max_pixels / (width * height))
        # pdfium rounds each side up to a whole pixel.
        max_scale = max(exact_fit - 1 / min(width, height), exact_fit / 2)
        return float(min(scale, _MAX_LONG_SIDE / long_side, max_scale))


def decrypt(data: bytes, password: str) -> bytes:
    """Returns a copy of a PDF that needs no password. Raises EncryptedPdfError for a wrong one."""
    import pypdfium2

    with _explaining_errors(), closing(pypdfium2.PdfDocument(data, password)) as document:
        return copy_plainly(document)


def copy_plainly(document: "PdfDocument") -> bytes:
    """Returns the file as pdfium understands it: repaired, decrypted, and with a plain catalog."""
    from pypdfium2.raw import FPDF_REMOVE_SECURITY

    copy = io.BytesIO()
    document.save(copy, flags=FPDF_REMOVE_SECURITY)
    return copy.getvalue()


def _cut(index: int, width: float, height: float) -> Iterator[_Part]:
    """Yields a page whole, or in overlapping parts if it is far longer than it is wide."""
    short, long = sorted((width, height))
    max_length = max(_A4_LENGTH, math.sqrt(2) * short)
    if long <= max(3 * short, 2 * _A4_LENGTH):
        yield _Part(index, width, height)
        return
    count = min(_MAX_PARTS, math.ceil(long / max_length))
    length = (long + (count - 1) * _OVERLAP) / count
    for number in range(count):
        before = number * (length - _OVERLAP)
        after = max(0, long - before - length)
        if height > width:
            yield _Part(index, width, length, _Margins(top=before, bottom=after))
        else:
            yield _Part(index, length, height, _Margins(left=before, right=after))


def _check_fonts(page: "PdfPage") -> None:
    """Raises if a font is neither embedded nor installed, as pdfium then draws nothing for it."""
    from pypdfium2 import raw

    text = page.get_textpage()
    balance: Counter[str] = Counter()  # each font's missing glyphs, less those that it has
    for index in range(text.count_chars()):
        code = raw.FPDFText_GetUnicode(text, index)
        if not (_LAST_LATIN < code < 0x110000 and chr(code).isalpha()):
            continue
        run = raw.FPDFText_GetTextObject(text, index)
        if raw.FPDFTextObj_GetTextRenderMode(run) == raw.FPDF_TEXTRENDERMODE_INVISIBLE:
            continue
        font = raw.FPDFTextObj_GetFont(run)
        if raw.FPDFFont_GetIsEmbedded(font):
            continue
        name = ctypes.create_string_buffer(128)
        raw.FPDFFont_GetBaseFontName(font, name, len(name))
        has_glyph = bool(raw.FPDFFont_GetGlyphPath(font, code, 1))
        balance[name.value.decode("latin-1")] += -1 if has_glyph else 1
    missing = [font_name for font_name, count in balance.items() if count > 0]
    if missing:
        raise RequestError(
            f"the PDF does not embed its font {missing[0]!r}, and no font here can stand in. Save "
            "it with its fonts, or install that one or Noto's (fonts-noto-cjk, fonts-noto-core).",
            code="invalid_document",
        )


@contextmanager
def _explaining_errors() -> Iterator[None]:
    import pypdfium2

    try:
        yield
    except RequestError:
        raise
    except (pypdfium2.PdfiumError, ValueError) as error:
        locks = (pypdfium2.raw.FPDF_ERR_PASSWORD, pypdfium2.raw.FPDF_ERR_SECURITY)
        if getattr(error, "err_code", None) in locks:
            message = "the PDF is encrypted. Save a copy without its password."
            raise EncryptedPdfError(message, code="invalid_document") from None
        message = "the PDF is truncated or damaged. Send the whole file, or save it again."
        raise RequestError(message, code="invalid_document") from None
