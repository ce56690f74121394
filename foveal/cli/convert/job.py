"""Converts each page that is not in the store, and writes the documents. A bad one fails alone."""

import asyncio
import sys
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass
from pathlib import Path

from foveal.cli.batch.loader import MediaLoader
from foveal.cli.batch.runner import Runner
from foveal.cli.client.base import explained
from foveal.cli.convert.outputs import Document, save
from foveal.cli.convert.pages import FAILURE_MARK, Page, PageReader, Section
from foveal.cli.convert.plan import Plan
from foveal.cli.convert.store import PageStore
from foveal.cli.terminal import escaped, for_stdout, name_of, say, show_status
from foveal.errors import RequestError
from foveal.mm.formats import is_video
from foveal.protocol.chat import MediaFile


@dataclass(frozen=True)
class _Place:
    """A page's place in an output, or that of a source that could not be read."""

    source: str
    page: int | None = None
    key: str | None = None  # in the store
    digest: str | None = None  # of the source
    was_stored: bool = False  # before this run came to it
    fault: str | None = None  # why the source could not be read


@dataclass(frozen=True)
class _Item:
    """A page to convert."""

    name: str
    key: str
    file: MediaFile
    page: int | None


@dataclass
class ConvertJob:
    runner: Runner
    plan: Plan
    loader: MediaLoader
    reader: PageReader
    store: PageStore

    async def convert_document(self, target: Path | None) -> None:
        places: list[_Place] = []
        await self.runner.run_items(self._pending_items(target, places), self._convert)
        if not any(place.key for place in places):
            return
        if target is None:
            await asyncio.to_thread(self._print, places)
            return
        note = await asyncio.to_thread(self._save, target, places)
        if note:
            say(f"{target}: {note}")

    async def _pending_items(
        self, target: Path | None, places: list[_Place]
    ) -> AsyncIterator[_Item]:
        """Yields a document's pages that are not stored, and lists all of them in `places`."""
        for source in self.plan.documents[target]:
            try:
                media = await self.loader.load(source)
                if is_video(media.file.data):
                    raise RequestError("it is a video, which has no pages. Use describe-image.")
            except RequestError as error:
                places.append(_Place(source, fault=explained(error)))
                self.runner.fail(name_of(source), _sentence(explained(error)))
                continue
            self.runner.progress.expect(len(media.pages) - 1)
            for page in media.pages:
                key = self.store.key_of(media.file, page)
                was_stored = key in self.store and not self.store[key].fault
                places.append(_Place(source, page, key, media.file.digest.hex(), was_stored))
                if was_stored:
                    self.runner.skip()
                else:
                    yield _Item(name_of(source, page), key, media.file, page)

    async def _convert(self, item: _Item) -> str | None:
        """Reads a page and stores it. Returns the cause if it is not whole."""
        page = await self.reader.read(item.file, item.page)
        self.store.add(item.key, page)
        return _sentence(page.fault) if page.fault else None

    def _print(self, places: list[_Place]) -> None:
        show_status("")
        sys.stdout.writelines(map(for_stdout, self._render(places, "document")))

    def _save(self, target: Path, places: list[_Place]) -> str | None:
        whole_pages = []
        has_text = False
        for place in places:
            page = self._page_at(place)
            has_text = has_text or bool(page.text)
            if place.key and not page.fault:
                whole_pages.append(place.key)
        document = Document(
            pieces=self._render(places, target.stem),
            sources=self.plan.documents[target],
            inputs=list(dict.fromkeys(place.digest for place in places if place.digest)),
            pages=whole_pages,
            is_whole=len(whole_pages) == len(places),
            has_text=has_text,
            has_stored_pages=any(place.was_stored for place in places),
        )
        return save(document, target, self.store, is_named=not self.plan.is_folder)

    def _render(self, places: list[_Place], name: str) -> Iterator[str]:
        from foveal.cli.convert.documents import render  # Docling takes a second to import

        return render(map(self._section_at, places), self.plan.form, name_of(name))

    def _page_at(self, place: _Place) -> Page:
        return self.store[place.key] if place.key else Page("", place.fault)

    def _section_at(self, place: _Place) -> Section:
        page = self._page_at(place)
        mark = None
        if page.fault:
            name = name_of(Path(place.source).name, place.page)
            mark = f"[{FAILURE_MARK}: {name}: {escaped(_sentence(page.fault))}]"
        return Section(page.text, mark, place.page)


def _sentence(fault: str) -> str:
    return fault.removesuffix(".") + "."
