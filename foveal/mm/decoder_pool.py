"""Decodes images in child processes, so that a crash in a native library costs one request."""

from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from foveal.errors import RequestError
from foveal.mm import formats
from foveal.utils.process import ProcessPool

Pixels = NDArray[np.uint8]  # [height, width, 3]


class DecoderPool:
    """Runs each call in a child process, and blocks until it is done."""

    def __init__(self, max_pixels: int, timeout: float = 60) -> None:
        self._max_pixels = max_pixels
        self._pool = ProcessPool("foveal.mm.decode", timeout)

    def warm(self) -> None:
        self._pool.warm()

    def decode(self, data: bytes, page: int | None = None) -> Pixels:
        """Returns an image's pixels, or with `page`, those of that page of a document."""
        kind = formats.identify(data, is_document=page is not None)
        return cast(Pixels, self._call(kind, "decode", data, self._max_pixels, page))

    def count_pages(self, data: bytes) -> int:
        kind = formats.identify(data, is_document=True)
        return int(self._call(kind, "count", data, kind)) if kind in ("PDF", "TIFF") else 1

    def close(self) -> None:
        self._pool.close()

    def _call(self, kind: str, *args: Any) -> Any:
        try:
            return self._pool.call(*args)
        except EOFError:
            remedy = "Save it again" + " as PNG or JPEG" * (kind != "PDF")
            raise RequestError(
                f"the {kind} decoder crashed or ran out of time on this file. {remedy}.",
                code="invalid_image",
            ) from None
