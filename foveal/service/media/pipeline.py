"""Takes a chat's media from their sources to their tiles, each through the loader of its kind."""

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import groupby
from typing import TYPE_CHECKING, Any

from foveal.config.settings import Settings
from foveal.errors import RequestError
from foveal.mm.fetch import Charge
from foveal.protocol.chat import Chat, DocumentPart, ImagePart, MediaPart, Part, VideoPart
from foveal.service.media import limits
from foveal.service.media.image import DocumentLoader, ImageLoader
from foveal.service.media.loader import CountedImage, ImageCache, Item, MediaLoader, MediaOptions
from foveal.service.media.video import VideoLoader
from foveal.service.resources import Resources
from foveal.service.trace import Trace
from foveal.utils.concurrency import map_concurrently

if TYPE_CHECKING:
    from foveal.processors.base import VisionFamily

_DOWNLOADS_AT_ONCE = 16  # of one request, so that it cannot take them all


class MediaPipeline:
    """Fetches files, expands them into items, and preprocesses those."""

    def __init__(self, settings: Settings, family: "VisionFamily", resources: Resources) -> None:
        workers = resources.workers
        self._settings = settings
        self._family = family
        self._workers = workers
        self._sources = resources.sources
        resources.image_decoders.warm()

        cache = ImageCache(settings.image_cache_bytes)
        images = ImageLoader(family, workers, cache, resources.image_decoders)
        documents = DocumentLoader(family, workers, cache, resources.image_decoders)
        videos = VideoLoader(
            family, workers, cache, resources.video_decoders, settings.max_image_pixels
        )
        self._loaders: dict[type[MediaPart], MediaLoader[Any]] = {
            ImagePart: images,
            DocumentPart: documents,
            VideoPart: videos,
        }

    async def fetch(self, chat: Chat, charge: Charge) -> Chat:
        """Returns the chat with each file in place of its source."""

        async def fetch_part(part: MediaPart) -> MediaPart:
            with _naming_errors(part):
                return replace(part, source=await self._sources.load(part, charge))

        fetched = iter(await map_concurrently(fetch_part, chat.images, _DOWNLOADS_AT_ONCE))
        return chat.map_images(lambda _: [next(fetched)])

    async def expand(
        self, chat: Chat, options: MediaOptions, charge: Charge
    ) -> tuple[Chat, list[Item]]:
        """Fetches every file. Returns the chat with one part for each item, and the items."""
        worker_permits = asyncio.Semaphore(self._workers.width)

        async def fetch_and_expand(part: MediaPart) -> Sequence[str | Item]:
            with _naming_errors(part):
                file = await self._sources.load(part, charge)
                async with worker_permits:
                    return await self._loaders[type(part)].expand(part, file, options)

        expansions = await map_concurrently(fetch_and_expand, chat.images, _DOWNLOADS_AT_ONCE)
        items = [piece for pieces in expansions for piece in pieces if isinstance(piece, Item)]
        limits.check_pages(items, self._settings, chat.param)
        remaining = iter(expansions)

        def placeholders(part: MediaPart) -> list[Part]:
            return [part if isinstance(piece, Item) else piece for piece in next(remaining)]

        return chat.map_images(placeholders), items

    async def preprocess(
        self, items: Sequence[Item], options: MediaOptions, max_model_len: int | None, trace: Trace
    ) -> list[CountedImage]:
        """Makes every item's tiles. Without `max_model_len`, their tokens are only counted."""
        counter = limits.TokenCounter(max_model_len)

        async def preprocess_batch(batch: list[Item]) -> list[CountedImage]:
            part = batch[0].part
            with _naming_errors(part):
                loader = self._loaders[type(part)]
                return await loader.preprocess(batch, options, trace, counter.count)

        batches = self._split(items)
        with trace.timing("queue"):  # whenever no worker has one of them
            results = await map_concurrently(preprocess_batch, batches, self._workers.width)
        return [counted for result in results for counted in result]

    async def preview(self, item: Item) -> str:
        return await self._loaders[type(item.part)].preview(item)

    def _split(self, items: Sequence[Item]) -> list[list[Item]]:
        """Returns the items in batches, each with the detail that it gets among the others."""
        detailed = [
            replace(item, detail=self._family.detail_among(item.detail, len(items)))
            for item in items
        ]
        batches = []
        for _, group in groupby(detailed, lambda item: id(item.part)):
            siblings = list(group)
            batches += self._loaders[type(siblings[0].part)].split(siblings)
        return batches


@contextmanager
def _naming_errors(part: MediaPart) -> Iterator[None]:
    """Makes an error name this part of the request."""
    try:
        yield
    except RequestError as error:
        raise error.at(part.param) from None
