"""Runs describe-image. A single answer is streamed, and anything more is a batch."""

from contextlib import ExitStack, aclosing, closing
from dataclasses import dataclass, replace

from foveal.cli.batch.inputs import Pages, identity
from foveal.cli.batch.loader import Media, MediaLoader
from foveal.cli.batch.progress import Progress
from foveal.cli.batch.question import Question
from foveal.cli.batch.runner import Runner
from foveal.cli.client import open_client
from foveal.cli.client.base import Client, explained
from foveal.cli.client.http import ServedModel, Target
from foveal.cli.client.printer import Printer
from foveal.cli.describe.job import DescribeJob
from foveal.cli.describe.results import Key, Results, as_asked
from foveal.cli.describe.sidecars import Sidecars
from foveal.cli.describe.table import Table
from foveal.cli.terminal import escaped, name_of, say, show_status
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
        async with aclosing(MediaLoader(self.settings, self.pages)) as loader:
            try:
                return await self._run(loader)
            except RequestError as error:
                cause = explained(error)
                if not (self.is_together or cause.startswith("--")):
                    cause = f"{name_of(self.sources[0])}: {cause}"
                raise RequestError(cause) from None
            finally:
                show_status("")

    async def _run(self, loader: MediaLoader) -> int:
        if self.is_together:
            self._report_skipped()
            return await self._stream(loader)
        if not self.is_lone:
            return await self._batch(loader, loaded={})
        media = await loader.load(self.sources[0])
        if media.num_pages:
            return await self._batch(loader, loaded={self.sources[0]: media})
        if 1 not in self.pages:
            raise RequestError("it has 1 page, which --pages does not select.")
        return await self._stream(loader, media)

    async def _stream(self, loader: MediaLoader, media: Media | None = None) -> int:
        """Prints one answer: about `media`, or else about all the sources together."""
        async with aclosing(open_client(self.settings, self.server, show_status)) as client:
            if media:
                files = [media.file]
            else:
                files = await loader.load_all(self.sources, client.max_images)
            if self.question.choices:
                answer = await client.decide(self.question.as_decision(files))
                print(escaped(answer.text) + answer.percentage)
                return 0
            answer = await Printer().ask(client, self.question.as_request(files))
        if answer.finish_reason != "length":
            return 0
        limit = self.question.limit_of(answer)
        say(f"[cut off after {answer.completion_tokens} tokens by {limit}]")
        return 0 if self.question.schema is None else 1  # incomplete JSON is a failure

    async def _batch(self, loader: MediaLoader, loaded: dict[str, Media]) -> int:
        with closing(Progress(len(self.sources))) as progress:
            runner = Runner(progress, self.concurrency)
            client = open_client(self.settings, self.server, progress.set_status)
            async with aclosing(client):
                job = await self._run_job(runner, client, loader, loaded)
        self._report_skipped()
        if job.changed_sources:
            _report_old_sidecars(job.changed_sources)
        if job.num_cut:
            return runner.summarise(f"answered ({job.num_cut:,} cut off at the length limit)")
        return runner.summarise("answered")

    async def _run_job(
        self, runner: Runner, client: Client, loader: MediaLoader, loaded: dict[str, Media]
    ) -> DescribeJob:
        model = await client.find_model()
        with ExitStack() as stack:
            results = None
            question = self.question
            if self.output:
                results = stack.enter_context(closing(self._resume(self.output, model)))
                question = replace(question, prompt=results.asked["prompt"])
            job = DescribeJob(
                runner=runner,
                client=client,
                loader=loader,
                question=question,
                results=results,
                sidecars=self.sidecars,
                # Results that can be read again fill the table at the end.
                table=None if results and results.is_stored else self.table,
                retries_cut=self.retries_cut,
                lengthens_cut=self.has_default_length,
                loaded=loaded,
            )
            is_finished = False
            try:
                await runner.run_inputs(self.sources, job.describe_source)
                is_finished = True
            finally:
                if self.table:
                    _save_table(self.table, job, is_finished)
        return job

    def _report_skipped(self) -> None:
        if self.skipped_note:
            say(self.skipped_note)

    def _resume(self, path: str, model: ServedModel) -> Results:
        named = set(map(identity, self.sources))

        def is_named(key: Key) -> bool:
            file, page = key
            return file in named and (page is None or page in self.pages)

        # A file that was begun with the plain prompt as the default goes on with it.
        other_prompt = DEFAULT_PROMPT if self.has_default_prompt else None
        asked = as_asked(self.question, model)
        return Results(path, asked, other_prompt, is_named)


def _report_old_sidecars(sources: list[str]) -> None:
    others = f" and {len(sources) - 1:,} more" if len(sources) > 1 else ""
    say(
        f"note: {sources[0]}{others} changed after the sidecar was written. As that may have been "
        "edited, it is kept; --overwrite replaces it."
    )


def _save_table(table: Table, job: DescribeJob, is_finished: bool) -> None:
    results = job.results
    if results and results.is_stored:
        for file, row in results.rows():
            table.add(file, row, is_outdated=results.is_outdated(file, row))
    path = table.save(is_finished, has_new_answers=job.runner.num_done > 0)
    if path == table.path or not (path or is_finished):
        return
    note = f"note: {table.path} is unchanged, as it has answers that this run did not get."
    if path:
        note += f" This run's are in {path}."
    say(note)
