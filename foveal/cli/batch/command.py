"""Runs describe-image. A single image's answer is streamed, and anything more is a batch."""

import asyncio
import sys
from contextlib import AsyncExitStack, aclosing, closing
from dataclasses import dataclass

from foveal.cli.batch.inputs import Pages, identity
from foveal.cli.batch.local import LocalAsker
from foveal.cli.batch.opener import Opened, Opener
from foveal.cli.batch.progress import Progress, name_of, show_status
from foveal.cli.batch.question import Asker, Question, Watcher
from foveal.cli.batch.results import Key, Results
from foveal.cli.batch.runner import Runner, explained, limit_of
from foveal.cli.batch.served import ServedAsker
from foveal.cli.batch.sidecars import Sidecars
from foveal.cli.client import Target
from foveal.cli.terminal import for_stdout
from foveal.config.settings import Settings
from foveal.errors import RequestError
from foveal.protocol.chat import MediaFile
from foveal.protocol.outputs import Piece


@dataclass(frozen=True)
class Command:
    sources: list[str]
    is_lone: bool  # one file or link was named, and its answer goes to standard output
    question: Question
    settings: Settings
    server: Target | None
    pages: Pages
    output: str | None
    sidecars: Sidecars | None
    concurrency: int

    async def run(self) -> int:
        """Answers about every source, and returns the exit status."""
        progress = Progress(len(self.sources))
        async with aclosing(Opener(self.settings, self.pages)) as opener:
            try:
                first = await opener.open(self.sources[0]) if self.is_lone else None
                is_streamed = first is not None and first.pages == [None]
                if is_streamed and 1 not in self.pages:
                    raise RequestError("it has 1 page, which --pages does not select.")
                on_status = show_status if is_streamed else progress.set_status
                asker: Asker = (
                    ServedAsker(self.server, self.question, opener.decoders)
                    if self.server
                    else LocalAsker(self.settings, self.question, on_status)
                )
                async with aclosing(asker):
                    model = await asker.name_model()
                    if first and is_streamed:
                        return await self._stream(asker, first.file)
                    return await self._batch(
                        Runner(asker, opener, self.question, progress), model, first
                    )
            except RequestError as error:
                cause, name = explained(error), name_of(self.sources[0])
                raise RequestError(cause if cause[:2] == "--" else f"{name}: {cause}") from None
            finally:
                show_status("")

    async def _stream(self, asker: Asker, file: MediaFile) -> int:
        has_begun = False

        def show(piece: Piece) -> None:
            nonlocal has_begun
            if not has_begun:
                show_status("Thinking" if piece.reasoning and not piece.text else "")
            text = piece.text if has_begun else piece.text.lstrip()
            has_begun = has_begun or bool(text)
            print(for_stdout(text), end="", flush=True)

        def show_tiles(done: int, total: int) -> None:
            show_status(f"Looking at tile {done + 1} of {total}" if done < total else "")

        try:
            answer = await asker.ask(file, None, Watcher(show, show_tiles))
        finally:
            if has_begun:
                print(flush=True)
        if answer.finish_reason != "length":
            return 0
        limit = limit_of(answer, self.question)
        print(f"[cut off after {answer.completion_tokens} tokens by {limit}]", file=sys.stderr)
        return int(self.question.schema is not None)  # incomplete JSON is a failure

    async def _batch(self, runner: Runner, model: str, first: Opened | None) -> int:
        named = set(map(identity, self.sources))

        def is_retried(key: Key) -> bool:
            return key[0] in named and (key[1] is None or key[1] in self.pages)

        async def keep_drawing() -> None:
            while True:
                runner.progress.draw()
                await asyncio.sleep(1)

        async with AsyncExitStack() as stack:
            if self.output:
                results = Results(self.output, self.question.as_asked(model), is_retried)
                runner.results = stack.enter_context(closing(results))
            runner.sidecars = self.sidecars
            stack.callback(asyncio.create_task(keep_drawing()).cancel)
            await runner.run(self.sources, self.concurrency, first)
        show_status("")
        counts = runner.counts
        cut = f" ({counts['cut off']} cut off at the length limit)" if counts["cut off"] else ""
        others = [f", {counts[name]} {name}" for name in ("done before", "failed") if counts[name]]
        print(f"{counts['answered']} answered{cut}{''.join(others)}.", file=sys.stderr)
        return int(counts["failed"] > 0)
