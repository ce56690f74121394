"""The limits on a video's length and frames, and the errors for one that cannot be read."""

from dataclasses import dataclass

from foveal.errors import RequestError
from foveal.mm.images import check_size

MAX_FRAMES = 2_000_000
MAX_SECONDS = 24 * 3600


class LargerFramesError(Exception):
    """A video's frames have more pixels than memory was reserved for."""

    def __init__(self, num_pixels: int) -> None:
        super().__init__(num_pixels)
        self.num_pixels = num_pixels


@dataclass(frozen=True)
class FrameLimits:
    max_pixels: int  # the server's limit
    reserved_pixels: int  # in a frame, that memory has been reserved for

    def check(self, width: int, height: int) -> None:
        check_size((width, height), self.max_pixels)
        if width * height > self.reserved_pixels:
            raise LargerFramesError(width * height)


def invalid(message: str) -> RequestError:
    return RequestError(message, code="invalid_video")


def damaged() -> RequestError:
    return invalid("the video is truncated or damaged. Send the whole file, or save it again.")


def too_long() -> RequestError:
    return invalid(
        f"the video is past the limit of {MAX_FRAMES:,} frames or {MAX_SECONDS // 3600} hours. "
        "Send a part of it."
    )
