"""Presents frames that come at any times as a video of a constant rate, as samplers expect."""

import numpy as np
from numpy.typing import NDArray

from foveal.mm.video.limits import MAX_FRAMES, MAX_SECONDS, too_long
from foveal.protocol.video import VideoFacts

Seconds = NDArray[np.float64]

_UNEVEN_FPS = 30.0  # the least rate at which uneven frames are presented
_JITTER_SECONDS = 0.02  # by which a frame may be late and still count as on time
_END_SLACK_SECONDS = 0.5  # by which an even video's length may differ from that of its frames
_HELD_SECONDS = 0.5  # from which a frame is a screen that a viewer would take in
_LONE_FRAME_SECONDS = 1.0  # a video's only frame counts as held if it lasts far longer


class Timeline:
    """Says which frame a player shows after `index / fps` seconds.

    Even frames are presented as they are. Uneven ones are repeated for as long as they are shown.
    """

    def __init__(self, starts: Seconds, seconds: float, stated_fps: float | None = None) -> None:
        """`starts` are the times of the frames, rising from 0, and `seconds` is the length."""
        if len(starts) > MAX_FRAMES or seconds > MAX_SECONDS:
            raise too_long()
        self._starts = starts
        self.fps = _average_fps(starts, seconds, stated_fps)
        self.num_frames = len(starts)
        self._jitter = min(_JITTER_SECONDS, 0.5 / self.fps)

        drift = np.abs(starts - np.arange(len(starts)) / self.fps).max()
        excess = abs(seconds - len(starts) / self.fps)
        self.is_even = bool(drift <= self._jitter and excess <= _END_SLACK_SECONDS)
        if not self.is_even:
            self.fps = max(_UNEVEN_FPS, len(starts) / seconds)
            self.num_frames = round(seconds * self.fps)

    def find_frame(self, index: int) -> int:
        """Returns the frame's place in `starts`."""
        if self.is_even:
            return min(index, self.num_frames - 1)
        return int(np.searchsorted(self._starts, index / self.fps + self._slack, "right")) - 1

    def find_held_frames(self) -> tuple[range, ...]:
        """Returns the indices at which each uneven frame that lasts long is shown."""
        if self.is_even:
            return ()
        firsts = np.ceil((self._starts - self._slack) * self.fps).astype(np.int64).clip(0)
        stops = np.append(firsts[1:], self.num_frames)
        is_held = stops - firsts >= _HELD_SECONDS * self.fps
        return tuple(map(range, firsts[is_held].tolist(), stops[is_held].tolist()))

    def describe(self, width: int, height: int) -> VideoFacts:
        held_frames = self.find_held_frames()
        return VideoFacts(width, height, self.num_frames, self.fps, held_frames=held_frames)

    @property
    def _slack(self) -> float:
        return min(self._jitter, 0.5 / self.fps)


def _average_fps(starts: Seconds, seconds: float, stated_fps: float | None) -> float:
    """Prefers the stated rate, which is exact where time stamps are rounded, but may be untrue."""
    num_gaps = len(starts) - 1
    if not num_gaps:
        return 1 / min(seconds, _LONE_FRAME_SECONDS)
    if stated_fps and abs(starts[-1] - num_gaps / stated_fps) <= _JITTER_SECONDS:
        return stated_fps
    return num_gaps / float(starts[-1])
