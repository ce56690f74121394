"""Reads single frames of a video with PyAV, by seeking to them."""

import io
from array import array
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from PIL import Image

from foveal.errors import RequestError, is_out_of_memory
from foveal.mm import formats, hdr
from foveal.mm.images import check_size
from foveal.protocol.video import VideoFacts

MAX_FRAMES = 2_000_000
MAX_SECONDS = 24 * 3600
_MAX_MISSING_SECONDS = 1  # between the last packet and the length that the header states
_JITTER_SECONDS = 0.02  # by which a frame may be late and still count as on time
_BUFFERED_FRAMES = 20  # that a decoder may keep for reference
_DAMAGED = "the video is truncated or damaged. Send the whole file, or save it again."


class VideoReader:
    """Page n is what a player shows after (n - 1) / fps seconds, however uneven the frames are."""

    def __init__(self, data: bytes, max_pixels: int) -> None:
        import av

        self._max_pixels = max_pixels
        with _explaining_errors():
            # With its format named and no protocol allowed, FFmpeg can open nothing but this data.
            self._container = av.open(
                io.BytesIO(data),
                "r",
                format=formats.find_container(data),
                container_options={"protocol_whitelist": "none"},
            )
            covers = av.stream.Disposition.attached_pic
            streams = [s for s in self._container.streams.video if not s.disposition & covers]
            if not (streams and streams[0].codec_context):
                raise _invalid("the file has no video that can be decoded. Send H.264 in MP4.")
            self._stream: Any = streams[0]
            check_size((self._stream.width, self._stream.height), max_pixels)
            self.facts = self._survey()

    def count_pages(self) -> int:
        return self.facts.num_frames

    def measure(self, page: int, min_side: int | None) -> tuple[int, int]:
        num_pixels = self.facts.width * self.facts.height
        return 3 * _BUFFERED_FRAMES * num_pixels, num_pixels

    def read(self, page: int, min_side: int | None) -> Image.Image:
        seconds = (page - 1) / self.facts.fps + min(_JITTER_SECONDS, 0.5 / self.facts.fps)
        ticks = self._stamps[0] + int(seconds / self._stream.time_base)
        index = np.searchsorted(self._stamps, ticks, "right") - 1
        with _explaining_errors():
            image = self._as_seen(self._find(int(self._stamps[index])))
        return image.resize((self.facts.width, self.facts.height))  # a stream may change its size

    def _survey(self) -> VideoFacts:
        """Reads every packet's time, which needs no decoding and finds a file that was cut."""
        stream, stamps, keys, count, end = self._stream, array("q"), array("q"), 0, 0.0
        for packet in self._container.demux():
            stamp = packet.dts if packet.pts is None else packet.pts
            if not packet.size or stamp is None:
                continue
            end = max(end, float((stamp + (packet.duration or 0)) * packet.time_base))
            if packet.stream.index != stream.index:
                continue
            if (count := count + 1) > MAX_FRAMES or packet.is_corrupt:
                raise _invalid(_DAMAGED) if packet.is_corrupt else _too_long()
            keys.extend([stamp] * packet.is_keyframe)
            stamps.extend([stamp] * (not packet.is_discard))
        stated = (self._container.duration or 0) / 1e6
        if not stamps or end < stated - min(_MAX_MISSING_SECONDS, 0.2 * stated):
            raise _invalid(_DAMAGED)
        self._stamps, self._keys = np.unique(stamps), np.sort(keys)
        self._frame: Any = None
        self._later_frames: Iterator[Any] = iter(())
        seconds = float(int(self._stamps[-1] - self._stamps[0]) * stream.time_base)
        if seconds > MAX_SECONDS:
            raise _too_long()
        # The stated rate is exact where time stamps are rounded, but may be untrue.
        fps, num_gaps = float(stream.average_rate or 1), len(self._stamps) - 1
        if abs(fps * seconds - num_gaps) > 0.5:
            fps = num_gaps / seconds
        size = self._as_seen(self._find(int(self._stamps[0]))).size
        return VideoFacts(*size, len(self._stamps), fps)

    def _find(self, stamp: int) -> Any:
        """Decodes on from the last frame, unless a key frame lies between or it is too late."""
        index = np.searchsorted(self._keys, stamp, "right")
        key = int(self._keys[index - 1]) if index else stamp
        if not (self._frame and key <= self._frame.pts <= stamp):
            self._seek(key)
            if not (self._frame and self._frame.pts <= stamp):  # some containers seek roughly
                self._seek(int(self._stamps[0]) - int(5 / self._stream.time_base))
        while self._frame and self._frame.pts < stamp:
            if (frame := next(self._later_frames, None)) is None:
                break
            self._frame = frame
        if not self._frame or self._frame.is_corrupt:
            raise _invalid(_DAMAGED)
        return self._frame

    def _seek(self, stamp: int) -> None:
        self._container.seek(max(0, stamp), stream=self._stream)
        self._later_frames = self._decode()
        self._frame = next(self._later_frames, None)

    def _decode(self) -> Iterator[Any]:
        for frame in self._container.decode(self._stream):
            frame.pts = frame.dts if frame.pts is None else frame.pts
            if frame.pts is not None:
                yield frame

    def _as_seen(self, frame: Any) -> Image.Image:
        width = round(frame.width * (self._stream.sample_aspect_ratio or 1))
        check_size((width, frame.height), self._max_pixels)
        image: Image.Image = hdr.to_srgb(frame.to_image(), frame.color_primaries, frame.color_trc)
        image = image.resize((width, frame.height))
        return image.rotate(90 * round(frame.rotation / 90), expand=True)


def _invalid(message: str) -> RequestError:
    return RequestError(message, code="invalid_video")


def _too_long() -> RequestError:
    return _invalid(
        f"the video is past the limit of {MAX_FRAMES:,} frames or {MAX_SECONDS // 3600} hours. "
        "Send a part of it."
    )


@contextmanager
def _explaining_errors() -> Iterator[None]:
    import av

    try:
        yield
    except (av.FFmpegError, OSError) as error:
        if is_out_of_memory(error):
            raise
        raise _invalid(_DAMAGED) from None
