"""Decodes image files. Run as a module, it does so in a process that is allowed to crash."""

import gc
import signal
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from foveal.mm import formats
from foveal.mm.images import ImageReader
from foveal.mm.pdf import PdfReader
from foveal.mm.pdf_pages import decrypt
from foveal.mm.pdf_text import TextLayer
from foveal.utils import memory, process
from foveal.utils.lru import LruCache

Pixels = NDArray[np.uint8]  # [height, width, 3]
Task = Literal["count", "parts", "measure", "decode", "text", "decrypt"]
Reader = ImageReader | PdfReader

_MAX_OPEN_BYTES = 256 << 20
_MAX_IDLE_SECONDS = 5  # after which open documents are closed
_READER_BYTES = 16 << 20  # that a reader may keep beside its file, such as fonts or a TIFF's page
_STRIP_PIXELS = 1 << 20


def decode(data: bytes, max_pixels: int, page: int | None = None) -> Image.Image:
    """Returns the first frame, or a document's `page`, as a person sees it."""
    return open_file(data, max_pixels, page is not None).read(page or 1, None)


def open_file(data: bytes, max_pixels: int, is_document: bool) -> Reader:
    kind = formats.identify(data, is_document)
    return PdfReader(data, max_pixels) if kind == "PDF" else ImageReader(data, kind, max_pixels)


@dataclass(frozen=True)
class _OpenDocument:
    reader: Reader
    nbytes: int


class Decoder:
    """The child's side of a DecoderPool. It keeps recent documents open between their pages."""

    def __init__(self) -> None:
        self._documents: LruCache[_OpenDocument] = LruCache(_MAX_OPEN_BYTES)
        signal.signal(signal.SIGALRM, self._close_documents)

    def __call__(self, *args: Any) -> Any:
        signal.alarm(0)
        try:
            return self._answer(*args)
        finally:
            signal.alarm(_MAX_IDLE_SECONDS)

    def _close_documents(self, *_: object) -> None:
        self._documents = LruCache(_MAX_OPEN_BYTES)
        gc.collect()  # pdfium's objects refer to each other

    def _answer(
        self, task: Task, digest: bytes | None, data: bytes | None, max_pixels: int, *args: Any
    ) -> Any:
        """Runs a task on a file. Returns None if the file is not open and its `data` is needed.

        Only a document has a `digest`, by which it is kept open.
        """
        if task == "decrypt":
            assert data
            return decrypt(data, *args)
        if digest and digest in self._documents:
            reader = self._documents[digest].reader
        elif data is None:
            return None
        else:
            reader = open_file(data, max_pixels, is_document=bool(digest))
            if digest:
                self._keep_open(digest, reader, len(data))
        match task:
            case "count":
                return reader.count_pages()
            case "parts":
                assert isinstance(reader, PdfReader)
                return reader.parts
            case "measure":
                return reader.measure(*args)
            case "text":
                return reader.read_text(*args) if isinstance(reader, PdfReader) else TextLayer()
            case "decode":
                return self._decode(reader, digest, *args)

    def _keep_open(self, digest: bytes, reader: Reader, file_bytes: int) -> None:
        num_bytes = file_bytes + _READER_BYTES
        if isinstance(reader, PdfReader):
            num_bytes += reader.num_unpacked_bytes
        self._documents.put(digest, _OpenDocument(reader, num_bytes))
        self._documents.trim(keep={digest})

    def _decode(
        self, reader: Reader, digest: bytes | None, page: int, min_side: int | None
    ) -> Pixels:
        if digest and isinstance(reader, ImageReader):  # an open TIFF
            working_bytes, _ = reader.measure(page, min_side)
            if working_bytes > 8 * _READER_BYTES:
                self._documents.discard(digest)  # Pillow would keep this large page
        return to_array(reader.read(page, min_side))


def to_array(image: Image.Image) -> Pixels:
    """Copies in strips, because `np.array` would make three copies of the whole image."""
    pixels = np.empty((image.height, image.width, 3), np.uint8)
    step = max(1, _STRIP_PIXELS // image.width)
    for top in range(0, image.height, step):
        strip = image.crop((0, top, image.width, min(top + step, image.height)))
        pixels[top : top + step] = np.asarray(strip)
    return pixels


if __name__ == "__main__":
    Image.MAX_IMAGE_PIXELS = None  # check_size applies the user's limit instead
    memory.return_freed_memory()
    process.serve(Decoder())
