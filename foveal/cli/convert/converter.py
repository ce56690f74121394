"""Converts documents, a limited number of pages at a time. A bad page or file fails alone."""

import asyncio
import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from foveal.cli.batch.asker import Picture, explained
from foveal.cli.batch.opener import Opener
from foveal.cli.batch.progress import Progress, name_of, show_status
from foveal.cli.convert.outputs import Document, save
from foveal.cli.convert.pages import FAILURE_MARK, Page, PageReader, Section
from foveal.cli.convert.plan import Plan
from foveal.cli.convert.store import PageStore
from foveal.cli.loop import first_error
from foveal.cli.terminal import escaped, for_stdout
from foveal.errors import RequestError
from foveal.mm.formats import is_video


class _Place(NamedTuple):
    source: str
    page: int | None = None
    key: str | None = None  # in the store
    digest: str | None = None  # of the source
    was_stored: bool = False  # before this run came to it
    fault: str | None = None  # of a source that could not be opened


@dataclass
class Converter:
    plan: Plan
    opener: Opener
    reader: PageReader
    store: PageStore
    progress: Progress
    counts: Counter[str] = field(default_factory=Counter)

    async def run(self, concurrency: int) -> None:
        documents = asyncio.Semaphore(concurrency)
        self._page_limit = asyncio.Semaphore(concurrency)
        with first_error():
            async with asyncio.TaskGroup() as tasks:
                for target, sources in self.plan.documents.items():
                    await documents.acquire()
                    task = tasks.create_task(self._do_document(target, sources))
                    task.add_done_callback(lambda _: documents.release())

    async def _do_document(self, target: Path | None, sources: list[str]) -> None:
        places = []
        async with asyncio.TaskGroup() as tasks:
            for source in sources:
                places += await self._begin_source(source, tasks)
        if not any(place.key for place in places):
            return
        if target is None:
            await asyncio.to_thread(self._print, places)
            return
        note = await asyncio.to_thread(self._save, target, sources, places)
        if note:
            show_status("")
            print(escaped(f"{target}: {note}"), file=sys.stderr)

    async def _begin_source(self, source: str, tasks: asyncio.TaskGroup) -> list[_Place]:
        try:
            opened = await self.opener.open(source)
            if is_video(opened.file.data):
                raise RequestError("it is a video, which has no pages. Use describe-image.")
        except RequestError as error:
            place = _Place(source, fault=explained(error))
            self._count(place, place.fault)
            return [place]
        self.progress.expect(len(opened.pages) - 1)
        places = []
        for page in opened.pages:
            picture = Picture(opened.file, page)
            key = self.store.key_of(picture)
            place = _Place(
                source=source,
                page=page,
                key=key,
                digest=opened.file.digest.hex(),
                was_stored=key in self.store and not self.store[key].fault,
            )
            places.append(place)
            if place.was_stored:
                self.counts["done before"] += 1
                self.progress.expect(-1)
                continue
            await self._page_limit.acquire()
            task = tasks.create_task(self._do_page(place, key, picture))
            task.add_done_callback(lambda _: self._page_limit.release())
        return places

    async def _do_page(self, place: _Place, key: str, picture: Picture) -> None:
        read_text = self.opener.decoders.read_text
        try:
            text_layer = await asyncio.to_thread(read_text, picture.file, picture.page)
            page = await self.reader.read(picture, text_layer)
        except RequestError as error:
            page = Page("", explained(error))
        self.store.add(key, page)
        self._count(place, page.fault)

    def _count(self, place: _Place, fault: str | None) -> None:
        self.counts["failed" if fault else "converted"] += 1
        if fault:
            self.progress.report(place.source, place.page, _sentence(fault), is_error=True)
        self.progress.advance()

    def _print(self, places: list[_Place]) -> None:
        show_status("")
        sys.stdout.writelines(map(for_stdout, self._render(places, "document")))

    def _save(self, target: Path, sources: list[str], places: list[_Place]) -> str | None:
        whole_pages = []
        has_text = False
        for place in places:
            page = self._page_at(place)
            has_text = has_text or bool(page.text)
            if place.key and not page.fault:
                whole_pages.append(place.key)
        document = Document(
            pieces=self._render(places, target.stem),
            sources=sources,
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
