"""Draws a PDF's pages, with pdfium."""

import math
import re
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

from PIL import Image

from foveal.errors import RequestError

_DOTS_PER_POINT = 150 / 72
_LONG_SIDES = (1024, 3508)  # pixels, so that a label is legible and a poster costs no more than A2


class PdfReader:
    """Opens a PDF once, for any number of its pages."""

    def __init__(self, data: bytes, max_pixels: int) -> None:
        import pypdfium2

        self._max_pixels = max_pixels
        with _explaining_errors():
            self._document = pypdfium2.PdfDocument(data)
            self._document.init_forms()  # or the values in form fields would not be drawn

    def count_pages(self) -> int:
        return len(self._document)

    def measure(self, page: int, min_side: int | None) -> tuple[int, int]:
        """Returns the bytes that `read` works in, and the pixels that it returns."""
        from pypdfium2.raw import FPDF_PAGEOBJ_IMAGE

        with _explaining_errors(), closing(self._document[page - 1]) as opened:
            num_pixels = int(math.prod(opened.get_size()) * self._scale(opened) ** 2)
            scans = opened.get_objects([FPDF_PAGEOBJ_IMAGE])  # pdfium decodes these whole
            return 8 * num_pixels + 4 * sum(math.prod(s.get_px_size()) for s in scans), num_pixels

    def read(self, page: int, min_side: int | None) -> Image.Image:
        with _explaining_errors(), closing(self._document[page - 1]) as opened:
            image: Image.Image = opened.render(scale=self._scale(opened)).to_pil().convert("RGB")
            return image

    def read_text(self, page: int) -> str:
        """Returns the text layer in one line, with the words that line breaks had split joined."""
        with _explaining_errors(), closing(self._document[page - 1]) as opened:
            text = opened.get_textpage().get_text_bounded()
        return " ".join(re.sub("[\x02\ufffe]", "", text).split())

    def _scale(self, page: Any) -> float:
        width, height = (max(side, 1) for side in page.get_size())
        least, most = (pixels / max(width, height) for pixels in _LONG_SIDES)
        allowed = math.sqrt(self._max_pixels / (width * height))
        return float(min(max(_DOTS_PER_POINT, least), most, allowed))


@contextmanager
def _explaining_errors() -> Iterator[None]:
    import pypdfium2

    try:
        yield
    except (pypdfium2.PdfiumError, ValueError) as error:
        locks = (pypdfium2.raw.FPDF_ERR_PASSWORD, pypdfium2.raw.FPDF_ERR_SECURITY)
        if getattr(error, "err_code", None) in locks:
            message = "the PDF is encrypted. Save a copy without its password."
        else:
            message = "the PDF is truncated or damaged. Send the whole file, or save it again."
        raise RequestError(message, code="invalid_document") from None
