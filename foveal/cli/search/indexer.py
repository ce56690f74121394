"""Embeds each item of the new and changed files that the index lacks. A bad file fails alone."""

import asyncio
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from pathlib import Path

from foveal.cli.batch.inputs import is_video_file
from foveal.cli.batch.loader import Media, MediaLoader, as_png
from foveal.cli.batch.runner import Runner
from foveal.cli.client.base import Client, explained, media_part
from foveal.cli.search.index import FileRecord, Index, Place
from foveal.cli.search.library import Library, LibraryFile
from foveal.cli.search.matches import name_of_place
from foveal.cli.search.moments import VideoScanner
from foveal.cli.terminal import name_of
from foveal.errors import EngineError, RequestError
from foveal.mm.formats import is_video
from foveal.protocol.chat import MediaFile


@dataclass(frozen=True)
class _Item:
    """A photo, a page or a moment to embed."""

    name: str
    place: Place
    file: MediaFile  # a moment's own frame, or else the whole file


@dataclass
class Indexer:
    runner: Runner
    index: Index
    library: Library
    loader: MediaLoader
    videos: VideoScanner
    client: Client
    max_image_tokens: int | None
    _video_lock: asyncio.Lock = field(default_factory=asyncio.Lock)  # as each is held in memory

    async def index_file(self, file: LibraryFile) -> None:
        if is_video_file(Path(file.path)):
            async with self._video_lock:
                await self._index_file(file)
        else:
            await self._index_file(file)

    async def _index_file(self, file: LibraryFile) -> None:
        try:
            media = await self.loader.load(file.path)
        except RequestError as error:
            self.runner.fail(name_of(file.source), explained(error))
            return
        digest = media.file.digest
        self.library.add(file.source, digest)
        if self.index.is_whole(digest):  # it has been moved, copied or touched
            self.runner.skip()
        else:
            self.index.put_file(file.path, FileRecord(digest, stamp=None))
            if not await self._index_items(file.source, media):
                return
        self.index.put_file(file.path, FileRecord(digest, file.stamp))

    async def _index_items(self, source: str, media: Media) -> bool:
        """Embeds the items that the index lacks, and says whether it now has them all."""
        digest = media.file.digest
        causes: list[str] = []

        async def list_missing() -> AsyncIterator[_Item]:
            done = self.index.list_places(digest)
            try:
                async for item in self._list_items(source, media):
                    if item.place in done:
                        self.runner.skip()
                    else:
                        yield item
            except RequestError as error:  # a video may be damaged further on
                causes.append(explained(error))
                self.runner.fail(name_of(source), causes[-1])

        async def embed(item: _Item) -> str | None:
            try:
                image = await self.loader.render(item.file, item.place.page)
                part = media_part(image, "auto")
                vector = await self.client.embed([part], "document", self.max_image_tokens)
            except (RequestError, EngineError) as error:
                causes.append(explained(error))
                return causes[-1]
            self.index.add_item(digest, item.place, vector)
            return None

        await self.runner.run_items(list_missing(), embed)
        return not causes

    async def _list_items(self, source: str, media: Media) -> AsyncIterator[_Item]:
        progress = self.runner.progress
        if not is_video(media.file.data):
            progress.expect(len(media.pages) - 1)
            for page in media.pages:
                yield _Item(name_of(source, page), Place(page=page), media.file)
            return
        moments = self.videos.find_moments(media.file)
        while moment := await asyncio.to_thread(next, moments, None):
            progress.expect(1)
            place = Place(time=moment.time)
            frame = await asyncio.to_thread(as_png, moment.pixels)
            yield _Item(name_of_place(source, place), place, frame)
        progress.expect(-1)  # which stood for the whole video
