"""Asks a model that the command loads itself, once there is a first question."""

import asyncio
from collections import deque
from collections.abc import Callable
from dataclasses import replace

from foveal.cli.batch.asker import Answer, Picture, Request, Watcher, map_pictures
from foveal.config.settings import Settings
from foveal.protocol.chat import MediaFile
from foveal.protocol.openai.messages import read_chat
from foveal.protocol.sampling import FIELD_NAMES, Sampling
from foveal.service.core import Service
from foveal.service.trace import Trace


class LocalAsker:
    def __init__(self, settings: Settings, on_status: Callable[[str], None]) -> None:
        self._service, self._on_status = Service(settings), on_status
        self._starting: asyncio.Task[None] | None = None

    async def name_model(self) -> str:
        return self._service.settings.model

    async def start(self) -> None:
        self._starting = self._starting or asyncio.create_task(self._start())
        await self._starting

    async def ask(self, request: Request, watcher: Watcher) -> Answer:
        await self.start()
        pages: deque[int | None] = deque()

        def take(picture: Picture) -> MediaFile:
            pages.append(picture.page)
            return picture.file

        chat = read_chat(map_pictures(request, take))
        chat = chat.map_images(lambda image: [replace(image, page=pages.popleft())])
        sampling = Sampling(**{name: request[name] for name in FIELD_NAMES if name in request})
        with self._service.admit(Trace()) as job:
            job.on_progress, text = watcher.on_tiles, ""
            await job.start(chat, sampling)
            while piece := await job.next_piece():
                text += piece.text
                watcher.on_piece(piece)
        trace = job.trace
        return Answer(text, trace.finish_reasons[0], trace.prompt_tokens, trace.completion_tokens)

    async def aclose(self) -> None:
        await self._service.aclose()

    async def _start(self) -> None:
        self._on_status(f"Loading {self._service.settings.model}")
        await self._service.start()
        self._on_status("")
