"""Turns an image's file into tiles, through the image cache, a decoder and the model's family."""

import base64
import io
import threading
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from PIL import Image

from foveal.config.settings import Settings
from foveal.mm.decode import Pixels
from foveal.mm.decoder_pool import DecoderPool
from foveal.protocol.chat import ImagePart, MediaFile, Part
from foveal.protocol.prompt import PreparedImage
from foveal.service.trace import Trace
from foveal.service.workers import WorkerPool
from foveal.utils.lru import LruCache

if TYPE_CHECKING:
    from foveal.processors.base import VisionFamily

_PREVIEW_SIDE = 384


class ImageLoader:
    def __init__(self, settings: Settings, family: "VisionFamily", workers: WorkerPool) -> None:
        self._family, self._workers = family, workers
        self._decoders = DecoderPool(settings.max_image_pixels)
        self._decoders.warm()
        self._cache: LruCache[PreparedImage] = LruCache(settings.image_cache_bytes)
        self._cache_lock = threading.Lock()

    async def count_pages(self, file: MediaFile) -> int:
        return await self._workers.run(partial(self._decoders.count_pages, file))

    async def lay_out_video(
        self,
        part: ImagePart,
        options: Mapping[str, float],
        max_tokens: int | None,
        limits: Mapping[str, int],
    ) -> list[Part]:
        """Returns the texts and clips that stand for a video whose source has been loaded."""
        from foveal.processors.video import find_layout

        def lay_out() -> list[Part]:
            assert isinstance(part.source, MediaFile)
            family, cap = self._limited(max_tokens, limits)
            family.check_max_tokens(cap)
            facts = self._decoders.survey_video(part.source)
            parts = find_layout(family).lay_out(facts, options, part.detail == "low", cap or 2**31)
            return [
                p if isinstance(p, str) else replace(part, is_video=False, clip=p) for p in parts
            ]

        return await self._workers.run(lay_out)

    async def preview(self, part: ImagePart) -> str:
        """Returns a small JPEG of an image as a data URL, since browsers show few formats."""

        def draw() -> str:
            image = Image.fromarray(next(self._decode(part, _PREVIEW_SIDE)))
            image.thumbnail((_PREVIEW_SIDE, _PREVIEW_SIDE))
            image.save(buffer := io.BytesIO(), "JPEG")
            return f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"

        return await self._workers.run(draw, await self._estimate_bytes(part, _PREVIEW_SIDE))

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
        key = file.digest, part.page, part.clip, sizes, hash(cache_salt)
        if image := self._find(key, trace):
            return image
        family, max_tokens = self._limited(max_tokens, limits)
        min_side = family.min_source_side(part.detail, max_tokens)

        def decode_and_preprocess() -> PreparedImage:
            if image := self._find(key, trace):  # another request has made it meanwhile
                return image
            if part.clip:
                from foveal.processors.base import as_tensor
                from foveal.processors.video import find_layout

                with trace.timing("preprocess"):  # each frame is resized before the next is decoded
                    frames = map(as_tensor, self._decode(part, min_side))
                    image = find_layout(family).preprocess(part.clip, frames, max_tokens or 2**31)
            else:
                with trace.timing("decode"):
                    (pixels,) = self._decode(part, min_side)
                with trace.timing("preprocess"):
                    image = family.prepare(pixels, part.detail, max_tokens)
            with self._cache_lock:
                self._cache.put(key, image)
                self._cache.trim()
            return image

        num_bytes = await self._estimate_bytes(part, min_side)
        return await self._workers.run(decode_and_preprocess, num_bytes)

    def close(self) -> None:
        self._decoders.close()

    def _limited(
        self, max_tokens: int | None, limits: Mapping[str, int]
    ) -> tuple["VisionFamily", int | None]:
        family, cap = self._family.with_limits(limits, "") if limits else (self._family, None)
        return family, min(filter(None, (max_tokens, cap)), default=None)

    def _decode(self, part: ImagePart, min_side: int) -> Iterator[Pixels]:
        assert isinstance(part.source, MediaFile)
        if part.clip:
            yield from map(partial(self._decoders.decode_frame, part.source), part.clip.frames)
        else:
            yield self._decoders.decode(part.source, part.page, min_side)

    async def _estimate_bytes(self, part: ImagePart, min_side: int) -> int:
        file = part.source
        assert isinstance(file, MediaFile)
        if part.clip:
            return await self._workers.run(partial(self._decoders.estimate_frame_bytes, file))
        return await self._workers.run(
            partial(self._decoders.estimate_bytes, file, part.page, min_side)
        )

    def _find(self, key: Hashable, trace: Trace) -> PreparedImage | None:
        with self._cache_lock:
            if key not in self._cache:
                return None
            trace.num_images_cached += 1
            return self._cache[key]
