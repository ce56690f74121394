"""The routes."""

import asyncio
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException

from foveal.api import chat_reply, page, responses_reply, text_reply
from foveal.api.errors import error_body, error_response, json_response
from foveal.api.exchange import Events, Exchange
from foveal.api.metrics import Metrics
from foveal.api.middleware import Observe, RequireKey
from foveal.api.requests import CompletionRequest, check_model, read_chat_request, read_text_request
from foveal.api.responses_request import read_responses_request
from foveal.chat import Chat
from foveal.errors import FovealError, RequestError
from foveal.service.core import Service
from foveal.service.job import Job
from foveal.settings import ServerSettings

Reader = Callable[[dict[str, Any], str], CompletionRequest]


def create_app(service: Service, settings: ServerSettings) -> FastAPI:
    model = settings.served_model_name or service.settings.model
    created = int(time.time())
    metrics = Metrics(service, model)
    app = FastAPI(openapi_url=None)

    async def complete(read: Reader, job: Job, body: dict[str, Any]) -> dict[str, Any] | Events:
        request = await asyncio.to_thread(read, body, model)
        await job.start(request.source, request.sampling)
        is_chat = isinstance(request.source, Chat)
        if request.stream:
            events = chat_reply.events if is_chat else text_reply.events
            return events(job, request, model, settings.keep_alive_interval)
        return (chat_reply.whole if is_chat else text_reply.whole)(await job.reply(), model)

    async def respond(job: Job, body: dict[str, Any]) -> dict[str, Any] | Events:
        request = await asyncio.to_thread(read_responses_request, body, model)
        await job.start(request.source, request.sampling)
        response = responses_reply.Response(job, body, model)
        if request.stream:
            return response.events(settings.keep_alive_interval)
        return await response.whole()

    async def count_tokens(job: Job, body: dict[str, Any]) -> dict[str, Any]:
        read = read_text_request if body.get("prompt") is not None else read_chat_request
        request = await asyncio.to_thread(read, body, model)
        tokenised = await job.tokenise(request.source)
        return {"max_model_len": service.max_model_len} | tokenised.as_json()

    def model_card() -> dict[str, Any]:
        if not service.has_started and (loading := service.refusal()):
            raise loading
        card = {"id": model, "object": "model", "created": created, "owned_by": "foveal"}
        return card | {"max_model_len": service.max_model_len}

    @app.post("/v1/chat/completions")
    async def chat_completions() -> Response:
        return Exchange(service, settings, partial(complete, read_chat_request))

    @app.post("/v1/completions")
    async def completions() -> Response:
        return Exchange(service, settings, partial(complete, read_text_request))

    @app.post("/v1/responses")
    async def responses() -> Response:
        return Exchange(service, settings, respond)

    @app.post("/tokenize")
    async def tokenize() -> Response:
        return Exchange(service, settings, count_tokens)

    @app.get("/v1/models")
    async def list_models() -> Response:
        return json_response({"object": "list", "data": [model_card()]})

    @app.get("/v1/models/{name:path}")
    async def get_model(name: str) -> Response:
        check_model(name, model)
        return json_response(model_card())

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        error = service.refusal()
        return json_response(error_body(error), 503) if error else json_response({"status": "ok"})

    @app.api_route("/health/live", methods=["GET", "HEAD"])
    async def live() -> Response:
        return json_response({"status": "ok"})

    @app.get("/metrics")
    async def scrape() -> Response:
        return Response(metrics.render(), media_type=CONTENT_TYPE_LATEST)

    for path in page.PATHS:
        app.api_route(path, methods=["GET", "HEAD"])(page.serve)

    app.exception_handler(FovealError)(_refuse)
    app.exception_handler(HTTPException)(_refuse_route)
    # The last one added is the outermost: a browser's preflight carries no key.
    if settings.api_key:
        app.add_middleware(RequireKey, key=settings.api_key)
    if settings.allowed_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=[origin.rstrip("/") for origin in settings.allowed_origins],
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=["x-request-id", "retry-after"],
        )
    app.add_middleware(Observe, record=metrics.record)
    return app


async def _refuse(request: Request, error: FovealError) -> Response:
    request.state.outcome = error.code or "invalid_request"
    return error_response(error)


async def _refuse_route(request: Request, error: HTTPException) -> Response:
    code = "method_not_allowed" if error.status_code == 405 else "not_found"
    message = f"{error.detail}. Chats go to POST /v1/chat/completions; the base URL ends in /v1."
    response = await _refuse(request, RequestError(message, code=code))
    response.headers.update(error.headers or {})
    return response
