"""Reads single frames of a video in a container, such as MP4, with PyAV."""

from collections.abc import Iterator
from contextlib import contextmanager

import av
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from foveal.errors import is_out_of_memory
from foveal.mm.video import pixels
from foveal.mm.video.demuxer import Demuxer, check_headers
from foveal.mm.video.fitting import fit
from foveal.mm.video.limits import FrameLimits, damaged
from foveal.mm.video.packets import PacketIndex, index_packets
from foveal.mm.video.timeline import Seconds, Timeline

_LONE_FRAME_SECONDS = 0.1  # for a video's only frame, if the file does not say
_ROUNDING_SECONDS = 0.002  # Matroska and FLV count milliseconds


class ContainerReader:
    """Returns what a player shows at a time. Reading in order decodes no packet twice."""

    def __init__(self, data: bytes, container: str, limits: FrameLimits) -> None:
        self._data = data
        self._container = container
        self._limits = limits
        with _explaining_errors():
            check_headers(data, container, limits)
            self._demuxer = Demuxer(data, container, limits)
            self._index = index_packets(self._demuxer, data, container)
            self._keys = np.flatnonzero(self._index.is_key)
            self._num_spare_keys = 0  # before a frame's own, that decoding has to begin at
            self._segment = range(0)  # that is being decoded
            self._frame: av.VideoFrame | None = None
            self._next_frame: av.VideoFrame | None = None
            self._later_frames: Iterator[av.VideoFrame] = iter(())
            self._rewind()
            self._join_segments()

    def read(self, index: int) -> Image.Image:
        packet_number = int(self._shown_packets[self._timeline.find_frame(index)])
        with _explaining_errors():
            image = self._to_image(self._find(packet_number))
        return fit(image, (self.facts.width, self.facts.height))

    def _join_segments(self) -> None:
        """Lays the segments end to end, each from the first of its frames that can be decoded."""
        index = self._index
        packet_numbers = []
        starts: list[Seconds] = []
        seconds = 0.0
        for segment in index.segments:
            first_frame = self._begin(segment.start, segment)
            if first_frame is None:
                if index.is_key[segment.start : segment.stop].any():
                    raise damaged()
                continue
            if not starts:
                self._orientation = pixels.find_orientation(first_frame)
                width, height = self._to_image(first_frame).size
            origin = self._start_of(first_frame)
            numbers = _in_shown_order(index, segment, origin)
            packet_numbers.append(numbers)
            starts.append(seconds + (index.starts[numbers] - origin))
            seconds += _find_end(index, numbers) - origin
        if not starts:
            raise damaged()

        self._shown_packets = np.concatenate(packet_numbers)
        self._timeline = self._make_timeline(np.concatenate(starts), seconds, origin)
        self.facts = self._timeline.describe(width, height)

    def _make_timeline(self, starts: Seconds, seconds: float, origin: float) -> Timeline:
        timeline = Timeline(starts, seconds, float(self._demuxer.stream.average_rate or 0))
        file_seconds = (self._index.file_end or origin) - origin
        # A recording that holds frames also holds its last one, while the sound goes on.
        if file_seconds > seconds and timeline.find_held_frames():
            return Timeline(starts, file_seconds)
        return timeline

    def _find(self, packet_number: int) -> av.VideoFrame:
        """Returns a packet's frame, or the one before it if the packet gives none."""
        seconds = self._index.starts[packet_number]
        frame = self._frame
        if not (
            frame
            and packet_number in self._segment
            and self._start_of(frame) <= seconds
            and self._find_key(packet_number, self._segment) <= self._demuxer.num_packets_read
        ):
            frame = self._begin_before(packet_number)
        while self._start_of(frame) < seconds:
            self._next_frame = self._next_frame or next(self._later_frames, None)
            if not self._next_frame or self._start_of(self._next_frame) > seconds:
                break
            frame = self._next_frame
            self._frame = frame
            self._next_frame = None
        if frame.is_corrupt:
            raise damaged()
        return frame

    def _begin_before(self, packet_number: int) -> av.VideoFrame:
        """Begins to decode at the last key frame from which a packet's frame can be reached."""
        segment = next(s for s in self._index.segments if packet_number in s)
        while True:
            key = self._find_key(packet_number, segment)
            frame = self._begin(key, segment)
            if frame and self._start_of(frame) <= self._index.starts[packet_number]:
                return frame
            if key == segment.start:
                raise damaged()
            # In some streams, a key frame only begins to refresh the picture.
            self._num_spare_keys = 2 * self._num_spare_keys + 1

    def _find_key(self, packet_number: int, segment: range) -> int:
        """Returns the packet that decoding begins at."""
        place = int(np.searchsorted(self._keys, packet_number, "right")) - 1
        starts = self._index.starts
        if place >= 0 and starts[self._keys[place]] > starts[packet_number]:
            place -= 1  # a frame shown before its key frame refers to the group before
        place -= self._num_spare_keys
        return max(segment.start, int(self._keys[place])) if place >= 0 else segment.start

    def _begin(self, packet_number: int, segment: range) -> av.VideoFrame | None:
        """Begins to decode at a packet, and returns the first frame."""
        self._frame = None
        self._next_frame = None
        self._later_frames = iter(())
        if packet_number < self._demuxer.num_packets_read:
            self._rewind()
        self._segment = segment
        self._later_frames = self._demuxer.decode(packet_number, segment.stop)
        if self._index.is_ordered_by_decoder:
            self._later_frames = _numbered_in_order(self._later_frames, segment)
        self._frame = next(self._later_frames, None)
        return self._frame

    def _rewind(self) -> None:
        self._demuxer.close()
        self._demuxer = Demuxer(self._data, self._container, self._limits)

    def _start_of(self, frame: av.VideoFrame) -> float:
        return float(self._index.starts[frame.pts])

    def _to_image(self, frame: av.VideoFrame) -> Image.Image:
        width = max(1, round(frame.width * self._demuxer.pixel_aspect))
        self._limits.check(max(width, frame.width), frame.height)
        return pixels.to_image(frame, width, self._orientation)


def _numbered_in_order(frames: Iterator[av.VideoFrame], segment: range) -> Iterator[av.VideoFrame]:
    """Gives each frame after the first the next packet's number, and so its time."""
    number = None
    for frame in frames:
        if number is not None:
            frame.pts = min(number + 1, segment.stop - 1)
        number = frame.pts
        yield frame


def _in_shown_order(index: PacketIndex, segment: range, origin: float) -> NDArray[np.int64]:
    """Returns the numbers of a segment's packets that are shown from `origin` on."""
    numbers = np.arange(segment.start, segment.stop)
    numbers = numbers[index.is_shown[numbers] & (index.starts[numbers] >= origin)]
    if not len(numbers):
        raise damaged()
    _, places = np.unique(index.starts[numbers], return_index=True)
    return numbers[places]


def _find_end(index: PacketIndex, numbers: NDArray[np.int64]) -> float:
    """Returns when the last of these frames ends.

    A header is believed first, since packets' durations are wrong where frames are reordered.
    """
    starts = index.starts[numbers]
    if index.video_end and index.video_end > starts[-1] + _ROUNDING_SECONDS:
        return index.video_end
    duration = index.durations[numbers[-1]]
    if duration <= 0:
        duration = np.median(np.diff(starts)) if len(starts) > 1 else _LONE_FRAME_SECONDS
    return float(starts[-1] + duration)


@contextmanager
def _explaining_errors() -> Iterator[None]:
    try:
        yield
    except (av.FFmpegError, OSError) as error:
        if is_out_of_memory(error):
            raise
        raise damaged() from None
