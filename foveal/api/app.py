"""Builds the ASGI app: every wire format's routes, the model list, health, metrics and the page."""

import asyncio
import time
from typing import Literal

from fastapi import FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from typing_extensions import TypedDict

from foveal.api import openapi_document, page
from foveal.api.body import BodyParser
from foveal.api.errors import error_body, error_response, json_response
from foveal.api.exchange import AppState, Exchange
from foveal.api.metrics import Metrics
from foveal.api.middleware import Observe, RequireKey
from foveal.api.origins import RefuseForeignOrigins, allowed_origins
from foveal.api.registry import WIRE_FORMATS
from foveal.api.root_path import UnderRootPath, route_path
from foveal.api.store import ConversationStore
from foveal.api.wire_format import Endpoint, check_model
from foveal.config.settings import ServerSettings
from foveal.errors import FovealError, RequestError
from foveal.service.admission import loading
from foveal.service.backend import Backend


class ModelCard(TypedDict):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    max_model_len: int


class ModelList(TypedDict):
    object: Literal["list"]
    data: list[ModelCard]


class Health(TypedDict):
    status: Literal["ok"]


_GET_ENDPOINTS = {
    "/v1/models": Endpoint("The served names", reply=ModelList),
    "/health": Endpoint("Whether requests are taken", reply=Health),
    "/health/live": Endpoint("Whether the process is up", reply=Health),
}


def create_app(
    backend: Backend, settings: ServerSettings, store: ConversationStore | None = None
) -> FastAPI:
    """Returns the app. Without a `store`, it keeps its conversations to itself."""
    names = settings.served_model_name or (backend.settings.model,)
    created = int(time.time())
    metrics = Metrics(names[0])
    conversations = store or ConversationStore(
        settings.response_store_bytes, settings.response_store_seconds
    )
    parser = BodyParser(settings.max_json_depth, backend.settings.max_text_chars)
    state = AppState(backend, settings, parser, conversations, names)
    app = FastAPI(openapi_url=None)

    def model_card(model: str) -> ModelCard:
        if not backend.max_model_len:
            raise loading()
        return ModelCard(
            id=model,
            object="model",
            created=created,
            owned_by="foveal",
            max_model_len=backend.max_model_len,
        )

    async def exchange(request: Request) -> Response:
        return Exchange(state, request.scope["route"].path)

    endpoints = {}
    for wire_format in WIRE_FORMATS:
        for path, route in wire_format.routes.items():
            app.post(path)(exchange)
            endpoints[path] = route.endpoint

    @app.get("/v1/models")
    async def list_models() -> Response:
        return json_response(ModelList(object="list", data=[model_card(name) for name in names]))

    @app.get("/v1/models/{name:path}")
    async def get_model(name: str) -> Response:
        check_model(name, names)
        return json_response(model_card(name or names[0]))

    @app.get("/openapi.json")
    async def describe(request: Request) -> Response:
        document = await asyncio.to_thread(
            openapi_document.generate,
            endpoints | _GET_ENDPOINTS,
            has_key=bool(settings.api_key),
            root_path=request.scope["root_path"],
        )
        return json_response(document)

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        error = backend.refusal()
        if error:
            return json_response(error_body(error, "/health"), 503)
        return json_response(Health(status="ok"))

    @app.api_route("/health/live", methods=["GET", "HEAD"])
    async def live() -> Response:
        return json_response(Health(status="ok"))

    @app.get("/metrics")
    async def scrape() -> Response:
        return Response(metrics.render(await backend.status()), media_type=CONTENT_TYPE_LATEST)

    for path in page.PATHS:
        app.api_route(path, methods=["GET", "HEAD"])(page.serve)

    app.exception_handler(FovealError)(_refuse)
    app.exception_handler(HTTPException)(_refuse_route)
    _add_middleware(app, settings, metrics)
    return app


def _add_middleware(app: FastAPI, settings: ServerSettings, metrics: Metrics) -> None:
    # The last one added runs first. CORS precedes the key, since a preflight request has no key.
    if settings.api_key:
        app.add_middleware(RequireKey, keys=settings.api_key)
    if settings.allowed_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=allowed_origins(settings),
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=["x-request-id", "retry-after"],
        )
    app.add_middleware(RefuseForeignOrigins, settings=settings)
    is_quiet = settings.uvicorn_log_level in ("warning", "error", "critical")
    logs_requests = not (is_quiet or settings.disable_log_requests)
    app.add_middleware(Observe, record=metrics.record, logs_requests=logs_requests)
    app.add_middleware(UnderRootPath, prefix=settings.root_path, routes=app.routes)


async def _refuse(request: Request, error: FovealError) -> Response:
    request.state.outcome = error.code or "invalid_request"
    error.__traceback__ = error.__context__ = None  # or a cycle would keep the request's data
    return error_response(error, route_path(request.scope))


async def _refuse_route(request: Request, error: HTTPException) -> Response:
    code = "method_not_allowed" if error.status_code == 405 else "not_found"
    message = f"{error.detail}. Chats go to POST /v1/chat/completions; the base URL ends in /v1."
    response = await _refuse(request, RequestError(message, code=code))
    response.headers.update(error.headers or {})
    return response
