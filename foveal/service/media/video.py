"""Loads a video as clips of its sampled frames, with the text that the model wants between them."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, TypeVar

from foveal.mm.video.limits import FrameLimits, LargerFramesError
from foveal.mm.video.pool import VideoDecoder, VideoDecoderPool
from foveal.protocol.chat import MediaFile, MediaPart
from foveal.protocol.video import Clip, VideoFacts
from foveal.service.media.loader import (
    Count,
    CountedImage,
    ImageCache,
    Item,
    MediaLoader,
    MediaOptions,
    thumbnail,
)
from foveal.service.trace import Trace
from foveal.service.workers import WorkerPool

if TYPE_CHECKING:
    from foveal.processors.base import VisionFamily

Result = TypeVar("Result")

_NO_LIMIT = 2**31
_FIRST_FRAME_PIXELS = 640 * 480  # that memory is reserved for, until a video's own are known
_MIN_CLIPS_IN_A_BATCH = 8  # since each batch opens the video again


@dataclass(frozen=True)
class ClipItem(Item):
    """Some of a video's sampled frames."""

    clip: Clip

    @property
    def location(self) -> Clip:
        return self.clip


class VideoLoader(MediaLoader[ClipItem]):
    """Loads a video in the layout of the model's family."""

    def __init__(
        self,
        family: "VisionFamily",
        workers: WorkerPool,
        cache: ImageCache,
        decoders: VideoDecoderPool,
        max_pixels: int,
    ) -> None:
        self._family = family
        self._workers = workers
        self._cache = cache
        self._decoders = decoders
        self._max_pixels = max_pixels

    async def expand(
        self, part: MediaPart, file: MediaFile, options: MediaOptions
    ) -> list[str | ClipItem]:
        from foveal.processors.video import TokenBudget, find_layout

        family, max_tokens = options.apply(self._family)
        family.check_max_tokens(max_tokens)
        budget = TokenBudget(
            is_low=part.detail == "low",
            max_image_tokens=max_tokens or _NO_LIMIT,
            max_tokens=options.max_video_tokens,
        )

        def lay_out(_: VideoDecoder, facts: VideoFacts) -> list[str | ClipItem]:
            return [
                piece if isinstance(piece, str) else ClipItem(part, file, part.detail, piece)
                for piece in find_layout(family).lay_out(facts, options.video_sampling, budget)
            ]

        return await self._run_on_video(file, lay_out)

    def split(self, items: list[ClipItem]) -> list[list[ClipItem]]:
        """Divides the clips into a few long runs, which leave half the workers to other requests.

        A decoder's frames are then held only while a batch's memory is, and none is decoded twice.
        """
        max_batches = max(1, self._workers.width // 2)
        length = max(_MIN_CLIPS_IN_A_BATCH, math.ceil(len(items) / max_batches))
        return [items[start : start + length] for start in range(0, len(items), length)]

    async def preprocess(
        self, batch: list[ClipItem], options: MediaOptions, trace: Trace, count: Count
    ) -> list[CountedImage]:
        from foveal.processors.base import as_tensor
        from foveal.processors.video import find_layout

        results: list[CountedImage] = []
        for item in batch:
            cached = self._cache.find(item, options, trace)
            if not cached:
                break
            results.append(count(cached))
        if len(results) == len(batch):
            return results
        family, max_tokens = options.apply(self._family)

        def preprocess_the_rest(video: VideoDecoder, _: VideoFacts) -> None:
            for item in batch[len(results) :]:
                image = self._cache.find(item, options, trace)
                if not image:
                    # Each frame is resized before the next is decoded.
                    frames = (as_tensor(video.decode(index)) for index in item.clip.frames)
                    with trace.timing("preprocess"):
                        layout = find_layout(family)
                        image = layout.preprocess(item.clip, frames, max_tokens or _NO_LIMIT)
                    self._cache.store(item, options, image)
                results.append(count(image))

        await self._run_on_video(batch[0].file, preprocess_the_rest)
        return results

    async def preview(self, item: ClipItem) -> str:
        def decode_and_shrink(video: VideoDecoder, _: VideoFacts) -> str:
            return thumbnail(video.decode(item.clip.frames[0]))

        return await self._run_on_video(item.file, decode_and_shrink)

    async def _run_on_video(
        self, file: MediaFile, work: Callable[[VideoDecoder, VideoFacts], Result]
    ) -> Result:
        """Runs the work on the open video, and again with more memory if its frames need that.

        No header can say how much, since a stream may change its size at any frame.
        """

        def open_and_work(video: VideoDecoder) -> Result:
            with video.opened() as facts:
                return work(video, facts)

        num_pixels = _FIRST_FRAME_PIXELS
        while True:
            limits = FrameLimits(max_pixels=self._max_pixels, reserved_pixels=num_pixels)
            video = VideoDecoder(self._decoders, file, limits)
            try:
                return await self._workers.run(
                    partial(open_and_work, video), video.num_bytes, on_cancel=video.cancel
                )
            except LargerFramesError as error:
                num_pixels = max(error.num_pixels, num_pixels * 5 // 4)  # so that tries are few
