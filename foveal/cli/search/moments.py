"""Chooses the frames of a video that are worth a vector each."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from foveal.mm.decode import Pixels
from foveal.mm.video.limits import FrameLimits
from foveal.mm.video.pool import VideoDecoder, VideoDecoderPool
from foveal.protocol.chat import MediaFile
from foveal.protocol.video import VideoFacts

_SAMPLE_SECONDS = 1
_LONGEST_GAP_SECONDS = 10  # between the moments of a picture that keeps moving
# Frames are compared as small images, by the fraction of their pixels that differ.
_SKETCH_SIZE = (320, 320)
_VISIBLE_DIFFERENCE = 24  # of 255
_NEW_SCENE = 0.5
_NOISE = 0.0003


class Moment(NamedTuple):
    time: float
    pixels: Pixels


class _Sample(NamedTuple):
    moment: Moment
    sketch: NDArray[np.int16]

    def change_since(self, other: "_Sample") -> float:
        differences = np.abs(self.sketch - other.sketch).max(-1)
        return float((differences > _VISIBLE_DIFFERENCE).mean())


class VideoScanner:
    """Reads videos in child processes. Every call blocks."""

    def __init__(self, max_pixels: int) -> None:
        self._limits = FrameLimits(max_pixels, reserved_pixels=max_pixels)
        self._decoders = VideoDecoderPool()

    def find_moments(self, file: MediaFile) -> Iterator[Moment]:
        """Looks at a frame each second and at the last, and yields those that show something new.

        Those are a new scene, a picture that has changed and come to rest, as a slide does, and a
        moving one every ten seconds and at the end.
        """
        with self._open(file) as (video, facts):
            samples = _take_samples(video, facts)
            kept = previous = next(samples)
            yield kept.moment
            for sample in samples:
                change = sample.change_since(kept)
                is_at_rest = sample.change_since(previous) <= _NOISE
                is_due = sample.moment.time - kept.moment.time >= _LONGEST_GAP_SECONDS
                if change > _NEW_SCENE or (change > _NOISE and (is_at_rest or is_due)):
                    appeared_earlier = is_at_rest and previous is not kept
                    kept = previous if appeared_earlier else sample
                    yield kept.moment
                previous = sample
            if previous.change_since(kept) > _NOISE:
                yield previous.moment

    def read_frame(self, file: MediaFile, time: float) -> Pixels:
        with self._open(file) as (video, facts):
            return video.decode(min(round(time * facts.fps), facts.num_frames - 1))

    def close(self) -> None:
        self._decoders.close()

    @contextmanager
    def _open(self, file: MediaFile) -> Iterator[tuple[VideoDecoder, VideoFacts]]:
        video = VideoDecoder(self._decoders, file, self._limits)
        with video.opened() as facts:
            yield video, facts


def _take_samples(video: VideoDecoder, facts: VideoFacts) -> Iterator[_Sample]:
    step = max(1, round(facts.fps * _SAMPLE_SECONDS))
    last = facts.num_frames - 1
    for index in [*range(0, last, step), last]:
        pixels = video.decode(index)
        sketch = Image.fromarray(pixels).resize(_SKETCH_SIZE, Image.Resampling.BOX)
        yield _Sample(Moment(round(index / facts.fps, 3), pixels), np.asarray(sketch, np.int16))
