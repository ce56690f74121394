"""Packs the images of vLLM's `data:video/jpeg;base64,A,B,...` into one file, and reads them."""

import io
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from PIL import Image

from foveal.config.video_options import MAX_SAMPLED_FRAMES
from foveal.errors import RequestError
from foveal.mm import formats
from foveal.mm.images import ImageReader
from foveal.mm.video.fitting import fit
from foveal.mm.video.limits import FrameLimits, LargerFramesError, damaged, invalid
from foveal.protocol.video import VideoFacts

_LENGTH_BYTES = 8
_DEFAULT_FPS = 1  # as in vLLM


def pack(frames: Iterable[bytes]) -> bytes:
    """Returns a file that has each frame after its length."""
    packed = io.BytesIO()
    packed.write(formats.FRAME_LIST_MARK)
    for frame in frames:
        packed.write(len(frame).to_bytes(_LENGTH_BYTES))
        packed.write(frame)
    return packed.getvalue()


def check_count(num_frames: int) -> None:
    if num_frames > MAX_SAMPLED_FRAMES:
        raise invalid(f"the list is past the limit of {MAX_SAMPLED_FRAMES:,} frames. Send fewer.")


class FrameListReader:
    """Reads each frame as an image. Frames take the size of the first."""

    def __init__(self, data: bytes, limits: FrameLimits) -> None:
        self._limits = limits
        self._frames = _unpack(data)
        width, height = self._decode(0).size
        self.facts = VideoFacts(width, height, len(self._frames), _DEFAULT_FPS, is_frame_list=True)

    def read(self, index: int) -> Image.Image:
        return fit(self._decode(index), (self.facts.width, self.facts.height))

    def _decode(self, index: int) -> Image.Image:
        data = self._frames[index]
        with _naming_frame(index):
            reader = ImageReader(data, formats.identify(data), self._limits.max_pixels)
            _, num_pixels = reader.measure(1, None)
            if num_pixels > self._limits.reserved_pixels:
                raise LargerFramesError(num_pixels)
            return reader.read(1, None)


def _unpack(data: bytes) -> list[bytes]:
    frames: list[bytes] = []
    offset = len(formats.FRAME_LIST_MARK)
    while offset < len(data):
        start = offset + _LENGTH_BYTES
        offset = start + int.from_bytes(data[offset:start])
        frames.append(data[start:offset])
        check_count(len(frames))
    if not frames or offset > len(data):
        raise damaged()
    return frames


@contextmanager
def _naming_frame(index: int) -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        raise RequestError(f"in frame {index + 1}, {error}", code=error.code) from None
