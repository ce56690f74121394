"""Lets Pillow open JPEG XL. The size is read here, so that it is checked before any decoding."""

from typing import Any

import numpy as np
from PIL import Image, ImageFile

_RATIOS = ((1, 1), (12, 10), (4, 3), (3, 2), (16, 9), (5, 4), (2, 1))


class JpegXlImage(ImageFile.ImageFile):
    format = "JXL"

    def _open(self) -> None:
        assert self.fp
        self._data = self.fp.read()
        self._size, self._mode = _read_size(_find_codestream(self._data)), "RGBA"

    def load(self) -> Any:
        from imagecodecs import jpegxl_decode

        if self._data:
            samples = jpegxl_decode(self._data, index=0, numthreads=1)  # which turns it upright
            if samples.dtype != np.uint8:
                top = 65535 if samples.dtype == np.uint16 else 1
                samples = (samples * np.float32(255 / top)).clip(0, 255).round().astype(np.uint8)
            image = Image.fromarray(samples)
            self.im, self._size, self._mode, self._data = image.im, image.size, image.mode, b""
        return Image.Image.load(self)


def register() -> None:
    Image.register_open("JXL", JpegXlImage)


def _find_codestream(data: bytes) -> bytes:
    at = 0
    while data[at : at + 2] != b"\xff\x0a":
        size, name, header = int.from_bytes(data[at : at + 4]), data[at + 4 : at + 8], 8
        if size == 1:
            size, header = int.from_bytes(data[at + 8 : at + 16]), 16
        if name in (b"jxlc", b"jxlp"):
            at += header + 4 * (name == b"jxlp")
            break
        if size < 8 or at >= len(data):
            raise SyntaxError("no codestream")
        at += size
    return data[at + 2 : at + 12]


def _read_size(header: bytes) -> tuple[int, int]:
    """Reads the SizeHeader of ISO/IEC 18181-1."""
    bits = int.from_bytes(header, "little")

    def take(count: int) -> int:
        nonlocal bits
        bits, value = divmod(bits, 1 << count)
        return value

    def side(is_small: int) -> int:
        return 8 * (take(5) + 1) if is_small else take((9, 13, 18, 30)[take(2)]) + 1

    height = side(is_small := take(1))
    if not (ratio := take(3)):
        return side(is_small), height
    across, down = _RATIOS[ratio - 1]
    return height * across // down, height
