"""Reads a PDF as one run of pages: its own, and then those of a portfolio's documents."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from PIL import Image

from foveal.errors import RequestError
from foveal.mm import formats, portfolio
from foveal.mm.boxes import PagePart
from foveal.mm.images import ImageReader
from foveal.mm.pdf_pages import PdfPages
from foveal.mm.pdf_text import TextLayer

_MAX_NAME_LENGTH = 100


class _ImageFile(NamedTuple):
    """An image in a portfolio. It is opened for each use, since an open one keeps its pixels."""

    data: bytes
    kind: str
    max_pixels: int

    def count_pages(self) -> int:
        return self._open().count_pages()

    def measure(self, page: int, min_side: int | None) -> tuple[int, int]:
        return self._open().measure(page, min_side)

    def read(self, page: int, min_side: int | None) -> Image.Image:
        return self._open().read(page, min_side)

    def list_parts(self) -> list[PagePart]:
        return [PagePart(number) for number in range(1, self.count_pages() + 1)]

    def read_text(self, page: int) -> TextLayer:
        return TextLayer()

    def _open(self) -> ImageReader:
        return ImageReader(self.data, self.kind, self.max_pixels)


class _Page(NamedTuple):
    reader: PdfPages | _ImageFile
    number: int  # within its own file
    file_name: str | None  # within a portfolio


class PdfReader:
    """Opens a PDF once, for any number of its pages."""

    def __init__(self, data: bytes, max_pixels: int) -> None:
        self._max_pixels = max_pixels
        self._pages: list[_Page] = []
        self.parts: list[PagePart] = []  # a portfolio's documents are numbered on from its cover
        self._unpacked = portfolio.Unpacked()
        self._add_pdf(data, file_name=None, depth=0)

    @property
    def num_unpacked_bytes(self) -> int:
        """The memory that a portfolio's documents take, beside its file."""
        return self._unpacked.num_bytes

    def count_pages(self) -> int:
        return len(self._pages)

    def measure(self, page: int, min_side: int | None) -> tuple[int, int]:
        """Returns the bytes that `read` works in, and the pixels that it returns."""
        reader, number, file_name = self._pages[page - 1]
        with _naming_errors(file_name):
            return reader.measure(number, min_side)

    def read(self, page: int, min_side: int | None) -> Image.Image:
        reader, number, file_name = self._pages[page - 1]
        with _naming_errors(file_name):
            return reader.read(number, min_side)

    def read_text(self, page: int) -> TextLayer:
        reader, number, file_name = self._pages[page - 1]
        with _naming_errors(file_name):
            return reader.read_text(number)

    def _add_pdf(self, data: bytes, file_name: str | None, depth: int) -> None:
        with _naming_errors(file_name):
            reader = PdfPages(data, self._max_pixels)
            files = list(portfolio.unpack(reader.document, data, self._unpacked, depth))
        self._add_pages(reader, file_name)
        for name, content in files:
            self._add_file(content, name, depth + 1)

    def _add_file(self, data: bytes, file_name: str, depth: int) -> None:
        try:
            kind = formats.identify(data, is_document=True)
        except RequestError:
            raise RequestError(
                f"the PDF is a portfolio, and its file {_quoted(file_name)} is neither a PDF nor "
                f"an image. {portfolio.REMEDY}",
                code="invalid_document",
            ) from None
        if kind == "PDF":
            self._add_pdf(data, file_name, depth)
            return
        with _naming_errors(file_name):
            self._add_pages(_ImageFile(data, kind, self._max_pixels), file_name)

    def _add_pages(self, reader: PdfPages | _ImageFile, file_name: str | None) -> None:
        numbers = range(1, reader.count_pages() + 1)
        self._pages += [_Page(reader, number, file_name) for number in numbers]
        last = self.parts[-1].number if self.parts else 0
        self.parts += [PagePart(last + number, box) for number, box in reader.list_parts()]


@contextmanager
def _naming_errors(file_name: str | None) -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        if file_name is None:
            raise
        message = f"in the portfolio's file {_quoted(file_name)}, {error}"
        raise RequestError(message, code=error.code) from None


def _quoted(file_name: str) -> str:
    return repr(file_name[:_MAX_NAME_LENGTH])
