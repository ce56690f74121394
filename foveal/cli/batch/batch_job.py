"""Runs run-batch: answers the lines of the input that its output does not have yet."""

import asyncio
import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from foveal.cli.batch.journal import Row
from foveal.cli.batch.progress import Progress, show_status
from foveal.cli.batch.replies import Backlog, Replies
from foveal.cli.batch.requests import read_request
from foveal.cli.batch.sender import Sender, connect_locally
from foveal.cli.client import ServedModel, Target, connect, list_models
from foveal.cli.jsonl import JsonLines, LinePlace
from foveal.cli.loop import first_error
from foveal.config.settings import ServerSettings, Settings
from foveal.errors import ConfigError


@dataclass
class BatchJob:
    lines: JsonLines
    replies: Replies
    concurrency: int
    counts: Counter[str] = field(default_factory=Counter)

    def __post_init__(self) -> None:
        self._backlog: Backlog = self.replies.find_backlog(self.lines)
        self._progress = Progress(len(self._backlog.to_send) + len(self._backlog.refused))
        self._models: list[ServedModel] = []
        self.counts["done before"] = self._backlog.num_done

    async def run_on_server(self, target: Target) -> None:
        if not (self._backlog.to_send or self._backlog.num_done):
            self._begin()
            return
        async with connect(target) as client:
            try:
                models = await list_models(client)
            except ConfigError:
                if self._backlog.to_send:  # a finished job needs no server
                    raise
            else:
                self._take_models(models)
            self._begin()
            await self._send_all(Sender(client, self._take_models))

    async def run_locally(self, settings: Settings, options: ServerSettings) -> None:
        checkpoint = os.path.expanduser(settings.model)
        checkpoint = os.path.realpath(checkpoint) if os.path.isdir(checkpoint) else settings.model
        if settings.revision:
            checkpoint += f"@{settings.revision}"
        names = options.served_model_name or (settings.model,)
        self._take_models([ServedModel(name, checkpoint) for name in names])
        if not self._backlog.to_send:
            self._begin()
            return
        self._progress.set_status("Loading the model")
        async with connect_locally(settings, options) as client:
            self._begin()
            await self._send_all(Sender(client))

    def _take_models(self, models: list[ServedModel]) -> None:
        self.replies.check_models(models)
        self._models = models

    def _begin(self) -> None:
        """Makes the first change to the output, once the run is known to be able to go on."""
        self._progress.set_status("")
        self.replies.remove_errors()
        for row in self._backlog.refused:
            self._fail(row)
        show_status("")

    async def _send_all(self, sender: Sender) -> None:
        places = iter(self._backlog.to_send)
        try:
            with first_error():
                async with asyncio.TaskGroup() as tasks:
                    for _ in range(min(self.concurrency, len(self._backlog.to_send))):
                        tasks.create_task(self._work(sender, places))
        finally:
            show_status("")

    async def _work(self, sender: Sender, places: Iterator[LinePlace]) -> None:
        for place in places:
            request = read_request(self.lines.read(place), place.number)
            row = await sender.send(request)
            if row["error"]:
                self._fail(row)
                continue
            self.replies.add_answer(row, request, self._models)
            self.counts["answered"] += 1
            self._progress.advance()

    def _fail(self, row: Row) -> None:
        self.replies.add_error(row)
        self.counts["failed"] += 1
        error = row["error"]
        self._progress.report(f"line {error['line']}", None, error["message"], is_error=True)
        self._progress.advance()
