"""Runs describe-image. A single answer is streamed, and anything more is a batch."""

import sys
from contextlib import ExitStack, aclosing, closing
from dataclasses import dataclass, replace

from foveal.cli.batch.asker import Picture, explained
from foveal.cli.batch.askers import open_asker
from foveal.cli.batch.inputs import Pages, identity
from foveal.cli.batch.opener import Opened, Opener
from foveal.cli.batch.printer import Printer
from foveal.cli.batch.progress import Progress, name_of, show_status
from foveal.cli.batch.question import Question
from foveal.cli.batch.results import Key, Results
from foveal.cli.batch.runner import Runner
from foveal.cli.batch.sidecars import Sidecars
from foveal.cli.batch.table import Table
from foveal.cli.client import Target
from foveal.cli.terminal import escaped
from foveal.config.settings import DEFAULT_PROMPT, Settings
from foveal.errors import RequestError


@dataclass(frozen=True)
class Command:
    sources: list[str]
    skipped_note: str  # about what else their folders hold
    is_lone: bool  # one file or link was named, and its answer goes to standard output
    is_together: bool
    question: Question
    has_default_prompt: bool
    has_default_length: bool
    settings: Settings
    server: Target | None
    pages: Pages
    output: str | None
    retries_cut: bool
    sidecars: Sidecars | None
    table: Table | None
    concurrency: int

    async def run(self) -> int:
        """Answers about every source, and returns the exit status."""
        async with aclosing(Opener(self.settings, self.pages)) as opener:
            try:
                if self.is_together:
                    self._report_skipped()
                    return await self._stream(opener, await opener.open_all(self.sources))
                first = await opener.open(self.sources[0]) if self.is_lone else None
                if not (first and first.pages == [None]):
                    return await self._batch(opener, first)
                if 1 not in self.pages:
                    raise RequestError("it has 1 page, which --pages does not select.")
                return await self._stream(opener, [Picture(first.file)])
            except RequestError as error:
                cause, name = explained(error), name_of(self.sources[0])
                is_named = self.is_together or cause[:2] == "--"
                raise RequestError(cause if is_named else f"{name}: {cause}") from None
            finally:
                show_status("")

    async def _stream(self, opener: Opener, pictures: list[Picture]) -> int:
        async with aclosing(open_asker(self.settings, self.server, opener, show_status)) as asker:
            await asker.name_model()
            answer = await Printer().ask(asker, self.question.as_request(pictures))
        if answer.finish_reason != "length":
            return 0
        limit = self.question.limit_of(answer)
        print(f"[cut off after {answer.completion_tokens} tokens by {limit}]", file=sys.stderr)
        return int(self.question.schema is not None)  # incomplete JSON is a failure

    async def _batch(self, opener: Opener, first: Opened | None) -> int:
        progress = Progress(len(self.sources))
        asker = open_asker(self.settings, self.server, opener, progress.set_status)
        runner = Runner(
            asker=asker,
            opener=opener,
            question=self.question,
            progress=progress,
            sidecars=self.sidecars,
            table=self.table,
            retries_cut=self.retries_cut,
            lengthens_cut=self.has_default_length,
        )
        async with aclosing(asker):
            model = await asker.name_model()
            with ExitStack() as stack:
                if self.output:
                    results = stack.enter_context(closing(self._resume(self.output, model)))
                    runner.results = results
                    runner.question = replace(self.question, prompt=results.asked["prompt"])
                    if results.is_stored:
                        runner.table = None  # it is filled from the file, at the end
                is_finished = False
                try:
                    with progress.ticking():
                        await runner.run(self.sources, self.concurrency, first)
                    is_finished = True
                finally:
                    if self.table:
                        _save_table(self.table, runner, is_finished)
        self._report_skipped()
        if runner.old_sidecars:
            print(_describe_old_sidecars(runner.old_sidecars), file=sys.stderr)
        counts = runner.counts
        cut = f" ({counts['cut off']} cut off at the length limit)" if counts["cut off"] else ""
        others = [f", {counts[name]} {name}" for name in ("done before", "failed") if counts[name]]
        print(f"{counts['answered']} answered{cut}{''.join(others)}.", file=sys.stderr)
        return int(counts["failed"] > 0)

    def _report_skipped(self) -> None:
        if self.skipped_note:
            print(self.skipped_note, file=sys.stderr)

    def _resume(self, path: str, model: str) -> Results:
        named = set(map(identity, self.sources))

        def is_named(key: Key) -> bool:
            return key[0] in named and (key[1] is None or key[1] in self.pages)

        # A file that was begun with the plain prompt as the default goes on with it.
        other_prompt = DEFAULT_PROMPT if self.has_default_prompt else None
        asked = self.question.as_asked(model)
        return Results(path, asked, other_prompt, is_named)


def _describe_old_sidecars(sources: list[str]) -> str:
    others = f" and {len(sources) - 1:,} more" if len(sources) > 1 else ""
    return escaped(
        f"note: {sources[0]}{others} changed after the sidecar was written. As that may have been "
        "edited, it is kept; --overwrite replaces it."
    )


def _save_table(table: Table, runner: Runner, is_finished: bool) -> None:
    results = runner.results
    if results and results.is_stored:
        for file, row in results.rows():
            table.add(file, row, is_outdated=results.is_outdated(file, row))
    path = table.save(is_finished, has_new_answers=runner.counts["answered"] > 0)
    if path == table.path or not (path or is_finished):
        return
    note = f"note: {table.path} is unchanged, as it has answers that this run did not get."
    if path:
        note += f" This run's are in {path}."
    print(escaped(note), file=sys.stderr)
