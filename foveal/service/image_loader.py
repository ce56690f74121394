"""Turns an image's file into tiles, through the image cache, a decoder and the model's family."""

import base64
import io
import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, TypeVar

from PIL import Image

from foveal.config.settings import Settings
from foveal.mm import formats
from foveal.mm.decode import Pixels
from foveal.mm.decoder_pool import DecoderPool
from foveal.mm.video.limits import FrameLimits, LargerFramesError
from foveal.mm.video.pool import VideoDecoder, VideoDecoderPool
from foveal.protocol.chat import ImagePart, MediaFile, Part
from foveal.protocol.prompt import PreparedImage
from foveal.protocol.video import VideoFacts
from foveal.service.trace import Trace
from foveal.service.workers import WorkerPool
from foveal.utils.lru import LruCache

if TYPE_CHECKING:
    from foveal.processors.base import VisionFamily

Result = TypeVar("Result")

_PREVIEW_SIDE = 384
_NO_LIMIT = 2**31
_FIRST_FRAME_PIXELS = 640 * 480  # that memory is reserved for, until a video's own are known
_FILE_COPIES = 2  # in the pipe and in the child


@dataclass(frozen=True)
class ImageOptions:
    """What a request and the server say of all of its images."""

    max_tokens: int | None
    limits: Mapping[str, int]  # from mm_processor_kwargs
    cache_salt: str


class ImageLoader:
    """Its methods take parts whose sources have been loaded."""

    def __init__(self, settings: Settings, family: "VisionFamily", workers: WorkerPool) -> None:
        self._family = family
        self._workers = workers
        self._max_pixels = settings.max_image_pixels
        self._decoders = DecoderPool(settings.max_image_pixels)
        self._decoders.warm()
        self._video_decoders = VideoDecoderPool()
        self._cache: LruCache[PreparedImage] = LruCache(settings.image_cache_bytes)
        self._cache_lock = threading.Lock()

    async def split_pages(self, part: ImagePart) -> list[ImagePart]:
        """Returns a part for each page of a document, or of a TIFF that was sent as an image."""
        file = _file_of(part)
        if part.page or not (part.is_document or formats.identify(file.data) == "TIFF"):
            return [part]
        count_pages = partial(self._decoders.count_pages, file)
        num_pages = await self._workers.run(count_pages, _FILE_COPIES * len(file.data))
        if num_pages == 1 and not part.is_document:
            return [part]
        return [replace(part, page=page) for page in range(1, num_pages + 1)]

    async def lay_out_video(
        self, part: ImagePart, sampling: Mapping[str, float], options: ImageOptions, room: int
    ) -> list[Part]:
        """Returns the texts and clips that stand for a video, which has `room` tokens."""
        from foveal.processors.video import TokenBudget, find_layout

        family, max_tokens = self._limited(options)
        family.check_max_tokens(max_tokens)
        budget = TokenBudget(
            is_low=part.detail == "low",
            max_image_tokens=max_tokens or _NO_LIMIT,
            max_tokens=room,
        )

        def lay_out(_: VideoDecoder, facts: VideoFacts) -> list[Part]:
            return [
                piece if isinstance(piece, str) else replace(part, is_video=False, clip=piece)
                for piece in find_layout(family).lay_out(facts, sampling, budget)
            ]

        return await self._run_on_video(_file_of(part), lay_out)

    async def preview(self, part: ImagePart) -> str:
        """Returns a small JPEG of an image as a data URL, since browsers show few formats."""
        file = _file_of(part)
        if part.clip:
            index = part.clip.frames[0]
            return await self._run_on_video(file, lambda video, _: _thumbnail(video.decode(index)))
        return await self._workers.run(
            lambda: _thumbnail(self._decoders.decode(file, part.page, _PREVIEW_SIDE)),
            await self._estimate_bytes(part, _PREVIEW_SIDE),
        )

    async def prepare(self, part: ImagePart, options: ImageOptions, trace: Trace) -> PreparedImage:
        """Preprocesses an image or a page, once there is memory for it."""
        key = _cache_key(part, options)
        if image := self._find(key, trace):
            return image
        family, max_tokens = self._limited(options)
        min_side = family.min_source_side(part.detail, max_tokens)

        def decode_and_preprocess() -> PreparedImage:
            if image := self._find(key, trace):  # another request has made it meanwhile
                return image
            with trace.timing("decode"):
                pixels = self._decoders.decode(_file_of(part), part.page, min_side)
            with trace.timing("preprocess"):
                image = family.prepare(pixels, part.detail, max_tokens)
            self._store(key, image)
            return image

        num_bytes = await self._estimate_bytes(part, min_side)
        return await self._workers.run(decode_and_preprocess, num_bytes)

    async def prepare_clips(
        self,
        parts: Sequence[ImagePart],
        options: ImageOptions,
        trace: Trace,
        keep: Callable[[PreparedImage], Result],
    ) -> list[Result]:
        """Preprocesses clips of one video in one job, and returns what `keep` makes of each.

        A decoder's frames are then held only while the job's memory is, and none is decoded twice.
        """
        from foveal.processors.base import as_tensor
        from foveal.processors.video import find_layout

        results: list[Result] = []
        for part in parts:
            image = self._find(_cache_key(part, options), trace)
            if not image:
                break
            results.append(keep(image))
        if len(results) == len(parts):
            return results
        family, max_tokens = self._limited(options)

        def preprocess_the_rest(video: VideoDecoder, _: VideoFacts) -> None:
            for part in parts[len(results) :]:
                assert part.clip
                key = _cache_key(part, options)
                image = self._find(key, trace)
                if not image:
                    # Each frame is resized before the next is decoded.
                    frames = (as_tensor(video.decode(index)) for index in part.clip.frames)
                    with trace.timing("preprocess"):
                        layout = find_layout(family)
                        image = layout.preprocess(part.clip, frames, max_tokens or _NO_LIMIT)
                    self._store(key, image)
                results.append(keep(image))

        await self._run_on_video(_file_of(parts[0]), preprocess_the_rest)
        return results

    def close(self) -> None:
        self._decoders.close()
        self._video_decoders.close()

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
            video = VideoDecoder(self._video_decoders, file, limits)
            try:
                return await self._workers.run(
                    partial(open_and_work, video), video.num_bytes, on_cancel=video.cancel
                )
            except LargerFramesError as error:
                num_pixels = max(error.num_pixels, num_pixels * 5 // 4)  # so that tries are few

    def _limited(self, options: ImageOptions) -> tuple["VisionFamily", int | None]:
        """Returns the family under the options' limits, and the most tokens for an image."""
        if not options.limits:
            return self._family, options.max_tokens
        family, cap = self._family.with_limits(options.limits, "")
        return family, min(filter(None, (options.max_tokens, cap)), default=None)

    async def _estimate_bytes(self, part: ImagePart, min_side: int) -> int:
        return await self._workers.run(
            partial(self._decoders.estimate_bytes, _file_of(part), part.page, min_side)
        )

    def _find(self, key: Hashable, trace: Trace) -> PreparedImage | None:
        with self._cache_lock:
            if key not in self._cache:
                return None
            trace.num_images_cached += 1
            return self._cache[key]

    def _store(self, key: Hashable, image: PreparedImage) -> None:
        with self._cache_lock:
            self._cache.put(key, image)
            self._cache.trim()


def _file_of(part: ImagePart) -> MediaFile:
    assert isinstance(part.source, MediaFile)
    return part.source


def _cache_key(part: ImagePart, options: ImageOptions) -> Hashable:
    return (
        _file_of(part).digest,
        part.page,
        part.clip,
        part.detail == "low",
        options.max_tokens,
        frozenset(options.limits.items()),
        hash(options.cache_salt),
    )


def _thumbnail(pixels: Pixels) -> str:
    image = Image.fromarray(pixels)
    image.thumbnail((_PREVIEW_SIDE, _PREVIEW_SIDE))
    buffer = io.BytesIO()
    image.save(buffer, "JPEG")
    return f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"
