"""Runs convert: opens the model and the store of finished pages, and reports the outcome."""

import tempfile
from contextlib import AsyncExitStack, aclosing, closing
from dataclasses import dataclass
from pathlib import Path

from foveal.cli.batch.inputs import Pages
from foveal.cli.batch.loader import MediaLoader
from foveal.cli.batch.progress import Progress
from foveal.cli.batch.runner import Runner
from foveal.cli.client import open_client
from foveal.cli.client.http import ServedModel, Target
from foveal.cli.convert import prompts
from foveal.cli.convert.job import ConvertJob
from foveal.cli.convert.pages import PageReader, first_question
from foveal.cli.convert.plan import Plan
from foveal.cli.convert.store import PageStore
from foveal.cli.terminal import say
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
        """Converts every document, and returns the exit status."""
        num_sources = sum(map(len, self.plan.documents.values()))
        with closing(Progress(num_sources)) as progress:
            runner = Runner(progress, self.concurrency)
            await self._convert(runner)
        for note in self.plan.notes:
            say(note)
        return runner.summarise("page converted" if runner.num_done == 1 else "pages converted")

    async def _convert(self, runner: Runner) -> None:
        max_image_tokens = self.settings.max_image_tokens
        async with AsyncExitStack() as stack:
            loader = MediaLoader(self.settings, self.pages)
            await stack.enter_async_context(aclosing(loader))
            client = open_client(self.settings, self.server, runner.progress.set_status)
            await stack.enter_async_context(aclosing(client))
            model = await client.find_model()
            writes_doctags = self._writes_doctags(model)
            prompt = self.prompt or (prompts.DOCTAGS if writes_doctags else prompts.MARKDOWN)
            question = first_question(prompt, writes_doctags, self.max_tokens, max_image_tokens)

            path = self.plan.journal
            if path is None:
                path = Path(stack.enter_context(tempfile.TemporaryDirectory()), "pages")
            store = PageStore(path, asked=(model.digest or model.name, prompt, max_image_tokens))
            stack.enter_context(closing(store))
            job = ConvertJob(runner, self.plan, loader, PageReader(client, loader, question), store)
            is_done = False
            try:
                await runner.run_inputs(self.plan.documents, job.convert_document)
                is_done = not runner.num_failed
            finally:
                if not self.plan.is_folder and (is_done or not store.is_of_use):
                    path.unlink()

    def _writes_doctags(self, model: ServedModel) -> bool:
        """Says whether the answers will be DocTags, and raises if the output needs them to be."""
        if prompts.asks_for_doctags(self.prompt) or prompts.is_named_docling(model):
            return True
        if self.server is None and prompts.has_doctags_tokens(self.settings):
            return True
        if self.plan.form != "markdown":
            raise ConfigError(
                f"{self.plan.form.upper()} is made from DocTags, and {model.name} is not known to "
                f'write them; convert to Markdown, or add -p "{prompts.DOCTAGS}" if it does.'
            )
        return False
