"""Runs search: brings the index up to date with the folders, and shows the nearest items."""

from contextlib import AsyncExitStack, aclosing, closing
from dataclasses import dataclass

from foveal.cli.batch.inputs import Pages, find_sources
from foveal.cli.batch.loader import MediaLoader
from foveal.cli.batch.progress import Progress
from foveal.cli.batch.runner import Runner
from foveal.cli.batch.skipped import Skipped
from foveal.cli.client import open_client
from foveal.cli.client.base import Client, explained, media_part
from foveal.cli.client.http import Target
from foveal.cli.search.index import PROBE_TEXT, Index, default_path, open_index
from foveal.cli.search.indexer import Indexer
from foveal.cli.search.library import Library
from foveal.cli.search.matches import Match
from foveal.cli.search.moments import VideoScanner
from foveal.cli.search.sheet import write_sheet
from foveal.cli.terminal import name_of, say, show_status
from foveal.config.settings import Settings
from foveal.errors import ConfigError, RequestError
from foveal.protocol.pooling import Vectors


@dataclass(frozen=True, kw_only=True)
class Command:
    words: str | None
    like: str | None
    folders: list[str]
    num_matches: int
    prints_json: bool
    sheet_path: str | None
    index_path: str | None
    concurrency: int
    settings: Settings
    server: Target | None

    async def run(self) -> int:
        """Prints the matches, and returns the exit status, which is 1 if any file failed."""
        skipped = Skipped()
        sources = find_sources(self.folders, skipped, takes_videos=True)
        if not sources:
            note = skipped.describe(())
            raise ConfigError(f"There is no photo, PDF or video to search. {note}".strip())
        async with AsyncExitStack() as stack:
            loader = await stack.enter_async_context(aclosing(MediaLoader(self.settings, Pages())))
            videos = stack.enter_context(closing(VideoScanner(self.settings.max_image_pixels)))
            client = open_client(self.settings, self.server, show_status)
            await stack.enter_async_context(aclosing(client))
            model = await client.find_model()
            model_name = model.checkpoint or model.name
            probe = await _embed_probe(client)
            index = stack.enter_context(open_index(self.index_path or default_path(model_name)))
            index.use_model(model_name, probe, self.settings.max_image_tokens)
            library = Library.compare(sources, self.folders, index.list_files())

            query = await self._embed_query(client, loader, index.max_image_tokens)
            status = 0
            if library.stale:
                with closing(Progress(len(library.stale))) as progress:
                    runner = Runner(progress, self.concurrency)
                    indexer = Indexer(
                        runner=runner,
                        index=index,
                        library=library,
                        loader=loader,
                        videos=videos,
                        client=client,
                        max_image_tokens=index.max_image_tokens,
                    )
                    await runner.run_inputs(library.stale, indexer.index_file)
                status = self._summarise(runner, skipped, sources)
            # This comes last, so that a file that has only moved has found its vectors.
            if library.stale or library.missing or library.returned:
                index.tidy(library.missing, library.returned)

            matches = self._find_matches(index, library, query)
            for match in matches:
                print(match.as_json() if self.prints_json else match.as_line())
            if self.sheet_path:
                title = self.words or f"Like {name_of(str(self.like))}"
                await write_sheet(self.sheet_path, title, matches, loader, videos)
        return status

    async def _embed_query(
        self, client: Client, loader: MediaLoader, max_image_tokens: int | None
    ) -> Vectors:
        files = await loader.load_all([self.like] if self.like else [], client.max_images)
        content = self.words or [media_part(file, "auto") for file in files]
        try:
            return await client.embed(content, "query", max_image_tokens)
        except RequestError as error:
            raise RequestError(explained(error), param=self.like or "WORDS") from None

    def _summarise(self, runner: Runner, skipped: Skipped, sources: list[str]) -> int:
        note = skipped.describe([*sources, self.sheet_path, self.index_path])
        if note:
            say(note)
        return runner.summarise("added to the index")

    def _find_matches(self, index: Index, library: Library, query: Vectors) -> list[Match]:
        items = index.search(query, library.sources, self.num_matches)
        matches = [
            Match(source, item.place, item.score)
            for item in items
            for source in sorted(library.sources[item.digest])
        ]
        return matches[: self.num_matches]


async def _embed_probe(client: Client) -> Vectors:
    try:
        return await client.embed(PROBE_TEXT)
    except RequestError as error:
        if error.code != "unsupported_task":
            raise
        raise ConfigError(
            "This model does not embed, which a search needs; use one that does, such as "
            "google/embeddinggemma-2."
        ) from None
