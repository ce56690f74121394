"""The client of a model that the command loads itself."""

import asyncio
import os
from collections.abc import Callable
from dataclasses import replace
from statistics import fmean

import httpx

from foveal.cli.client.base import Answer, Callbacks, Client, Request
from foveal.cli.client.http import ServedModel
from foveal.config.settings import ServerSettings, Settings
from foveal.errors import ConfigError, RequestError
from foveal.protocol.openai.messages import read_chat
from foveal.protocol.sampling import FIELD_NAMES, Sampling
from foveal.service.catalog.single import SingleModel
from foveal.service.core import Service
from foveal.service.trace import Trace


class LocalClient(Client):
    """Runs a Service in this process.

    A chat goes straight to it, for its tiles' progress. `post` goes through the server's routes.
    """

    takes_pages = True  # the service decodes them within its budget of memory

    def __init__(
        self, settings: Settings, options: ServerSettings, on_status: Callable[[str], None]
    ) -> None:
        super().__init__("The engine")
        self.max_images = settings.limit_mm_per_prompt
        self._settings = settings
        self._options = options
        self._on_status = on_status
        self._service = Service(settings)
        self._loading: asyncio.Task[None] | None = None
        self._http: httpx.AsyncClient | None = None

    async def list_models(self) -> list[ServedModel]:
        settings = self._settings
        folder = os.path.expanduser(settings.model)
        checkpoint = os.path.realpath(folder) if os.path.isdir(folder) else settings.model
        if settings.revision:
            checkpoint += f"@{settings.revision}"
        names = self._options.served_model_name or (settings.model,)
        return [ServedModel(name, checkpoint) for name in names]

    async def find_model(self) -> ServedModel:
        models = await self.list_models()
        return models[0]

    async def switch_model(self, name: str) -> None:
        """Unloads the last model first, as two may not fit. It comes back if it is asked again."""
        await self._service.aclose()
        settings = replace(self._settings, model=name, revision=None)
        service = Service(settings)
        try:
            await self._load(service)
        except BaseException as error:
            self._service = Service(self._settings)
            self._loading = None
            if isinstance(error, ConfigError):
                raise RequestError(str(error)) from None
            raise
        self._settings = settings
        self._service = service

    async def start(self) -> None:
        if self._service.max_model_len:
            return
        self._loading = self._loading or asyncio.create_task(self._load(self._service))
        await self._loading

    async def aclose(self) -> None:
        if self._http:
            await self._http.aclose()
        await self._service.aclose()

    async def _load(self, service: Service) -> None:
        self._on_status(f"Loading {service.settings.model}")
        try:
            await service.start()
        finally:
            self._on_status("")

    async def _chat_once(self, request: Request, callbacks: Callbacks) -> Answer:
        chat = read_chat(request)
        sampling = Sampling(**{name: request[name] for name in FIELD_NAMES if name in request})
        text = ""
        logprobs: list[float] = []
        with self._service.admit(Trace()) as handle:
            handle.on_progress = callbacks.on_tiles
            await handle.start(chat, sampling)
            while pieces := await handle.next_pieces():
                for piece in pieces:
                    text += piece.text
                    logprobs += [entry.logprob for entry in piece.logprobs]
                    callbacks.on_piece(piece)
        trace = handle.trace
        return Answer(
            text=text,
            finish_reason=trace.finish_reasons[0],
            prompt_tokens=trace.prompt_tokens,
            completion_tokens=trace.completion_tokens,
            mean_logprob=fmean(logprobs) if logprobs else None,
        )

    def _routes(self) -> httpx.AsyncClient:
        from foveal.api.app import create_app

        if self._http is None:
            catalog = SingleModel(self._service, self._options.served_model_name)
            transport = httpx.ASGITransport(create_app(catalog, self._options))
            self._http = httpx.AsyncClient(transport=transport, base_url="http://localhost/v1")
        return self._http
