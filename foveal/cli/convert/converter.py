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
from foveal.cli.convert.documents import Section, render
from foveal.cli.convert.pages import Page, PageReader
from foveal.cli.convert.plan import Plan
from foveal.cli.convert.store import PageStore
from foveal.cli.files import replacing
from foveal.cli.loop import first_error
from foveal.cli.terminal import for_stdout
from foveal.errors import RequestError
from foveal.mm.formats import is_video


class _Place(NamedTuple):
    source: str
    page: int | None
    key: str | None  # in the store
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
        documents, self._page_limit = asyncio.Semaphore(concurrency), asyncio.Semaphore(concurrency)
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
        if any(place.key for place in places):  # or an earlier output would be lost for nothing
            await asyncio.to_thread(self._write, target, places)

    async def _begin_source(self, source: str, tasks: asyncio.TaskGroup) -> list[_Place]:
        try:
            opened = await self.opener.open(source)
            if is_video(opened.file.data):
                raise RequestError("it is a video, which has no pages. Use describe-image.")
        except RequestError as error:
            self._count(place := _Place(source, None, None, explained(error)), place.fault)
            return [place]
        self.progress.expect(len(opened.pages) - 1)
        places = []
        for picture in (Picture(opened.file, page) for page in opened.pages):
            places.append(place := _Place(source, picture.page, key := self.store.key_of(picture)))
            if key in self.store and not self.store[key].fault:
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

    def _write(self, target: Path | None, places: list[_Place]) -> None:
        pieces = render(self._sections(places), self.plan.form, (target or Path("document")).stem)
        if target is None:
            show_status("")
            sys.stdout.writelines(map(for_stdout, pieces))
            return
        with replacing(target, "--output") as file:
            file.writelines(pieces)

    def _sections(self, places: list[_Place]) -> Iterator[Section]:
        for source, number, key, fault in places:
            page = self.store[key] if key else Page("", fault)
            name = name_of(Path(source).name, number)
            mark = page.fault and f"[Not converted in full: {name}: {_sentence(page.fault)}]"
            yield Section(page.text, mark)


def _sentence(fault: str) -> str:
    return fault.removesuffix(".") + "."
