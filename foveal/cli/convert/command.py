"""Runs convert: opens the model and the store of finished pages, and reports the outcome."""

import tempfile
from contextlib import AsyncExitStack, aclosing, closing
from dataclasses import dataclass, replace
from pathlib import Path

from foveal.cli.batch.inputs import Pages
from foveal.cli.batch.loader import MediaLoader
from foveal.cli.batch.progress import Progress
from foveal.cli.batch.runner import Runner
from foveal.cli.client import open_client
from foveal.cli.client.http import ServedModel, Target
from foveal.cli.convert import prompts
from foveal.cli.convert.figures import Describer, FigureKeeper, choose_figure_model
from foveal.cli.convert.job import ConvertJob
from foveal.cli.convert.pages import PageReader, first_question
from foveal.cli.convert.plan import Plan
from foveal.cli.convert.report import write_report
from foveal.cli.convert.store import PageStore
from foveal.cli.terminal import say
from foveal.config.settings import DEFAULT_MODEL, Settings
from foveal.errors import ConfigError

_FORM_NEEDS = {"html": "HTML is made", "json": "JSON is made", "chunks": "Chunks are made"}


@dataclass(frozen=True)
class Command:
    plan: Plan
    settings: Settings
    server: Target | None
    pages: Pages
    prompt: str | None
    max_tokens: int
    concurrency: int
    uses_text_layer: bool
    describes_figures: bool
    figure_model: str | None  # that describes them, if one is named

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
            loader = MediaLoader(self.settings, Pages(), may_prompt=True)
            await stack.enter_async_context(aclosing(loader))
            client = open_client(self.settings, self.server, runner.progress.set_status)
            await stack.enter_async_context(aclosing(client))
            model = await client.find_model()
            writes_doctags = self._writes_doctags(model)
            prompt = self.prompt or (prompts.DOCTAGS if writes_doctags else prompts.MARKDOWN)
            question = first_question(
                prompt=prompt,
                writes_doctags=writes_doctags,
                max_tokens=self.max_tokens,
                max_image_tokens=max_image_tokens,
                wants_logprobs=self.plan.report is not None,
            )

            path = self.plan.journal
            if path is None:
                path = Path(stack.enter_context(tempfile.TemporaryDirectory()), "pages")
            asked: tuple[object, ...] = (model.digest or model.name, prompt, max_image_tokens)
            store = PageStore(path, asked if self.uses_text_layer else (*asked, "unchecked"))
            stack.enter_context(closing(store))
            is_done = False
            try:
                job = ConvertJob(
                    runner=runner,
                    plan=self.plan,
                    pages=self.pages,
                    loader=loader,
                    reader=PageReader(client, loader, question, self.uses_text_layer),
                    store=store,
                    figure_keeper=await self._open_figure_keeper(stack, runner, loader, store),
                )
                await self._run_job(job)
                is_done = not runner.num_failed
            finally:
                if not self.plan.is_folder and (is_done or not store.is_of_use):
                    path.unlink()

    async def _run_job(self, job: ConvertJob) -> None:
        """Converts the documents. A run that is stopped still reports the pages that it read."""
        try:
            await job.runner.run_inputs(self.plan.documents, job.convert_document)
        finally:
            rows = job.list_report_rows()
            if rows and self.plan.report:
                write_report(self.plan.report, rows)

    async def _open_figure_keeper(
        self, stack: AsyncExitStack, runner: Runner, loader: MediaLoader, store: PageStore
    ) -> FigureKeeper | None:
        if not self.describes_figures:
            return FigureKeeper(loader, self.plan.figures, None) if self.plan.figures else None
        # The other settings are for the model that reads the pages.
        settings = Settings(
            model=self.figure_model or DEFAULT_MODEL,
            device=self.settings.device,
            dtype=self.settings.dtype,
        )
        server = replace(self.server, model=self.figure_model) if self.server else None
        client = open_client(settings, server, runner.progress.set_status)
        await stack.enter_async_context(aclosing(client))
        model = await choose_figure_model(client, self.figure_model)
        if server:
            await client.switch_model(model.name)
        describer = Describer(client, model.digest or model.name, loader, store)
        return FigureKeeper(loader, self.plan.figures, describer)

    def _writes_doctags(self, model: ServedModel) -> bool:
        """Says whether the answers will be DocTags, and raises if the output needs them to be."""
        if prompts.asks_for_doctags(self.prompt) or prompts.is_named_docling(model):
            return True
        if self.server is None and prompts.has_doctags_tokens(self.settings):
            return True
        if self.plan.form != "markdown":
            subject = _FORM_NEEDS[self.plan.form]
            remedy = "convert to Markdown"
        elif self.plan.figures or self.describes_figures:
            subject = "Figures are found"
            remedy = "leave the figures' flags out"
        else:
            return False
        raise ConfigError(
            f"{subject} from DocTags, and {model.name} is not known to write them; {remedy}, "
            f'or add -p "{prompts.DOCTAGS}" if it does.'
        )
