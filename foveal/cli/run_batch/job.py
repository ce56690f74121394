"""Answers the lines of run-batch's input that its output does not have yet."""

from collections.abc import AsyncIterator
from contextlib import aclosing, closing

from foveal.cli.batch.journal import Row
from foveal.cli.batch.progress import Progress
from foveal.cli.batch.runner import Runner
from foveal.cli.client import open_client
from foveal.cli.client.base import Client
from foveal.cli.client.http import ServedModel, Target
from foveal.cli.jsonl import JsonLines
from foveal.cli.run_batch.replies import Replies
from foveal.cli.run_batch.requests import BatchRequest, read_request
from foveal.config.settings import ServerSettings, Settings
from foveal.errors import ConfigError


class BatchJob:
    def __init__(self, lines: JsonLines, replies: Replies) -> None:
        self._lines = lines
        self._replies = replies
        self._backlog = replies.find_backlog(lines)
        self._models: list[ServedModel] = []

    async def run(
        self, settings: Settings, options: ServerSettings, server: Target | None, concurrency: int
    ) -> int:
        """Answers every line that is left, and returns the exit status."""
        backlog = self._backlog
        num_lines = backlog.num_done + len(backlog.refused) + len(backlog.to_send)
        with closing(Progress(num_lines)) as progress:
            runner = Runner(progress, concurrency)
            runner.skip(backlog.num_done)
            client = open_client(settings, server, progress.set_status, options)
            async with aclosing(client):
                await self._prepare(client)
                # The output's first change waits until the run is known to be able to go on.
                self._replies.remove_errors()
                for row in backlog.refused:
                    runner.fail(f"line {row['error']['line']}", self._record_error(row))
                await runner.run_items(self._requests(), lambda line: self._send(client, line))
        return runner.summarise("answered")

    async def _prepare(self, client: Client) -> None:
        """Checks that the answers so far are this model's, and loads it if it has work to do."""
        if self._backlog.to_send:
            self._use_models(await client.list_models())
            await client.start()
        elif self._backlog.num_done:
            try:
                models = await client.list_models()
            except ConfigError:  # a finished job needs no server
                return
            self._use_models(models)

    def _use_models(self, models: list[ServedModel]) -> None:
        self._replies.check_models(models)
        self._models = models

    async def _requests(self) -> AsyncIterator[BatchRequest]:
        for place in self._backlog.to_send:
            yield read_request(self._lines.read(place), place.number)

    async def _send(self, client: Client, request: BatchRequest) -> str | None:
        """Sends a request and records its reply. Returns the cause if it failed."""
        num_retries = client.num_retries
        response = await client.post(request.url.removeprefix("/v1/"), request.encode_body())
        row = request.row_of(response)
        if row["error"]:
            return self._record_error(row)
        if client.num_retries > num_retries:  # the server may be back with another model
            self._use_models(await client.list_models())
        self._replies.add_answer(row, request, self._models)
        return None

    def _record_error(self, row: Row) -> str:
        self._replies.add_error(row)
        return str(row["error"]["message"])
