"""Runs convert: opens the model and the store of finished pages, and reports the outcome."""

import sys
import tempfile
from collections import Counter
from contextlib import AsyncExitStack, aclosing, closing
from dataclasses import dataclass
from pathlib import Path

from foveal.cli.batch.askers import open_asker
from foveal.cli.batch.inputs import Pages
from foveal.cli.batch.opener import Opener
from foveal.cli.batch.progress import Progress
from foveal.cli.client import Target
from foveal.cli.convert.converter import Converter
from foveal.cli.convert.pages import DOCTAGS_PROMPT, MARKDOWN_PROMPT, PageReader
from foveal.cli.convert.plan import Plan
from foveal.cli.convert.store import PageStore
from foveal.config.settings import Settings
from foveal.errors import ConfigError


@dataclass(frozen=True)
class Command:
    plan: Plan
    settings: Settings
    server: Target | None
    pages: Pages
    prompt: str | None
    max_tokens: int
    concurrency: int

    async def run(self) -> int:
        progress = Progress(sum(map(len, self.plan.documents.values())))
        max_image_tokens = self.settings.max_image_tokens
        async with AsyncExitStack() as stack:
            opener = await stack.enter_async_context(aclosing(Opener(self.settings, self.pages)))
            asker = open_asker(self.settings, self.server, opener, progress.set_status)
            stack.push_async_callback(asker.aclose)
            model = await asker.name_model()
            prompt, writes_doctags = self._choose_prompt(model)
            path = self.plan.journal
            if path is None:
                path = Path(stack.enter_context(tempfile.TemporaryDirectory()), "pages")
            store = stack.enter_context(closing(PageStore(path, (model, prompt, max_image_tokens))))
            reader = PageReader(asker, prompt, writes_doctags, self.max_tokens, max_image_tokens)
            converter = Converter(self.plan, opener, reader, store, progress)
            is_done = False
            try:
                with progress.ticking():
                    await converter.run(self.concurrency)
                is_done = not converter.counts["failed"]
            finally:
                if not self.plan.is_folder and (is_done or not store.is_of_use):
                    path.unlink()
        if self.plan.skipped:
            print(self.plan.skipped, file=sys.stderr)
        print(_summary(converter.counts), file=sys.stderr)
        return 0 if is_done else 1

    def _choose_prompt(self, model: str) -> tuple[str, bool]:
        """Returns the prompt, and whether the model answers it in DocTags."""
        writes_doctags = "docling" in f"{model} {self.prompt}".lower()
        if self.plan.form != "markdown" and not writes_doctags:
            raise ConfigError(
                f"{self.plan.form.upper()} is made from DocTags, and {model} is not known to write "
                f'them; convert to Markdown, or add -p "{DOCTAGS_PROMPT}" if it does.'
            )
        usual = DOCTAGS_PROMPT if writes_doctags else MARKDOWN_PROMPT
        return self.prompt or usual, writes_doctags


def _summary(counts: Counter[str]) -> str:
    noun = "page" if counts["converted"] == 1 else "pages"
    parts = [f"{counts['converted']} {noun} converted"]
    parts += [f"{counts[name]} {name}" for name in ("done before", "failed") if counts[name]]
    return f"{', '.join(parts)}."
