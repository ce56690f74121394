"""Opens a video of any kind. Run as a module, it does so in a process that is allowed to crash."""

import gc
from collections.abc import Callable
from typing import Literal

from PIL import Image

from foveal.mm import formats
from foveal.mm.decode import Pixels, to_array
from foveal.mm.video.animation import AnimationReader
from foveal.mm.video.container import ContainerReader
from foveal.mm.video.frame_list import FrameListReader
from foveal.mm.video.limits import FrameLimits, LargerFramesError
from foveal.protocol.video import VideoFacts
from foveal.utils import memory, process

VideoReader = AnimationReader | ContainerReader | FrameListReader
Task = Literal["open", "decode", "close"]


def open_video(data: bytes, limits: FrameLimits) -> VideoReader:
    if data.startswith(formats.FRAME_LIST_MARK):
        return FrameListReader(data, limits)
    if formats.is_animation(data):
        return AnimationReader(data, formats.identify(data), limits)
    return ContainerReader(data, formats.find_container(data), limits)


class VideoServer:
    """The child's side of a VideoDecoder. It has one video open, and keeps nothing after it."""

    def __init__(self) -> None:
        self._reader: VideoReader | None = None

    def __call__(self, task: Task, *args: object) -> object:
        methods: dict[Task, Callable[..., object]] = {
            "open": self._open,
            "decode": self._decode,
            "close": self._close,
        }
        try:
            return methods[task](*args)
        except LargerFramesError as error:
            return error.with_traceback(None)

    def _open(self, data: bytes, limits: FrameLimits) -> VideoFacts:
        self._reader = open_video(data, limits)
        return self._reader.facts

    def _decode(self, index: int) -> Pixels | None:
        """Returns None if no video is open, because this child has replaced one that died."""
        return to_array(self._reader.read(index)) if self._reader else None

    def _close(self) -> None:
        self._reader = None
        gc.collect()  # PyAV's objects refer to each other
        memory.trim()


if __name__ == "__main__":
    Image.MAX_IMAGE_PIXELS = None  # FrameLimits applies the user's limit instead
    memory.return_freed_memory()
    process.serve(VideoServer())
