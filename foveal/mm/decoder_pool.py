"""Decodes images in child processes, so that a crash in a native library costs one request."""

from typing import Any, cast

from foveal.errors import RequestError
from foveal.mm import formats
from foveal.mm.boxes import PagePart
from foveal.mm.decode import Pixels, Task
from foveal.mm.pdf_text import TextLayer
from foveal.protocol.chat import MediaFile
from foveal.utils.process import ProcessPool

_DOCUMENT_KINDS = ("PDF", "TIFF")
_BYTES_PER_PIXEL = 12  # for a decoded image's array in both processes, and for resizing it


class DecoderPool:
    """Runs each call in a child process, and blocks until it is done."""

    def __init__(self, max_pixels: int, timeout: float = 60) -> None:
        self._max_pixels = max_pixels
        self._pool = ProcessPool("foveal.mm.decode", timeout)

    def warm(self) -> None:
        self._pool.warm()

    def decode(
        self, file: MediaFile, page: int | None = None, min_side: int | None = None
    ) -> Pixels:
        """Returns the pixels of an image or a page. A huge one may be reduced to `min_side`."""
        pixels = self._call("decode", file, page or 1, min_side, is_document=page is not None)
        return cast(Pixels, pixels)

    def estimate_bytes(self, file: MediaFile, page: int | None, min_side: int | None) -> int:
        """Returns the peak memory of decoding and preprocessing, judged from the file's headers."""
        working_bytes, num_pixels = self._call(
            "measure", file, page or 1, min_side, is_document=page is not None
        )
        file_bytes = len(file.data) if page is None else 0  # a document is open already
        return int(file_bytes + working_bytes + _BYTES_PER_PIXEL * num_pixels)

    def count_pages(self, file: MediaFile) -> int:
        if formats.identify(file.data, is_document=True) not in _DOCUMENT_KINDS:
            return 1
        return int(self._call("count", file, is_document=True))

    def list_parts(self, file: MediaFile) -> list[PagePart]:
        """Returns what each of the images that `count_pages` counts shows of a document."""
        if formats.identify(file.data, is_document=True) == "PDF":
            return list(self._call("parts", file, is_document=True))
        return [PagePart(number) for number in range(1, self.count_pages(file) + 1)]

    def read_text(self, file: MediaFile, page: int | None) -> TextLayer:
        """Returns a page's text layer, which only a PDF has."""
        if not page:
            return TextLayer()
        return cast(TextLayer, self._call("text", file, page, is_document=True))

    def decrypt(self, file: MediaFile, password: str) -> MediaFile:
        """Returns a PDF without its password, under its own digest, as no two copies are alike."""
        return MediaFile(self._call("decrypt", file, password, is_document=True), file.digest)

    def close(self) -> None:
        self._pool.close()

    def _send(self, task: Task, file: MediaFile, digest: bytes | None, *args: object) -> Any:
        """Sends a file that has a `digest` only to a child that does not have it open."""
        result = self._pool.call(task, digest, None, self._max_pixels, *args) if digest else None
        if result is None:
            result = self._pool.call(task, digest, file.data, self._max_pixels, *args)
        return result

    def _call(self, task: Task, file: MediaFile, *args: object, is_document: bool) -> Any:
        kind = formats.identify(file.data, is_document)
        stays_open = is_document and kind in _DOCUMENT_KINDS and task != "decrypt"
        digest = file.digest if stays_open else None
        try:
            return self._send(task, file, digest, *args)
        except EOFError:
            remedy = "Save it again" if kind == "PDF" else "Save it again as PNG or JPEG"
            raise RequestError(
                f"the {kind} decoder crashed or ran out of time on this file. {remedy}.",
                code="invalid_image",
            ) from None
