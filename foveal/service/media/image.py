"""Loads images, and documents as an image for each page."""

from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from foveal.mm import formats
from foveal.mm.decoder_pool import DecoderPool
from foveal.protocol.chat import DocumentPage, MediaFile, MediaPart
from foveal.protocol.prompt import PreparedImage
from foveal.service.media.loader import (
    PREVIEW_SIDE,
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

_FILE_COPIES = 2  # in the pipe and in the child


@dataclass(frozen=True)
class ImageItem(Item):
    """A file that is one image."""

    @property
    def location(self) -> int | None:
        return None


@dataclass(frozen=True)
class PageItem(ImageItem):
    """One page of a document."""

    number: int  # from 1

    @property
    def location(self) -> int:
        return self.number


class ImageLoader(MediaLoader[ImageItem]):
    """Loads an image as one item. A TIFF of several pages is a document, however it was sent."""

    def __init__(
        self, family: "VisionFamily", workers: WorkerPool, cache: ImageCache, decoders: DecoderPool
    ) -> None:
        self._family = family
        self._workers = workers
        self._cache = cache
        self._decoders = decoders

    async def expand(
        self, part: MediaPart, file: MediaFile, options: MediaOptions
    ) -> list[ImageItem]:
        if isinstance(file, DocumentPage):
            return [PageItem(part, file, part.detail, file.number)]
        if formats.identify(file.data) == "TIFF":
            pages = await self._find_pages(part, file)
            if len(pages) > 1:
                return pages
        return [ImageItem(part, file, part.detail)]

    async def preprocess(
        self, batch: list[ImageItem], options: MediaOptions, trace: Trace, count: Count
    ) -> list[CountedImage]:
        return [count(await self._preprocess(item, options, trace)) for item in batch]

    async def preview(self, item: ImageItem) -> str:
        def decode_and_shrink() -> str:
            return thumbnail(self._decoders.decode(item.file, item.location, PREVIEW_SIDE))

        num_bytes = await self._estimate_bytes(item, PREVIEW_SIDE)
        return await self._workers.run(decode_and_shrink, num_bytes)

    async def _find_pages(self, part: MediaPart, file: MediaFile) -> list[ImageItem]:
        count_pages = partial(self._decoders.count_pages, file)
        num_pages = await self._workers.run(count_pages, _FILE_COPIES * len(file.data))
        return [PageItem(part, file, part.detail, number) for number in range(1, num_pages + 1)]

    async def _preprocess(
        self, item: ImageItem, options: MediaOptions, trace: Trace
    ) -> PreparedImage:
        cached = self._cache.find(item, options, trace)
        if cached:
            return cached
        family, max_tokens = options.apply(self._family)
        min_side = family.min_source_side(item.detail, max_tokens)

        def decode_and_preprocess() -> PreparedImage:
            cached = self._cache.find(item, options, trace)
            if cached:  # another request has made it meanwhile
                return cached
            with trace.timing("decode"):
                pixels = self._decoders.decode(item.file, item.location, min_side)
            with trace.timing("preprocess"):
                image = family.prepare(pixels, item.detail, max_tokens)
            self._cache.store(item, options, image)
            return image

        num_bytes = await self._estimate_bytes(item, min_side)
        return await self._workers.run(decode_and_preprocess, num_bytes)

    async def _estimate_bytes(self, item: ImageItem, min_side: int) -> int:
        estimate = partial(self._decoders.estimate_bytes, item.file, item.location, min_side)
        return await self._workers.run(estimate)


class DocumentLoader(ImageLoader):
    """Loads a document as an item for each page."""

    async def expand(
        self, part: MediaPart, file: MediaFile, options: MediaOptions
    ) -> list[ImageItem]:
        return await self._find_pages(part, file)
