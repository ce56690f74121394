"""Answers each route's requests with a service in this process."""

import asyncio
import gc
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from foveal.api.openai import chat, completions, responses
from foveal.api.openai.requests import CompletionRequest, read_chat_request, read_text_request
from foveal.api.openai.responses_request import read_responses_request
from foveal.config.settings import ServerSettings, Settings
from foveal.errors import FovealError
from foveal.protocol.chat import Chat
from foveal.service.backend import Result, Status
from foveal.service.core import Service
from foveal.service.job import Job
from foveal.service.trace import Trace

Body = dict[str, Any]
Reader = Callable[[Body, str], CompletionRequest]


class Local:
    def __init__(self, settings: Settings, options: ServerSettings) -> None:
        self.model = options.served_model_name or settings.model
        self.service, self.keep_alive = Service(settings), options.keep_alive_interval
        self.settings, self.queue = settings, self.service.queue

    async def start(self) -> str:
        await self.service.start()
        _settle_process()
        return self.service.engine.ready.summary

    async def watch(self) -> None:
        await self.service.supervision

    def refusal(self) -> FovealError | None:
        return self.service.refusal()

    async def status(self) -> Status | None:
        if not self.service.has_started:
            return None
        engine, report = self.service.engine, self.service.engine.last_step
        return Status(
            self.service.max_model_len,
            int(engine.is_up),
            report.num_running,
            report.num_waiting + sum(not job.is_submitted for job in self.queue),
            report.kv_cache_usage,
            engine.counts.copy(),
        )

    @contextmanager
    def admit(self, trace: Trace) -> Iterator["_Visit"]:
        with self.service.admit(trace) as job:
            yield _Visit(self, job)

    async def aclose(self) -> None:
        await self.service.aclose()


@dataclass(frozen=True)
class _Visit:
    local: Local
    job: Job

    def charge(self, num_bytes: int) -> None:
        self.job.charge(num_bytes)

    async def answer(self, path: str, body: Body) -> Result:
        return await HANDLERS[path](self.local, self.job, body)


async def _complete(read: Reader, local: Local, job: Job, body: Body) -> Result:
    request = await asyncio.to_thread(read, body, local.model)
    await job.start(request.source, request.sampling)
    is_chat = isinstance(request.source, Chat)
    if request.stream:
        events = chat.events if is_chat else completions.events
        return events(job, request, local.model, local.keep_alive)
    return (chat.whole if is_chat else completions.whole)(await job.reply(), local.model)


async def _respond(local: Local, job: Job, body: Body) -> Result:
    request = await asyncio.to_thread(read_responses_request, body, local.model)
    await job.start(request.source, request.sampling)
    response = responses.Response(job, body, local.model)
    return response.events(local.keep_alive) if request.stream else await response.whole()


async def _count_tokens(local: Local, job: Job, body: Body) -> Result:
    read = read_text_request if body.get("prompt") is not None else read_chat_request
    request = await asyncio.to_thread(read, body, local.model)
    tokenised = await job.tokenise(request.source)
    return {"max_model_len": local.service.max_model_len} | tokenised.as_json()


HANDLERS: dict[str, Callable[[Local, Job, Body], Awaitable[Result]]] = {
    "/v1/chat/completions": partial(_complete, read_chat_request),
    "/v1/completions": partial(_complete, read_text_request),
    "/v1/responses": _respond,
    "/tokenize": _count_tokens,
}


def _settle_process() -> None:
    import torch

    torch.set_num_threads(1)  # images are resized side by side, and the engine needs the cores
    gc.freeze()  # or each full collection would stall every stream to walk the libraries
