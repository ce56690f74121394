"""Reads the user's own files and links, and renders their pages."""

import asyncio
import io
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from PIL import Image

from foveal.cli.batch.inputs import STDIN, Pages
from foveal.cli.client.base import explained
from foveal.cli.terminal import name_of
from foveal.config.settings import Settings
from foveal.errors import RequestError
from foveal.mm import formats
from foveal.mm.decoder_pool import DecoderPool
from foveal.mm.sources import Sources
from foveal.protocol.chat import ImagePart, MediaFile, is_link


@dataclass(frozen=True)
class Media:
    """An image, a video or a document that has been read."""

    file: MediaFile
    pages: list[int | None]  # those selected, or only None if it is no document
    num_pages: int = 0  # selected or not


class MediaLoader:
    def __init__(self, settings: Settings, pages: Pages) -> None:
        self.pages = pages
        self._decoders = DecoderPool(settings.max_image_pixels)
        self._sources = Sources(settings)

    async def load(self, source: str) -> Media:
        place: str | bytes | Path = source
        if source == STDIN:
            place = await asyncio.to_thread(sys.stdin.buffer.read)
        elif not is_link(source):
            place = Path(source)
        file = await self._sources.load(ImagePart(place, trusted=True), lambda _: None)
        if formats.is_video(file.data):
            return Media(file, [None])
        count = await asyncio.to_thread(self._decoders.count_pages, file)
        if count == 1 and formats.identify(file.data, is_document=True) != "PDF":
            return Media(file, [None])
        pages: list[int | None] = [page for page in range(1, count + 1) if page in self.pages]
        if not pages:
            noun = "page" if count == 1 else "pages"
            raise RequestError(f"it has {count} {noun}, and --pages selects none.")
        return Media(file, pages, count)

    async def load_all(self, sources: Iterable[str], max_pages: float) -> list[MediaFile]:
        """Returns a file for every image, video and page. An error names its source."""
        files = []
        for source in sources:
            try:
                media = await self.load(source)
                if media.num_pages and len(media.pages) > max_pages:  # before they are rendered
                    raise RequestError(
                        f"its {len(media.pages):,} pages are over the limit of {max_pages} images "
                        "(--limit-mm-per-prompt). Send fewer."
                    )
                files += [await self.render(media.file, page) for page in media.pages]
            except RequestError as error:
                raise RequestError(f"{name_of(source)}: {explained(error)}") from None
        return files

    async def render(self, file: MediaFile, page: int | None, kind: str = "PNG") -> MediaFile:
        """Returns a page as an image, or without a page the file itself.

        A request would otherwise carry the whole document for each page.
        """
        return await asyncio.to_thread(self._render, file, page, kind) if page else file

    async def read_text(self, file: MediaFile, page: int | None) -> str:
        """Returns a page's text layer, if it has one."""
        return await asyncio.to_thread(self._decoders.read_text, file, page)

    async def aclose(self) -> None:
        await self._sources.aclose()
        self._decoders.close()

    def _render(self, file: MediaFile, page: int, kind: str) -> MediaFile:
        buffer = io.BytesIO()
        Image.fromarray(self._decoders.decode(file, page)).save(buffer, kind, compress_level=1)
        return MediaFile.of(buffer.getvalue())
