"""Limits the media of one request, in number and in tokens."""

import threading
from collections.abc import Sequence
from dataclasses import replace

from foveal.config.settings import Settings
from foveal.errors import RequestError
from foveal.protocol.chat import MediaPart, VideoPart
from foveal.protocol.prompt import PreparedImage
from foveal.service.context_length import MAX_CONTEXTS_COUNTED, context_exceeded
from foveal.service.media.image import ImageItem, PageItem
from foveal.service.media.loader import CountedImage, Item
from foveal.service.media.video import ClipItem


def check_parts(parts: Sequence[MediaPart], settings: Settings, param: str) -> None:
    """Refuses too many files before any is fetched. A document counts as one image here."""
    num_videos = sum(isinstance(part, VideoPart) for part in parts)
    if num_videos > settings.limit_videos_per_prompt:
        raise _too_many(f"{num_videos} videos", settings.limit_videos_per_prompt, param)
    num_images = len(parts) - num_videos
    if num_images > settings.limit_mm_per_prompt:
        raise _too_many(f"{num_images} images", settings.limit_mm_per_prompt, param)


def check_pages(items: Sequence[Item], settings: Settings, param: str) -> None:
    """Refuses too many images once the documents' pages are known. Clips are not counted."""
    num_images = sum(isinstance(item, ImageItem) for item in items)
    if num_images > settings.limit_mm_per_prompt:
        num_pages = sum(isinstance(item, PageItem) for item in items)
        found = f"{num_images} images, {num_pages} of them pages"
        raise _too_many(found, settings.limit_mm_per_prompt, param)


def check_clips(items: Sequence[Item], min_tokens: int, context: int, param: str) -> None:
    """Refuses videos that cannot fit the context, before any frame is decoded."""
    clips = [item.clip for item in items if isinstance(item, ClipItem)]
    num_tokens = sum(clip.num_tokens or min_tokens for clip in clips)
    if num_tokens >= context:
        raise context_exceeded(
            found=f"the video's frames make at least {num_tokens:,} tokens",
            max_model_len=context,
            remedy='Lower num_frames or fps in media_io_kwargs, or set detail to "low"',
            param=param,
        )


class TokenCounter:
    """Counts the tokens of a request's images as they are made, in any thread.

    Once they fill the context, tiles are dropped: only their count is needed, for the error.
    Without a context, no tile is kept and no count is too large.
    """

    def __init__(self, max_model_len: int | None) -> None:
        self._max_model_len = max_model_len
        self._total = 0
        self._lock = threading.Lock()

    def count(self, image: PreparedImage) -> CountedImage:
        num_tokens = image.num_embeddings
        with self._lock:
            self._total += num_tokens
            total = self._total
        limit = self._max_model_len
        if limit and total > MAX_CONTEXTS_COUNTED * limit:
            raise context_exceeded(
                found=f"the images up to this one make {total:,} tokens",
                max_model_len=limit,
                remedy='Send fewer images, or set detail to "low"',
            )
        if not limit or total >= limit:
            image = replace(image, tiles=())
        return CountedImage(image, num_tokens)


def _too_many(found: str, limit: int, param: str) -> RequestError:
    return RequestError(
        f"there are {found}; the limit is {limit} (--limit-mm-per-prompt). Send fewer.",
        param=param,
        code="too_many_images",
    )
