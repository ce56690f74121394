"""Asks about many sources, a limited number at a time. A bad source fails alone."""

import asyncio
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from foveal.cli.batch.asker import Asker, Picture, ask_patiently, explained
from foveal.cli.batch.inputs import identity, may_have_pages
from foveal.cli.batch.journal import Row
from foveal.cli.batch.opener import Opened, Opener
from foveal.cli.batch.progress import Progress
from foveal.cli.batch.question import Question
from foveal.cli.batch.results import Results, StoredAnswer
from foveal.cli.batch.sidecars import Sidecars
from foveal.cli.batch.table import Table
from foveal.cli.batch.versions import Version, read_stamp, read_version
from foveal.cli.loop import first_error
from foveal.errors import EngineError, FovealError, RequestError, UnavailableError
from foveal.protocol.chat import MediaFile

_ANSWER_FIELDS = ("text", "finish_reason", "usage")


@dataclass(frozen=True)
class Item:
    """An image, a video or one page of a document."""

    source: str
    page: int | None = None
    version: Version | None = None  # of a local file that has been read

    def as_row(self) -> Row:
        return {"source": self.source} | ({"page": self.page} if self.page else {})


@dataclass
class Runner:
    asker: Asker
    opener: Opener
    question: Question
    progress: Progress
    sidecars: Sidecars | None
    table: Table | None
    results: Results | None = None
    retries_cut: bool = False
    lengthens_cut: bool = False  # an answer that was cut gets twice the tokens
    counts: Counter[str] = field(default_factory=Counter)
    old_sidecars: list[str] = field(default_factory=list)  # the sources that are newer than theirs

    async def run(self, sources: Sequence[str], concurrency: int, first: Opened | None) -> None:
        """Asks about every source. `first` is the first of them, if it is already open."""
        file_limit = asyncio.Semaphore(concurrency)
        self._item_limit = asyncio.Semaphore(concurrency)
        with first_error():
            async with asyncio.TaskGroup() as tasks:
                for source in sources:
                    await file_limit.acquire()
                    task = tasks.create_task(self._do_source(source, first))
                    task.add_done_callback(lambda _: file_limit.release())
                    first = None

    async def _do_source(self, source: str, opened: Opened | None) -> None:
        stamp = read_stamp(source)  # before the content, so that an edit between them shows
        if stamp and self.results and self.results.lacks_version(source):
            first_seen = await asyncio.to_thread(read_version, source, stamp)
            if first_seen:
                self.results.adopt(source, first_seen)
        if self._skips_unopened(source, stamp):
            return
        try:
            opened = opened or await self.opener.open(source)
        except (RequestError, UnavailableError) as error:
            self._fail(Item(source), error)
            return
        version = Version(opened.file.digest.hex(), stamp) if stamp else None
        if self.results and version:
            self.results.note_version(source, version)
        self.progress.expect(len(opened.pages) - 1)
        async with asyncio.TaskGroup() as tasks:
            for page in opened.pages:
                item = Item(source, page, version)
                if not self._skips(item):
                    await self._item_limit.acquire()
                    task = tasks.create_task(self._do_item(item, opened.file))
                    task.add_done_callback(lambda _: self._item_limit.release())
        if self.results:
            self.results.retire_lost_pages(source, set(opened.pages), self.opener.pages)

    def _skips_unopened(self, source: str, stamp: str | None) -> bool:
        """Skips an image that is known to be done without reading it."""
        if not self.results:
            # Which sidecars a document has depends on its pages.
            return not may_have_pages(source) and self._skips(Item(source))
        answer = self.results.find(source, None)
        may_have_changed = bool(answer and answer.sha256 and stamp and stamp != answer.stamp)
        return not may_have_changed and self._skips(Item(source))

    def _skips(self, item: Item) -> bool:
        """Counts an item as done if an earlier run has answered it, and says whether it has."""
        if self.results:
            is_done = self._takes_stored_answer(item, self.results)
        else:
            is_done = self._takes_sidecar(item)
        if is_done:
            self.counts["done before"] += 1
            self.progress.expect(-1)
        return is_done

    def _takes_sidecar(self, item: Item) -> bool:
        if not self.sidecars or self.sidecars.is_wanted(item.source, item.page):
            return False
        self._check_sidecar(item)
        if self.table:
            text = self.sidecars.read(item.source, item.page)
            self.table.add(identity(item.source), item.as_row() | {"text": text})
        return True

    def _takes_stored_answer(self, item: Item, results: Results) -> bool:
        answer = self._own_answer(item)
        is_copied = answer is None
        if is_copied and item.version:
            answer = results.find_copy(item.version, item.page)
        if answer is None or (answer.is_cut and self.retries_cut):
            return False
        if not (is_copied or self.sidecars):
            return True
        row = results.row_of(answer)
        try:
            self._write_sidecar(item, row["text"])
        except RequestError as error:
            self.counts["failed"] += 1
            self.progress.report(item.source, item.page, str(error), is_error=True)
        if is_copied:
            fields = {name: row[name] for name in _ANSWER_FIELDS if name in row}
            results.add(item.as_row() | fields, item.version)
        return True

    def _own_answer(self, item: Item) -> StoredAnswer | None:
        """Returns the stored answer about this item's path, unless the file has changed."""
        answer = self.results.find(item.source, item.page) if self.results else None
        return answer if answer and answer.is_about(item.version) else None

    async def _do_item(self, item: Item, file: MediaFile) -> None:
        question = self.question
        cut_answer = self._own_answer(item)  # no other is asked for again
        if cut_answer and self.results and self.lengthens_cut:
            usage = self.results.row_of(cut_answer).get("usage", {})
            longer = 2 * usage.get("completion_tokens", 0)
            question = replace(question, max_tokens=max(question.max_tokens, longer))
        try:
            request = question.as_request([Picture(file, item.page)])
            answer = await ask_patiently(self.asker, request)
            if question.schema is not None and answer.finish_reason == "length":
                raise RequestError(f"the JSON was cut off. Raise {question.limit_of(answer)}.")
            text = answer.text.strip()
            self._write_sidecar(item, text)
            self._check_sidecar(item)
        except (RequestError, EngineError) as error:
            self._fail(item, error, is_recorded=not cut_answer)  # which is better than none
            return
        fields = {"text": text, "finish_reason": answer.finish_reason, "usage": answer.usage}
        self._record(item.as_row() | fields, item.version)
        self.counts["answered"] += 1
        if answer.finish_reason == "length":
            self.counts["cut off"] += 1
        self.progress.advance()
        if not (self.results or self.sidecars or self.table):
            self.progress.report(item.source, item.page, text)

    def _write_sidecar(self, item: Item, text: str) -> None:
        """Writes a missing sidecar, or replaces one that still holds the earlier answer."""
        if not self.sidecars:
            return
        earlier_text = None
        if self.results:
            earlier = self.results.find(item.source, item.page)
            earlier_text = self.results.row_of(earlier)["text"] if earlier else None
        if text != earlier_text or self.sidecars.is_wanted(item.source, item.page):
            self.sidecars.write(item.source, item.page, text, in_place_of=earlier_text)

    def _check_sidecar(self, item: Item) -> None:
        if self.sidecars and self.sidecars.is_older_than_source(item.source, item.page):
            self.old_sidecars.append(item.source)

    def _fail(self, item: Item, error: FovealError, is_recorded: bool = True) -> None:
        if is_recorded:
            self._record(item.as_row() | {"error": explained(error)}, None)
        self.counts["failed"] += 1
        self.progress.advance()
        self.progress.report(item.source, item.page, explained(error), is_error=True)

    def _record(self, row: Row, version: Version | None) -> None:
        if self.results:
            self.results.add(row, version)
        if self.table:
            self.table.add(identity(row["source"]), row)
