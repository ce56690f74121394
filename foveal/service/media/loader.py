"""What a kind of media must supply, and what the loaders of all kinds share."""

import base64
import io
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Generic, TypeVar

from PIL import Image

from foveal.mm.decode import Pixels
from foveal.protocol.chat import Detail, MediaFile, MediaPart
from foveal.protocol.prompt import PreparedImage
from foveal.service.trace import Trace
from foveal.utils.lru import LruCache

if TYPE_CHECKING:
    from foveal.processors.base import VisionFamily

PREVIEW_SIDE = 384


@dataclass(frozen=True)
class MediaOptions:
    """The limits that a request and the server put on all of the request's media."""

    max_image_tokens: int | None = None
    image_limits: Mapping[str, int] = field(default_factory=dict)  # from mm_processor_kwargs
    video_sampling: Mapping[str, float] = field(default_factory=dict)  # fps and num_frames
    max_video_tokens: int = 0  # each video's share of the context
    cache_salt: str = ""

    def apply(self, family: "VisionFamily") -> tuple["VisionFamily", int | None]:
        """Returns the family under these limits, and the most tokens for an image."""
        if not self.image_limits:
            return family, self.max_image_tokens
        limited, cap = family.with_limits(self.image_limits, "")
        caps = [limit for limit in (self.max_image_tokens, cap) if limit]
        return limited, min(caps, default=None)


@dataclass(frozen=True)
class Item(ABC):
    """What takes one placeholder in a prompt: an image, a page or a clip."""

    part: MediaPart  # of the request, which it came from
    file: MediaFile
    detail: Detail

    @property
    @abstractmethod
    def location(self) -> Hashable:
        """Where in the file it is. That tells it from the file's other items, in the cache."""


@dataclass(frozen=True)
class CountedImage:
    """An item's tiles and its cost. The tiles are gone if the prompt is already too long."""

    image: PreparedImage
    num_tokens: int


ItemType = TypeVar("ItemType", bound=Item)
Count = Callable[[PreparedImage], CountedImage]


class MediaLoader(ABC, Generic[ItemType]):
    """Expands one kind of part into items, and preprocesses those into tiles."""

    @abstractmethod
    async def expand(
        self, part: MediaPart, file: MediaFile, options: MediaOptions
    ) -> Sequence[str | ItemType]:
        """Returns the items that a part stands for, with any text between them."""

    def split(self, items: list[ItemType]) -> list[list[ItemType]]:
        """Divides one part's items into batches, which are preprocessed at the same time."""
        return [[item] for item in items]

    @abstractmethod
    async def preprocess(
        self, batch: list[ItemType], options: MediaOptions, trace: Trace, count: Count
    ) -> list[CountedImage]:
        """Makes each item's tiles, once there is memory. They go to `count` as soon as made."""

    @abstractmethod
    async def preview(self, item: ItemType) -> str:
        """Returns a small JPEG of an item as a data URL, since browsers show few formats."""


class ImageCache:
    """Maps an item to its tiles. Any thread may use it."""

    def __init__(self, max_bytes: int) -> None:
        self._images: LruCache[PreparedImage] = LruCache(max_bytes)
        self._lock = threading.Lock()

    def find(self, item: Item, options: MediaOptions, trace: Trace) -> PreparedImage | None:
        key = _cache_key(item, options)
        with self._lock:
            if key not in self._images:
                return None
            trace.num_images_cached += 1
            return self._images[key]

    def store(self, item: Item, options: MediaOptions, image: PreparedImage) -> None:
        with self._lock:
            self._images.put(_cache_key(item, options), image)
            self._images.trim()


def _cache_key(item: Item, options: MediaOptions) -> Hashable:
    """Returns all that decides an item's tiles. It does not keep the file in memory."""
    return (
        item.file.digest,
        item.location,
        item.detail == "low",
        options.max_image_tokens,
        frozenset(options.image_limits.items()),
        hash(options.cache_salt),
    )


def thumbnail(pixels: Pixels) -> str:
    image = Image.fromarray(pixels)
    image.thumbnail((PREVIEW_SIDE, PREVIEW_SIDE))
    buffer = io.BytesIO()
    image.save(buffer, "JPEG")
    return f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"
