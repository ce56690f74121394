"""The routes."""

import asyncio
import time
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException

from foveal.api import chat_reply
from foveal.api.chat_request import check_model, read_request
from foveal.api.errors import error_body, error_response, json_response
from foveal.api.exchange import Events, Exchange
from foveal.api.metrics import Metrics
from foveal.api.middleware import Observe, RequireKey
from foveal.errors import FovealError, RequestError
from foveal.service.core import Service
from foveal.service.job import Job
from foveal.settings import ServerSettings


def create_app(service: Service, settings: ServerSettings) -> FastAPI:
    model = settings.served_model_name or service.settings.model
    created = int(time.time())
    metrics = Metrics(service, model)
    app = FastAPI(openapi_url=None)

    async def complete(job: Job, body: dict[str, Any]) -> dict[str, Any] | Events:
        request = await asyncio.to_thread(read_request, body, model)
        await job.start(request.chat, request.sampling)
        if request.stream:
            return chat_reply.events(job, request, model, settings.keep_alive_interval)
        return chat_reply.whole(await job.reply(), model)

    async def count_tokens(job: Job, body: dict[str, Any]) -> dict[str, Any]:
        request = await asyncio.to_thread(read_request, body, model)
        tokenised = await job.tokenise(request.chat)
        return {"max_model_len": service.max_model_len} | tokenised.as_json()

    def model_card() -> dict[str, Any]:
        if not service.has_started and (loading := service.refusal()):
            raise loading
        card = {"id": model, "object": "model", "created": created, "owned_by": "foveal"}
        return card | {"max_model_len": service.max_model_len}

    @app.post("/v1/chat/completions")
    async def chat_completions() -> Response:
        return Exchange(service, settings, complete)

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
