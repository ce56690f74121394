"""Answers about each image, video and page that an earlier run has not. A bad one fails alone."""

import asyncio
from collections.abc import AsyncIterator
from dataclasses import dataclass, field, replace

from foveal.cli.batch.inputs import identity, may_have_pages
from foveal.cli.batch.journal import Row
from foveal.cli.batch.loader import Media, MediaLoader
from foveal.cli.batch.question import Question
from foveal.cli.batch.runner import Runner
from foveal.cli.client.base import Client, explained
from foveal.cli.describe.results import Results, StoredAnswer
from foveal.cli.describe.sidecars import Sidecars
from foveal.cli.describe.table import Table
from foveal.cli.describe.versions import Version, read_stamp, read_version
from foveal.cli.terminal import escaped, name_of, say, show_status
from foveal.errors import EngineError, RequestError, UnavailableError
from foveal.protocol.chat import MediaFile

_ANSWER_FIELDS = ("text", "probabilities", "confidence", "finish_reason", "usage")


@dataclass(frozen=True)
class Item:
    """An image, a video or one page of a document."""

    source: str
    page: int | None = None
    version: Version | None = None  # of a local file that has been read

    @property
    def name(self) -> str:
        return name_of(self.source, self.page)

    def as_row(self) -> Row:
        return {"source": self.source, "page": self.page} if self.page else {"source": self.source}


@dataclass
class DescribeJob:
    runner: Runner
    client: Client
    loader: MediaLoader
    question: Question
    results: Results | None
    sidecars: Sidecars | None
    table: Table | None
    retries_cut: bool
    lengthens_cut: bool  # an answer that was cut gets twice the tokens
    loaded: dict[str, Media]  # the sources that have been read already
    num_cut: int = 0
    changed_sources: list[str] = field(default_factory=list)  # since their sidecars were written

    async def describe_source(self, source: str) -> None:
        stamp = read_stamp(source)  # before the content, so that an edit between them shows
        if stamp and self.results and self.results.lacks_version(source):
            first_seen = await asyncio.to_thread(read_version, source, stamp)
            if first_seen:
                self.results.adopt(source, first_seen)
        if self._may_skip_unread(source, stamp) and self._resume(Item(source)):
            self.runner.skip()
            return
        try:
            media = self.loaded.get(source) or await self.loader.load(source)
        except (RequestError, UnavailableError) as error:
            self._record({"source": source, "error": explained(error)})
            self.runner.fail(name_of(source), explained(error))
            return
        version = Version(media.file.digest.hex(), stamp) if stamp else None
        if self.results and version:
            self.results.note_version(source, version)
        items = self._pending_items(source, media, version)
        await self.runner.run_items(items, lambda item: self._describe(item, media.file))
        if self.results:
            self.results.retire_lost_pages(source, set(media.pages), self.loader.pages)
        if self.sidecars:
            _report_lost_pages(source, self.sidecars.beyond_page(source, media.num_pages))

    async def _pending_items(
        self, source: str, media: Media, version: Version | None
    ) -> AsyncIterator[Item]:
        self.runner.progress.expect(len(media.pages) - 1)
        for page in media.pages:
            item = Item(source, page, version)
            if self._resume(item):
                self.runner.skip()
            else:
                yield item

    def _may_skip_unread(self, source: str, stamp: str | None) -> bool:
        """Says whether what is stored about a source can be trusted without reading it."""
        if not self.results:
            return not may_have_pages(source)  # a document's sidecars depend on its pages
        answer = self.results.find(source, None)
        return not (answer and answer.sha256 and stamp and stamp != answer.stamp)

    def _resume(self, item: Item) -> bool:
        """Carries an earlier run's answer into the outputs, and says whether there is one."""
        if self.results:
            return self._resume_from_results(item, self.results)
        return self._resume_from_sidecar(item)

    def _resume_from_sidecar(self, item: Item) -> bool:
        if not self.sidecars or self.sidecars.is_wanted(item.source, item.page):
            return False
        self._check_sidecar(item)
        if self.table:
            text = self.sidecars.read(item.source, item.page)
            self.table.add(identity(item.source), item.as_row() | {"text": text})
        return True

    def _resume_from_results(self, item: Item, results: Results) -> bool:
        answer = self._stored_answer(item)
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
            self.runner.progress.expect(1)
            self.runner.fail(item.name, str(error))
        if self.sidecars and self.sidecars.read(item.source, item.page) != row["text"]:
            self._check_sidecar(item)
        if is_copied:
            fields = {name: row[name] for name in _ANSWER_FIELDS if name in row}
            results.add(item.as_row() | fields, item.version)
        return True

    def _stored_answer(self, item: Item) -> StoredAnswer | None:
        """Returns the stored answer about this item's path, unless the file has changed."""
        answer = self.results.find(item.source, item.page) if self.results else None
        return answer if answer and answer.is_about(item.version) else None

    async def _describe(self, item: Item, file: MediaFile) -> str | None:
        """Asks about an item and records the outcome. Returns the cause if it failed."""
        cut_answer = self._stored_answer(item)  # no other is asked for again
        question = self._lengthened(cut_answer) if cut_answer else self.question
        try:
            answer = await question.ask(self.client, self.loader, file, item.page)
            if question.schema is not None and answer.finish_reason == "length":
                raise RequestError(f"the JSON was cut off. Raise {question.limit_of(answer)}.")
            text = answer.text.strip()
            self._write_sidecar(item, text)
        except (RequestError, EngineError) as error:
            if not cut_answer:  # which is better than none
                self._record(item.as_row() | {"error": explained(error)})
            return explained(error)
        self._check_sidecar(item)
        fields: Row = {"text": text, "finish_reason": answer.finish_reason, "usage": answer.usage}
        if answer.probabilities:
            fields["probabilities"] = answer.probabilities
            fields["confidence"] = answer.confidence
        self._record(item.as_row() | fields, item.version)
        if answer.finish_reason == "length":
            self.num_cut += 1
        if not (self.results or self.sidecars or self.table):
            show_status("")
            print(f"{item.name}:", escaped(text, keep="\n\t") + answer.percentage, flush=True)
        return None

    def _lengthened(self, cut_answer: StoredAnswer) -> Question:
        if not (self.results and self.lengthens_cut):
            return self.question
        usage = self.results.row_of(cut_answer).get("usage", {})
        max_tokens = max(self.question.max_tokens, 2 * usage.get("completion_tokens", 0))
        return replace(self.question, max_tokens=max_tokens)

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
            self.changed_sources.append(item.source)

    def _record(self, row: Row, version: Version | None = None) -> None:
        if self.results:
            self.results.add(row, version)
        if self.table:
            self.table.add(identity(row["source"]), row)


def _report_lost_pages(source: str, sidecar_names: list[str]) -> None:
    for name in sidecar_names:
        say(f"note: {name} is kept, though {name_of(source)} no longer has that page.")
