"""Runs describe-image. A single answer is streamed, and anything more is a batch."""

import sys
from contextlib import ExitStack, aclosing, closing
from dataclasses import dataclass, replace

from foveal.cli.batch.asker import Asker, Picture, explained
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
from foveal.config.settings import DEFAULT_PROMPT, Settings
from foveal.errors import RequestError


@dataclass(frozen=True)
class Command:
    sources: list[str]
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
        asker: Asker = open_asker(self.settings, self.server, opener, progress.set_status)
        runner = Runner(asker, opener, self.question, progress, self.sidecars, self.table)
        async with aclosing(asker):
            model = await asker.name_model()
            with ExitStack() as stack:
                if self.output:
                    runner.results = stack.enter_context(closing(self._resume(self.output, model)))
                    runner.question = replace(self.question, prompt=runner.results.asked["prompt"])
                    runner.lengthens_cut = self.has_default_length
                if self.table:
                    for row in runner.results.rows() if runner.results else ():
                        self.table.add(row)
                    stack.callback(self.table.write)
                with progress.ticking():
                    await runner.run(self.sources, self.concurrency, first)
        counts = runner.counts
        cut = f" ({counts['cut off']} cut off at the length limit)" if counts["cut off"] else ""
        others = [f", {counts[name]} {name}" for name in ("done before", "failed") if counts[name]]
        print(f"{counts['answered']} answered{cut}{''.join(others)}.", file=sys.stderr)
        return int(counts["failed"] > 0)

    def _resume(self, path: str, model: str) -> Results:
        named = set(map(identity, self.sources))

        def is_named(key: Key) -> bool:
            return key[0] in named and (key[1] is None or key[1] in self.pages)

        # A file that was begun with the plain prompt as the default goes on with it.
        other_prompt = DEFAULT_PROMPT if self.has_default_prompt else None
        asked = self.question.as_asked(model)
        return Results(path, asked, other_prompt, is_named, self.retries_cut)
