"""Reads single frames of an animated WebP or PNG, with Pillow."""

import io
import struct
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from PIL import Image

from foveal.errors import RequestError, is_out_of_memory
from foveal.mm import formats, hdr
from foveal.mm.colour import as_seen
from foveal.mm.video.limits import FrameLimits, LargerFramesError, damaged
from foveal.mm.video.timeline import Timeline

# As in browsers, a frame with next to no duration is shown for a tenth of a second.
_NO_SECONDS = 0.01
_DEFAULT_SECONDS = 0.1


class AnimationReader:
    """Returns what a browser shows at a time of the first loop."""

    def __init__(self, data: bytes, kind: str, limits: FrameLimits) -> None:
        with _explaining_errors():
            limits.check(*_read_size(data, kind))  # libwebp allocates as it opens a file
            self._image = Image.open(io.BytesIO(data), formats=[kind])
            self._code_points = hdr.find_code_points(self._image, data)
            # A PNG may begin with an image for viewers that cannot animate.
            self._first_frame = 1 if self._image.info.get("default_image") else 0
            durations = np.fromiter(_DURATION_READERS[kind](data), float)
            num_frames = getattr(self._image, "n_frames", 1) - self._first_frame
            if not 0 < num_frames == len(durations):
                raise damaged()
            durations[durations <= _NO_SECONDS] = _DEFAULT_SECONDS
            ends = durations.cumsum().round(6)
            self._timeline = Timeline(np.append(0, ends[:-1]), float(ends[-1]))
        width, height = self.read(0).size
        self.facts = self._timeline.describe(width, height)

    def read(self, index: int) -> Image.Image:
        with _explaining_errors():
            self._image.seek(self._first_frame + self._timeline.find_frame(index))
            return as_seen(self._image, code_points=self._code_points).copy()


def _read_size(data: bytes, kind: str) -> tuple[int, int]:
    if kind == "PNG":
        return int.from_bytes(data[16:20]), int.from_bytes(data[20:24])
    return 1 + int.from_bytes(data[24:27], "little"), 1 + int.from_bytes(data[27:30], "little")


def _read_png_durations(data: bytes) -> Iterator[float]:
    for chunk in formats.png_chunks(data):
        if chunk[4:8] == b"fcTL":
            numerator, denominator = struct.unpack_from(">HH", chunk, 28)
            yield numerator / (denominator or 100)


def _read_webp_durations(data: bytes) -> Iterator[float]:
    offset = 12
    while offset < len(data):
        if data[offset : offset + 4] == b"ANMF":
            yield int.from_bytes(data[offset + 20 : offset + 23], "little") / 1000
        size = int.from_bytes(data[offset + 4 : offset + 8], "little")
        offset += 8 + size + size % 2


# Pillow tells a frame's duration only by decoding it.
_DURATION_READERS = {"PNG": _read_png_durations, "WEBP": _read_webp_durations}


@contextmanager
def _explaining_errors() -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore"):  # Pillow warns of metadata that it skips
            yield
    except (RequestError, LargerFramesError):
        raise
    except Exception as error:  # plug-ins raise anything from SyntaxError to struct.error
        if is_out_of_memory(error):
            raise
        raise damaged() from None
