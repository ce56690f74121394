"""Reads the user's own files and links, and finds their pages."""

import asyncio
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from foveal.cli.batch.asker import Picture, explained
from foveal.cli.batch.inputs import STDIN, Pages
from foveal.cli.batch.progress import name_of
from foveal.config.settings import Settings
from foveal.errors import RequestError
from foveal.mm import formats
from foveal.mm.decoder_pool import DecoderPool
from foveal.mm.sources import Sources
from foveal.protocol.chat import ImagePart, MediaFile, is_link


@dataclass(frozen=True)
class Opened:
    file: MediaFile
    pages: list[int | None]  # None for a plain image


class Opener:
    def __init__(self, settings: Settings, pages: Pages) -> None:
        self.pages, self.decoders = pages, DecoderPool(settings.max_image_pixels)
        self._sources = Sources(settings)

    async def open(self, source: str) -> Opened:
        place: str | bytes | Path = source
        if source == STDIN:
            place = await asyncio.to_thread(sys.stdin.buffer.read)
        elif not is_link(source):
            place = Path(source)
        file = await self._sources.load(ImagePart(place, trusted=True), lambda _: None)
        if formats.is_video(file.data):
            return Opened(file, [None])
        count = await asyncio.to_thread(self.decoders.count_pages, file)
        if count == 1 and formats.identify(file.data, is_document=True) != "PDF":
            return Opened(file, [None])
        wanted: list[int | None] = [page for page in range(1, count + 1) if page in self.pages]
        if not wanted:
            raise RequestError(
                f"it has {count} page{'s' * (count != 1)}, and --pages selects none."
            )
        return Opened(file, wanted)

    async def open_all(self, sources: Iterable[str]) -> list[Picture]:
        """Returns every image and page. An error names its source."""
        pictures = []
        for source in sources:
            try:
                opened = await self.open(source)
            except RequestError as error:
                raise RequestError(f"{name_of(source)}: {explained(error)}") from None
            pictures += [Picture(opened.file, page) for page in opened.pages]
        return pictures

    async def aclose(self) -> None:
        await self._sources.aclose()
        self.decoders.close()
