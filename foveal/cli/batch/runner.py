"""Asks about many sources, a limited number at a time. A bad source fails alone."""

import asyncio
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from foveal.cli.batch.asker import Asker, Picture, ask_patiently, explained
from foveal.cli.batch.inputs import STDIN, identity, may_have_pages
from foveal.cli.batch.journal import Row
from foveal.cli.batch.opener import Opened, Opener
from foveal.cli.batch.progress import Progress
from foveal.cli.batch.question import Question
from foveal.cli.batch.results import Results
from foveal.cli.batch.sidecars import Sidecars
from foveal.cli.batch.table import Table
from foveal.cli.loop import first_error
from foveal.errors import EngineError, FovealError, RequestError, UnavailableError
from foveal.protocol.chat import MediaFile


@dataclass
class Runner:
    asker: Asker
    opener: Opener
    question: Question
    progress: Progress
    sidecars: Sidecars | None
    table: Table | None
    results: Results | None = None
    lengthens_cut: bool = False  # an answer that was cut gets twice the tokens
    counts: Counter[str] = field(default_factory=Counter)

    async def run(self, sources: Sequence[str], concurrency: int, first: Opened | None) -> None:
        """Asks about every source. `first` is the first of them, if it is already open."""
        files, self._item_limit = asyncio.Semaphore(concurrency), asyncio.Semaphore(concurrency)
        with first_error():
            async with asyncio.TaskGroup() as tasks:
                for source in sources:
                    await files.acquire()
                    task = tasks.create_task(self._do_source(source, first))
                    task.add_done_callback(lambda _: files.release())
                    first = None

    async def _do_source(self, source: str, opened: Opened | None) -> None:
        # Which sidecars a document has depends on its pages, so it is opened first.
        is_judged_by_page = not self.results and may_have_pages(source)
        if not is_judged_by_page and self._skips(source, None):
            return
        try:
            opened = opened or await self.opener.open(source)
        except (RequestError, UnavailableError) as error:
            self._fail(source, None, error)
            return
        self.progress.expect(len(opened.pages) - 1)
        async with asyncio.TaskGroup() as tasks:
            for page in opened.pages:
                if not ((page or is_judged_by_page) and self._skips(source, page)):
                    await self._item_limit.acquire()
                    task = tasks.create_task(self._do_item(source, opened.file, page))
                    task.add_done_callback(lambda _: self._item_limit.release())

    def _skips(self, source: str, page: int | None) -> bool:
        key, results, sidecars = (identity(source), page), self.results, self.sidecars
        # Standard input differs on each run.
        if results and key in results.done and source != STDIN:
            try:
                if sidecars and sidecars.is_wanted(source, page):
                    sidecars.write(source, page, results.text_of(key))
            except RequestError as error:
                self.counts["failed"] += 1
                self.progress.report(source, page, str(error), is_error=True)
        elif results or not sidecars or sidecars.is_wanted(source, page):
            return False
        elif self.table:
            self.table.add(_place(source, page) | {"text": sidecars.read(source, page)})
        self.counts["done before"] += 1
        self.progress.expect(-1)
        return True

    async def _do_item(self, source: str, file: MediaFile, page: int | None) -> None:
        question, cut = self.question, self._cut_answer(source, page)
        if cut and self.lengthens_cut:
            longer = 2 * cut.get("usage", {}).get("completion_tokens", 0)
            question = replace(question, max_tokens=max(question.max_tokens, longer))
        try:
            answer = await ask_patiently(self.asker, question.as_request([Picture(file, page)]))
            if question.schema is not None and answer.finish_reason == "length":
                raise RequestError(f"the JSON was cut off. Raise {question.limit_of(answer)}.")
            text = answer.text.strip()
            if self.sidecars:
                self.sidecars.write(source, page, text, cut["text"] if cut else None)
        except (RequestError, EngineError) as error:
            self._fail(source, page, error)
            return
        self._record(
            source, page, text=text, finish_reason=answer.finish_reason, usage=answer.usage
        )
        self.counts["answered"] += 1
        self.counts["cut off"] += answer.finish_reason == "length"
        if not (self.results or self.sidecars or self.table):
            self.progress.report(source, page, text)

    def _cut_answer(self, source: str, page: int | None) -> Row | None:
        return self.results.cut.get((identity(source), page)) if self.results else None

    def _fail(self, source: str, page: int | None, error: FovealError) -> None:
        self._record(source, page, error=explained(error))
        self.counts["failed"] += 1
        self.progress.report(source, page, explained(error), is_error=True)

    def _record(self, source: str, page: int | None, **outcome: object) -> None:
        row = _place(source, page) | outcome
        if not ("error" in row and self._cut_answer(source, page)):  # which is better than none
            for output in filter(None, [self.results, self.table]):
                output.add(row)
        self.progress.advance()


def _place(source: str, page: int | None) -> Row:
    return {"source": source} | ({"page": page} if page else {})
