"""Reads the user's own files and links, and renders their pages."""

import asyncio
import io
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from PIL import Image

from foveal.cli.batch.inputs import STDIN, Pages
from foveal.cli.batch.passwords import Passwords
from foveal.cli.client.base import explained
from foveal.cli.terminal import name_of
from foveal.config.settings import Settings
from foveal.errors import RequestError
from foveal.mm import formats
from foveal.mm.boxes import PagePart
from foveal.mm.decode import Pixels
from foveal.mm.decoder_pool import DecoderPool
from foveal.mm.pdf_pages import EncryptedPdfError
from foveal.mm.pdf_text import TextLayer
from foveal.mm.sources import Sources
from foveal.protocol.chat import ImagePart, MediaFile, is_link

_RENDERS_AT_ONCE = 4  # each holds a page's pixels


@dataclass(frozen=True)
class Media:
    """An image, a video or a document that has been read."""

    file: MediaFile
    pages: list[int | None]  # those selected, or only None if it is no document
    num_pages: int = 0  # selected or not


class MediaLoader:
    def __init__(self, settings: Settings, pages: Pages, may_prompt: bool = False) -> None:
        self.pages = pages
        self._decoders = DecoderPool(settings.max_image_pixels)
        self._passwords = Passwords(self._decoders, may_prompt)
        self._sources = Sources(settings)
        self._render_permits = asyncio.Semaphore(_RENDERS_AT_ONCE)

    async def load(self, source: str) -> Media:
        place: str | bytes | Path = source
        if source == STDIN:
            place = await asyncio.to_thread(sys.stdin.buffer.read)
        elif not is_link(source):
            place = Path(source)
        file = await self._sources.load(ImagePart(place, trusted=True), lambda _: None)
        if formats.is_video(file.data):
            return Media(file, [None])
        try:
            count = await asyncio.to_thread(self._decoders.count_pages, file)
        except EncryptedPdfError:
            file = await self._passwords.unlock(file, source)
            count = await asyncio.to_thread(self._decoders.count_pages, file)
        if count == 1 and formats.identify(file.data, is_document=True) != "PDF":
            return Media(file, [None])
        self.pages.check_any(count)
        pages: list[int | None] = [page for page in range(1, count + 1) if page in self.pages]
        return Media(file, pages, count)

    async def load_all(self, sources: Iterable[str], max_images: float) -> list[MediaFile]:
        """Returns a file for every image, video and page. An error names its source."""
        loaded = []
        num_pages = 0
        for source in sources:
            with _naming_errors(source):
                media = await self.load(source)
                if media.num_pages:
                    num_pages += len(media.pages)
                if num_pages > max_images:  # before any is rendered
                    raise RequestError(
                        f"with it there are {num_pages:,} pages; the limit is {max_images} images "
                        "(--limit-mm-per-prompt). Send fewer."
                    )
            loaded.append((source, media))

        files = []
        for source, media in loaded:
            with _naming_errors(source):
                files += [await self.render(media.file, page) for page in media.pages]
        return files

    async def render(self, file: MediaFile, page: int | None) -> MediaFile:
        """Returns a page as an image, or without a page the file itself.

        A request would otherwise carry the whole document for each page.
        """
        if not page:
            return file
        async with self._render_permits:
            return await asyncio.to_thread(lambda: as_png(self.decode(file, page)))

    def decode(self, file: MediaFile, page: int | None, min_side: int | None = None) -> Pixels:
        """Blocks until it has an image's or a page's pixels, reduced to `min_side` if huge."""
        return self._decoders.decode(file, page, min_side)

    async def read_text(self, file: MediaFile, page: int | None) -> TextLayer:
        """Returns a page's text layer, if it has one."""
        return await asyncio.to_thread(self._decoders.read_text, file, page)

    async def list_parts(self, file: MediaFile) -> list[PagePart]:
        return await asyncio.to_thread(self._decoders.list_parts, file)

    async def aclose(self) -> None:
        await self._sources.aclose()
        self._decoders.close()


def as_png(pixels: Pixels) -> MediaFile:
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "PNG", compress_level=1)
    return MediaFile.of(buffer.getvalue())


@contextmanager
def _naming_errors(source: str) -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        raise RequestError(f"{name_of(source)}: {explained(error)}") from None
