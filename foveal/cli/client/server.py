"""The client of a running server."""

import asyncio
from dataclasses import replace
from statistics import fmean

import httpx

from foveal.cli.client.base import Answer, Callbacks, Client, Request, with_data_urls
from foveal.cli.client.http import (
    Json,
    ServedModel,
    Target,
    check_key,
    choose_model,
    connect,
    error_of,
    stream_chat,
)
from foveal.cli.client.readiness import list_models
from foveal.errors import EngineError, RequestError, UnavailableError, brief, quoted
from foveal.protocol.outputs import Piece

_SILENCE_SECONDS = 600  # without data, after which the server counts as lost


class ServerClient(Client):
    def __init__(self, target: Target) -> None:
        self._http = connect(target)
        super().__init__(str(self._http.base_url))
        self._target = target
        self._models: list[ServedModel] = []

    async def list_models(self) -> list[ServedModel]:
        self._models = await list_models(self._http)
        return self._models

    async def find_model(self) -> ServedModel:
        await self.start()
        return choose_model(self._target, self._models)

    async def switch_model(self, name: str) -> None:
        model = {model.name: model for model in await self.list_models()}.get(name)
        if not model:
            raise RequestError(f"{quoted(name)} is not served there. /model lists those that are.")
        if model.state and "completion" not in model.capabilities:
            raise RequestError(f"{quoted(name)} cannot chat. /model lists the others.")
        self._target = replace(self._target, model=name)

    async def start(self) -> None:
        if not self._models:
            await self.list_models()  # which also finds a wrong address at once

    async def aclose(self) -> None:
        await self._http.aclose()

    async def _chat_once(self, request: Request, callbacks: Callbacks) -> Answer:
        model = await self.find_model()
        body = await asyncio.to_thread(with_data_urls, request | {"model": model.name})
        try:
            return await self._stream(body, callbacks)
        except httpx.HTTPStatusError as error:
            check_key(error.response)
            raise error_of(error.response) from None
        except httpx.ConnectError as error:
            raise UnavailableError(f"The server cannot be reached ({brief(error)}).") from None
        except (httpx.RequestError, ValueError, LookupError) as error:
            raise EngineError(f"The server's answer broke off ({brief(error)}).") from None

    async def _stream(self, body: Json, callbacks: Callbacks) -> Answer:
        texts: list[str] = []
        finish_reasons: list[str] = []
        logprobs: list[float] = []
        usage: dict[str, int] = {}

        def read(chunk: Json) -> None:
            usage.update(chunk.get("usage") or {})
            for choice in chunk["choices"]:
                text = choice["delta"].get("content") or ""
                reasoning = choice["delta"].get("reasoning_content") or ""
                texts.append(text)
                entries = (choice.get("logprobs") or {}).get("content") or []
                logprobs.extend(entry["logprob"] for entry in entries)
                if choice.get("finish_reason"):
                    finish_reasons.append(choice["finish_reason"])
                callbacks.on_piece(Piece(0, text, reasoning=reasoning))

        await stream_chat(self._http, body, read, _SILENCE_SECONDS)
        return Answer(
            text="".join(texts),
            finish_reason=finish_reasons[-1],
            prompt_tokens=usage["prompt_tokens"],
            completion_tokens=usage["completion_tokens"],
            mean_logprob=fmean(logprobs) if logprobs else None,
        )

    def _routes(self) -> httpx.AsyncClient:
        return self._http
