"""Finds where a PDF page's text can be seen, so that what is covered or white stays hidden."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageChops, ImageFilter

from foveal.mm.boxes import Box

if TYPE_CHECKING:
    from pypdfium2 import PdfPage

_MIN_CONTRAST = 16  # in any colour's 255 levels
_MAX_BLUR = 80  # the contrast that is left where the edge of a bar halves a pixel
_MIN_HEIGHT_SHOWN = 0.4  # of a letter. Less is a tail below a bar, or a white one across a rule.

Contrasts = NDArray[np.uint8]  # [height, width]
Colour = tuple[int, int, int]


class Ink:
    """The pixels that differ when a page is drawn without its text.

    A scan's OCR is never drawn, so there every edge in the image counts too.
    """

    def __init__(self, page: "PdfPage", render: Callable[[], Image.Image], is_scan: bool) -> None:
        from pypdfium2 import raw

        texts = list(page.get_objects([raw.FPDF_PAGEOBJ_TEXT]))
        modes = [raw.FPDFTextObj_GetTextRenderMode(text) for text in texts]
        image = render()
        try:
            for text in texts:
                raw.FPDFTextObj_SetTextRenderMode(text, raw.FPDF_TEXTRENDERMODE_INVISIBLE)
            background = render()
        finally:
            for text, mode in zip(texts, modes, strict=True):
                raw.FPDFTextObj_SetTextRenderMode(text, mode)
        self._background = np.asarray(background)
        ink = ImageChops.difference(image, background)
        # Some programs put the OCR under the image, or make it transparent.
        has_undrawn_text = raw.FPDF_TEXTRENDERMODE_INVISIBLE in modes or not ink.getbbox()
        self.is_ocr = is_scan and has_undrawn_text
        if self.is_ocr:
            ink = ImageChops.lighter(ink, image.filter(ImageFilter.FIND_EDGES))
        self._contrasts: Contrasts = np.maximum.reduce([np.asarray(band) for band in ink.split()])
        self.width, self.height = ink.size

    def shows(self, character: str, box: Box, colour: Colour) -> bool:
        """Says whether a character can be seen in its box, which is in fractions of the image."""
        if box.left > box.right or box.top > box.bottom:
            return False
        rows = slice(int(box.top * self.height), int(box.bottom * self.height) + 1)
        columns = slice(int(box.left * self.width), int(box.right * self.width) + 1)
        contrasts = self._contrasts[rows, columns]
        if not _has_own_ink(contrasts):
            return False
        if self.is_ocr or not character.isalnum():
            return True
        behind = self._background[rows, columns][1:-1, 1:-1]
        if behind.size and np.abs(behind - np.array(colour)).max() < _MIN_CONTRAST:
            return False  # the ink is another text's, such as the label on a bar
        inked_rows = np.flatnonzero(contrasts.max(axis=1) >= _MIN_CONTRAST)
        return bool(np.ptp(inked_rows) + 1 >= _MIN_HEIGHT_SHOWN * len(contrasts))


def _has_own_ink(contrasts: Contrasts) -> bool:
    """Says whether a box has more than a neighbour's ink at its sides, or blur above and below."""
    height, width = contrasts.shape
    if width > 3:
        contrasts = contrasts[:, 1:-1]
    middle = contrasts[1:-1] if height > 2 else contrasts
    return bool(middle.max(initial=0) >= _MIN_CONTRAST or contrasts.max(initial=0) > _MAX_BLUR)
