"""Converts each page that is not in the store, and writes the documents. A bad one fails alone."""

import asyncio
import hashlib
import sys
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any

from foveal.cli.batch.inputs import Pages
from foveal.cli.batch.loader import MediaLoader
from foveal.cli.batch.runner import Runner
from foveal.cli.client.base import explained
from foveal.cli.convert.citations import cite
from foveal.cli.convert.figures import FigureKeeper, KeptFigure
from foveal.cli.convert.outputs import Document, save
from foveal.cli.convert.pages import Page, PageReader, is_empty
from foveal.cli.convert.plan import Plan
from foveal.cli.convert.report import describe_page
from foveal.cli.convert.sections import FAILURE_MARK, Section
from foveal.cli.convert.store import PageStore
from foveal.cli.terminal import escaped, for_stdout, name_of, say, show_status
from foveal.errors import EngineError, RequestError
from foveal.mm.boxes import PagePart
from foveal.mm.formats import is_video
from foveal.protocol.chat import MediaFile


@dataclass
class _Place:
    """A page's place in an output, or that of a source that could not be read."""

    source: str
    part: PagePart | None = None  # None for an image, which has no pages
    key: str | None = None  # in the store
    digest: str | None = None  # of the source
    was_stored: bool = False  # before this run came to it
    fault: str | None = None  # why the source could not be read
    figures: list[KeptFigure] = field(default_factory=list)
    figure_fault: str | None = None

    @property
    def number(self) -> int | None:
        """The page to cite."""
        if self.fault:
            return None
        return self.part.number if self.part else 1

    @property
    def name(self) -> str:
        return name_of(cite(self.source), self.part.number if self.part else None)

    @property
    def short_name(self) -> str:
        return name_of(Path(cite(self.source)).name, self.part.number if self.part else None)


@dataclass(frozen=True)
class _Item:
    """A page to convert."""

    place: _Place
    key: str
    file: MediaFile
    page: int | None  # as the decoders count them, with each part of a long page as one

    @property
    def name(self) -> str:
        return self.place.name


@dataclass
class ConvertJob:
    runner: Runner
    plan: Plan
    pages: Pages
    loader: MediaLoader
    reader: PageReader
    store: PageStore
    figure_keeper: FigureKeeper | None
    _places: dict[Path | None, list[_Place]] = field(default_factory=dict)  # for a report

    async def convert_document(self, target: Path | None) -> None:
        places: list[_Place] = []
        if self.plan.report:
            self._places[target] = places
        await self.runner.run_items(self._pending_items(target, places), self._convert)
        if not any(place.key for place in places):
            return
        if target is None:
            await asyncio.to_thread(self._print, places)
            return
        note = await asyncio.to_thread(self._save, target, places)
        if note:
            say(f"{target}: {note}")

    def list_report_rows(self) -> list[dict[str, Any]]:
        """Returns a row for each page that has been read so far, in the order of the inputs."""
        rows = []
        for place in chain.from_iterable(self._places.values()):
            if place.key is None or place.key in self.store:
                page = self._page_at(place)
                page = page._replace(fault=page.fault or place.figure_fault)
                rows.append(describe_page(cite(place.source), place.number, page))
        return rows

    async def _pending_items(
        self, target: Path | None, places: list[_Place]
    ) -> AsyncIterator[_Item]:
        """Yields a document's pages that are not stored, and lists all of them in `places`."""
        for source in self.plan.documents[target]:
            try:
                items = await self._open(source)
            except RequestError as error:
                places.append(_Place(source, fault=explained(error)))
                self.runner.fail(places[-1].name, _sentence(explained(error)))
                continue
            self.runner.progress.expect(len(items) - 1)
            for item in items:
                places.append(item.place)
                item.place.was_stored = item.key in self.store and not self.store[item.key].fault
                if not item.place.was_stored:
                    yield item
                    continue
                await self._keep_figures(item)
                if item.place.figure_fault:
                    self.runner.fail(item.name, item.place.figure_fault)
                else:
                    self.runner.skip()

    async def _open(self, source: str) -> list[_Item]:
        """Returns a source's selected pages. A long page is selected with all of its parts."""
        media = await self.loader.load(source)
        file = media.file
        if is_video(file.data):
            raise RequestError("it is a video, which has no pages. Use describe-image.")
        selected: dict[int | None, PagePart | None] = {None: None}
        if media.num_pages:
            parts = await self.loader.list_parts(file)
            self.pages.check_any(parts[-1].number)
            numbered = enumerate(parts, 1)
            selected = {page: part for page, part in numbered if part.number in self.pages}
        items = []
        for page, part in selected.items():
            key = self.store.key_of(file, page)
            items.append(_Item(_Place(source, part, key, file.digest.hex()), key, file, page))
        return items

    async def _convert(self, item: _Item) -> str | None:
        """Reads a page and stores it. Returns the cause if it is not whole."""
        page = await self.reader.read(item.file, item.page)
        self.store.add(item.key, page)
        if is_empty(page.text) and not page.fault:
            say(f"note: {item.name}: the model found nothing on it.")
        await self._keep_figures(item)
        return _sentence(page.fault) if page.fault else item.place.figure_fault

    async def _keep_figures(self, item: _Item) -> None:
        """Saves and describes a stored page's figures, and notes the cause if that fails."""
        keeper = self.figure_keeper
        if not keeper:
            return
        place = item.place
        try:
            cutouts = await keeper.cut_out(self.store[item.key].text, item.file, item.page)
        except RequestError as error:
            place.figure_fault = _sentence(explained(error))
            return
        for image, size in cutouts:
            path = keeper.save(image, cite(place.source), place.number or 1)
            description = None
            try:
                if keeper.describer:
                    description = await keeper.describer.describe(image)
            except (RequestError, EngineError) as error:
                place.figure_fault = f"a figure was not described: {_sentence(explained(error))}"
            place.figures.append(KeptFigure(path, size, description))

    def _print(self, places: list[_Place]) -> None:
        show_status("")
        sys.stdout.writelines(map(for_stdout, self._render(places, Path("document"))))

    def _save(self, target: Path, places: list[_Place]) -> str | None:
        whole_pages = []
        has_text = False
        for place in places:
            page = self._page_at(place)
            has_text = has_text or bool(page.text or page.added)
            if place.key and (page.is_poor or not page.fault):  # the layer has completed a poor one
                whole_pages.append(place.key)
        figures = [figure.seen_from(target.parent) for place in places for figure in place.figures]
        document = Document(
            pieces=self._render(places, target),
            sources=self.plan.documents[target],
            inputs=list(dict.fromkeys(place.digest for place in places if place.digest)),
            pages=whole_pages,
            figures=hashlib.sha256(ascii(figures).encode()).hexdigest() if figures else "",
            is_whole=len(whole_pages) == len(places),
            has_text=has_text,
            has_stored_pages=any(place.was_stored for place in places),
        )
        return save(document, target, self.store, is_named=not self.plan.is_folder)

    def _render(self, places: list[_Place], target: Path) -> Iterator[str]:
        from foveal.cli.convert.documents import render  # Docling takes a second to import

        sections = (self._section_at(place, target.parent) for place in places)
        return render(sections, self.plan.form, name_of(target.stem))

    def _page_at(self, place: _Place) -> Page:
        return self.store[place.key] if place.key else Page("", place.fault)

    def _section_at(self, place: _Place, folder: Path) -> Section:
        page = self._page_at(place)
        mark = None
        if page.fault:
            mark = f"[{FAILURE_MARK}: {place.short_name}: {escaped(_sentence(page.fault))}]"
        return Section(
            text=page.text,
            mark=mark,
            source=cite(place.source),
            page=place.number,
            part=(place.part or PagePart(1)).box,
            added=page.added,
            figures=tuple(figure.seen_from(folder) for figure in place.figures),
            digest=place.digest,
        )


def _sentence(fault: str) -> str:
    return fault.removesuffix(".") + "."
