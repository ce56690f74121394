"""Decodes videos in child processes, so that a crash or a cancelled request costs only a child."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from queue import Empty, LifoQueue
from typing import TYPE_CHECKING, cast

from foveal.errors import FovealError
from foveal.mm.decode import Pixels
from foveal.mm.video.limits import FrameLimits, LargerFramesError, invalid
from foveal.protocol.chat import MediaFile
from foveal.protocol.video import VideoFacts
from foveal.utils.process import Interruption, ProcessPool

if TYPE_CHECKING:
    from foveal.mm.video.reader import Task

# For 20 frames that a decoder may keep, and for one as RGB in both processes and while resized.
_BYTES_PER_PIXEL = 20 * 3 + 20
_FILE_COPIES = 3  # in the pipe, in the child, and as its index or its frames


class VideoDecoderPool:
    """Lends children, each to one video at a time. A child is a ProcessPool with one caller."""

    def __init__(self, timeout: float = 60) -> None:
        self._timeout = timeout
        self._idle: LifoQueue[ProcessPool] = LifoQueue()
        self._children: list[ProcessPool] = []

    @contextmanager
    def borrow(self) -> Iterator[ProcessPool]:
        try:
            child = self._idle.get_nowait()
        except Empty:
            child = ProcessPool("foveal.mm.video.reader", self._timeout)
            self._children.append(child)
        try:
            yield child
        finally:
            self._idle.put(child)

    def close(self) -> None:
        for child in self._children:
            child.close()


class VideoDecoder:
    """One video, which takes memory only inside `opened`. Every call blocks until it is done.

    A call raises LargerFramesError, instead of going past `num_bytes`.
    """

    _child: ProcessPool

    def __init__(self, pool: VideoDecoderPool, file: MediaFile, limits: FrameLimits) -> None:
        self.num_bytes = _FILE_COPIES * len(file.data) + _BYTES_PER_PIXEL * limits.reserved_pixels
        self._pool = pool
        self._file = file
        self._limits = limits
        self._interruption = Interruption()

    @contextmanager
    def opened(self) -> Iterator[VideoFacts]:
        with self._pool.borrow() as self._child:
            try:
                yield self._open()
            finally:
                self._close()

    def decode(self, index: int) -> Pixels:
        """Returns what a player shows after `index / fps` seconds. Rising indices are fastest."""
        while (pixels := self._call("decode", index)) is None:
            self._open()
        return cast(Pixels, pixels)

    def cancel(self) -> None:
        """Ends the work from another thread, also in the middle of a frame."""
        self._interruption.set()

    def _open(self) -> VideoFacts:
        return cast(VideoFacts, self._call("open", self._file.data, self._limits))

    def _close(self) -> None:
        if self._interruption.is_set:
            self._child.close()
            return
        with suppress(EOFError, FovealError):  # a child that has died holds nothing
            self._child.call("close")

    def _call(self, task: "Task", *args: object) -> object:
        try:
            result = self._child.call(task, *args, interruption=self._interruption)
        except EOFError:
            raise invalid(
                "the video decoder crashed or ran out of time on this file. Save it again as MP4."
            ) from None
        if isinstance(result, LargerFramesError):
            raise result
        return result
