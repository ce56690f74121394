"""Asks about many sources, a limited number at a time. A bad source fails alone."""

import asyncio
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from foveal.cli.batch.inputs import STDIN, identity, may_have_pages
from foveal.cli.batch.journal import Row
from foveal.cli.batch.opener import Opened, Opener
from foveal.cli.batch.progress import Progress
from foveal.cli.batch.question import Answer, Asker, Question, Watcher
from foveal.cli.batch.results import Results
from foveal.cli.batch.sidecars import Sidecars
from foveal.errors import (
    ConfigError,
    EngineError,
    FovealError,
    OverloadedError,
    RequestError,
    UnavailableError,
)
from foveal.protocol.chat import MediaFile

# These errors would recur for every image, so they stop the run.
_FATAL_CODES = {
    *("invalid_grammar", "images_not_supported", "chat_template_error", "invalid_value"),
    *("invalid_api_key", "model_not_found", "not_found", "engine_failed"),
}
_RETRY_SECONDS = 120  # seconds to wait for a server that is full or restarting


@dataclass
class Runner:
    asker: Asker
    opener: Opener
    question: Question
    progress: Progress
    results: Results | None = None
    sidecars: Sidecars | None = None
    counts: Counter[str] = field(default_factory=Counter)

    async def run(self, sources: Sequence[str], concurrency: int, first: Opened | None) -> None:
        """Asks about every source. `first` is the first of them, if it is already open."""
        files, self._item_limit = asyncio.Semaphore(concurrency), asyncio.Semaphore(concurrency)
        try:
            async with asyncio.TaskGroup() as tasks:
                for source in sources:
                    await files.acquire()
                    task = tasks.create_task(self._do_source(source, first))
                    task.add_done_callback(lambda _: files.release())
                    first = None
        except ExceptionGroup as group:
            error: BaseException = group
            while isinstance(error, ExceptionGroup):
                error = error.exceptions[0]
            raise error from None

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
        self.counts["done before"] += 1
        self.progress.expect(-1)
        return True

    async def _do_item(self, source: str, file: MediaFile, page: int | None) -> None:
        try:
            answer = await self._ask(file, page)
            if self.question.schema is not None and answer.finish_reason == "length":
                raise RequestError(
                    f"the JSON was cut off. Raise {limit_of(answer, self.question)}."
                )
            text = answer.text.strip()
            if self.sidecars:
                self.sidecars.write(source, page, text)
        except (RequestError, EngineError) as error:
            self._fail(source, page, error)
            return
        self._record(
            source, page, text=text, finish_reason=answer.finish_reason, usage=answer.usage
        )
        self.counts["answered"] += 1
        self.counts["cut off"] += answer.finish_reason == "length"
        if not (self.results or self.sidecars):
            self.progress.report(source, page, text)

    async def _ask(self, file: MediaFile, page: int | None) -> Answer:
        deadline, was_retried = time.monotonic() + _RETRY_SECONDS, False
        while True:
            try:
                return await self.asker.ask(file, page, Watcher())
            except FovealError as error:
                if error.code in _FATAL_CODES:
                    raise ConfigError(explained(error)) from None
                if error.code == "out_of_memory":  # waiting would not help a large item
                    error = EngineError(str(error))
                # Retried once, as another request may have caused it.
                if isinstance(error, EngineError) and not was_retried:
                    deadline, was_retried = time.monotonic() + _RETRY_SECONDS, True
                elif not isinstance(error, OverloadedError | UnavailableError):
                    raise error
                if time.monotonic() > deadline:
                    raise
            await asyncio.sleep(1)

    def _fail(self, source: str, page: int | None, error: FovealError) -> None:
        self._record(source, page, error=explained(error))
        self.counts["failed"] += 1
        self.progress.report(source, page, explained(error), is_error=True)

    def _record(self, source: str, page: int | None, **outcome: object) -> None:
        place: Row = {"source": source} | ({"page": page} if page else {})
        if self.results:
            self.results.add(place | outcome)
        self.progress.advance()


def explained(error: FovealError) -> str:
    """Returns an error's message with flags in place of a request's field names."""
    cause = str(error).removeprefix(f"{error.param}: ")
    return f"--schema: {cause}" if (error.param or "").startswith("response_format") else cause


def limit_of(cut: Answer, question: Question) -> str:
    return "--max-tokens" if cut.completion_tokens == question.max_tokens else "--max-model-len"
