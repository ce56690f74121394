"""Turns an image's file into tiles, through the image cache, a decoder and the model's family."""

import threading
from collections.abc import Hashable, Mapping
from functools import partial
from typing import TYPE_CHECKING

from foveal.config.settings import Settings
from foveal.mm.decoder_pool import DecoderPool
from foveal.protocol.chat import ImagePart, MediaFile
from foveal.protocol.prompt import PreparedImage
from foveal.service.trace import Trace
from foveal.service.workers import WorkerPool
from foveal.utils.lru import LruCache

if TYPE_CHECKING:
    from foveal.processors.base import VisionFamily


class ImageLoader:
    def __init__(self, settings: Settings, family: "VisionFamily", workers: WorkerPool) -> None:
        self._family, self._workers = family, workers
        self._decoders = DecoderPool(settings.max_image_pixels)
        self._decoders.warm()
        self._cache: LruCache[PreparedImage] = LruCache(settings.image_cache_bytes)
        self._cache_lock = threading.Lock()

    async def count_pages(self, file: MediaFile) -> int:
        return await self._workers.run(partial(self._decoders.count_pages, file))

    async def prepare(
        self,
        part: ImagePart,
        max_tokens: int | None,
        limits: Mapping[str, int],
        cache_salt: str,
        trace: Trace,
    ) -> PreparedImage:
        """Preprocesses an image whose source has been loaded, once there is memory for it."""
        file = part.source
        assert isinstance(file, MediaFile)
        sizes = part.detail == "low", max_tokens, frozenset(limits.items())
        key = file.digest, part.page, sizes, hash(cache_salt)
        if image := self._find(key, trace):
            return image
        family, cap = self._family.with_limits(limits, "") if limits else (self._family, None)
        max_tokens = min(filter(None, (max_tokens, cap)), default=None)
        what = file, part.page, family.min_source_side(part.detail, max_tokens)

        def decode_and_preprocess() -> PreparedImage:
            if image := self._find(key, trace):  # another request has made it meanwhile
                return image
            with trace.timing("decode"):
                pixels = self._decoders.decode(*what)
            with trace.timing("preprocess"):
                image = family.prepare(pixels, part.detail, max_tokens)
            with self._cache_lock:
                self._cache.put(key, image)
                self._cache.trim()
            return image

        num_bytes = await self._workers.run(partial(self._decoders.estimate_bytes, *what))
        return await self._workers.run(decode_and_preprocess, num_bytes)

    def close(self) -> None:
        self._decoders.close()

    def _find(self, key: Hashable, trace: Trace) -> PreparedImage | None:
        with self._cache_lock:
            if key not in self._cache:
                return None
            trace.num_images_cached += 1
            return self._cache[key]
