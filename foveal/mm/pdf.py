"""Draws a PDF's pages, with pdfium."""

import math
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

from PIL import Image

from foveal.errors import RequestError

_DOTS_PER_POINT = 150 / 72
_LONG_SIDES = (1024, 3508)  # pixels, so that a label is legible and a poster costs no more than A2


def count_pages(data: bytes) -> int:
    with _opened(data) as document:
        return len(document)


def draw_page(data: bytes, number: int, max_pixels: int) -> Image.Image:
    with _opened(data) as document:
        document.init_forms()  # or the values in form fields would not be drawn
        page = document[number - 1]
        width, height = (max(side, 1) for side in page.get_size())
        least, most = (pixels / max(width, height) for pixels in _LONG_SIDES)
        allowed = math.sqrt(max_pixels / (width * height))
        scale = min(max(_DOTS_PER_POINT, least), most, allowed)
        image: Image.Image = page.render(scale=scale).to_pil().convert("RGB")
        return image


@contextmanager
def _opened(data: bytes) -> Iterator[Any]:
    import pypdfium2

    try:
        with closing(pypdfium2.PdfDocument(data)) as document:
            yield document
    except (pypdfium2.PdfiumError, ValueError) as error:
        locks = (pypdfium2.raw.FPDF_ERR_PASSWORD, pypdfium2.raw.FPDF_ERR_SECURITY)
        if getattr(error, "err_code", None) in locks:
            message = "the PDF is encrypted. Save a copy without its password."
        else:
            message = "the PDF is truncated or damaged. Send the whole file, or save it again."
        raise RequestError(message, code="invalid_document") from None
