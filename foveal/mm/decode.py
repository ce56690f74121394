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
from foveal.utils import memory, process
from foveal.utils.lru import LruCache

Pixels = NDArray[np.uint8]  # [height, width, 3]
Task = Literal["count", "measure", "decode", "text"]
Reader = ImageReader | PdfReader

_MAX_OPEN_BYTES = 256 << 20
_MAX_IDLE_SECONDS = 5  # after which open documents are closed
_READER_BYTES = 16 << 20  # that a reader may keep beside its file, such as fonts or a TIFF's page
_STRIP_PIXELS = 1 << 20


def decode(data: bytes, max_pixels: int, page: int | None = None) -> Image.Image:
    """Returns the first frame, or a document's `page`, as a person sees it."""
    return open_file(data, max_pixels, page is not None).read(page or 1, None)


def open_file(data: bytes, max_pixels: int, is_document: bool) -> ImageReader | PdfReader:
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
        """A document has a `digest`. Returns None if it is not open and its `data` is needed."""
        if digest and digest in self._documents:
            reader = self._documents[digest].reader
        elif data is None:
            return None
        else:
            reader = open_file(data, max_pixels, is_document=bool(digest))
            if digest:
                num_bytes = len(data) + _READER_BYTES
                if isinstance(reader, PdfReader):
                    num_bytes += reader.num_unpacked_bytes
                self._documents.put(digest, _OpenDocument(reader, num_bytes))
                self._documents.trim(keep={digest})
        if task == "text":
            return reader.read_text(*args) if isinstance(reader, PdfReader) else ""
        if task != "decode":
            return reader.count_pages() if task == "count" else reader.measure(*args)
        is_open_tiff = digest and isinstance(reader, ImageReader)
        if is_open_tiff and reader.measure(*args)[0] > 8 * _READER_BYTES:
            self._documents.discard(digest)  # Pillow would keep this large page
        return to_array(reader.read(*args))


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
