"""Builds the ASGI app: every wire format's routes, the model list, health, metrics and the page."""

import asyncio
import time
from typing import Literal

from fastapi import FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from typing_extensions import TypedDict

from foveal.api import loras, missing_routes, models, openapi_document, page
from foveal.api.body import BodyParser
from foveal.api.errors import error_body, error_response, json_response
from foveal.api.exchange import AppState, Exchange
from foveal.api.metrics import Metrics
from foveal.api.middleware import Observe, RequireKey
from foveal.api.openai import stored_responses
from foveal.api.origins import RefuseForeignOrigins, allowed_origins
from foveal.api.page import markdown
from foveal.api.registry import WIRE_FORMATS, wire_format_of
from foveal.api.root_path import UnderRootPath, route_path
from foveal.api.store import ConversationStore, OwnedStore
from foveal.api.wire_format import Endpoint
from foveal.config.settings import ServerSettings
from foveal.errors import FovealError, RequestError
from foveal.service.catalog.base import Catalog


class Health(TypedDict):
    status: Literal["ok"]


_GET_ENDPOINTS = {
    "/v1/models": Endpoint("The served names", reply=models.ModelList),
    "/health": Endpoint("Whether requests are taken", reply=Health),
    "/health/live": Endpoint("Whether the process is up", reply=Health),
}


def create_app(
    catalog: Catalog, settings: ServerSettings, store: ConversationStore | None = None
) -> FastAPI:
    """Returns the app. Without a `store`, it keeps its conversations to itself."""
    created = int(time.time())
    metrics = Metrics(list(catalog.names))
    conversations = store or ConversationStore(
        settings.response_store_bytes, settings.response_store_seconds
    )
    parser = BodyParser(settings.max_json_depth, catalog.settings.max_text_chars)
    state = AppState(catalog, settings, parser, conversations)
    app = FastAPI(openapi_url=None)

    async def exchange(request: Request) -> Response:
        return Exchange(state, request.scope["route"].path)

    async def answer_query(request: Request) -> Response:
        path = request.scope["route"].path
        return json_response(wire_format_of(path).queries[path].respond(catalog))

    async def change_loras(request: Request) -> Response:
        return await loras.respond(state, request)

    for path in loras.ENDPOINTS:
        app.post(path)(change_loras)
    endpoints = dict(loras.ENDPOINTS) if settings.allowed_lora_path else {}
    for wire_format in WIRE_FORMATS:
        for path, route in wire_format.routes.items():
            app.post(path)(exchange)
            endpoints[path] = route.endpoint
        for path, query in wire_format.queries.items():
            app.api_route(path, methods=["GET", "HEAD"])(answer_query)
            endpoints[path] = query.endpoint

    @app.get("/v1/models")
    async def list_models() -> Response:
        return json_response(models.list_models(catalog, created))

    @app.get("/v1/models/{name:path}")
    async def get_model(name: str) -> Response:
        return json_response(models.make_card(catalog, name, created))

    @app.get(stored_responses.PATH)
    async def retrieve_response(request: Request, suffix: str) -> Response:
        store = OwnedStore(conversations, request.state.owner)
        response = await stored_responses.retrieve(store, f"resp_{suffix}", request.query_params)
        return Response(response, media_type="application/json")

    @app.delete(stored_responses.PATH)
    async def delete_response(request: Request, suffix: str) -> Response:
        store = OwnedStore(conversations, request.state.owner)
        return json_response(await stored_responses.delete(store, f"resp_{suffix}"))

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
        error = catalog.refusal()
        if error:
            return json_response(error_body(error, "/health"), 503)
        return json_response(Health(status="ok"))

    @app.api_route("/health/live", methods=["GET", "HEAD"])
    async def live() -> Response:
        return json_response(Health(status="ok"))

    @app.get("/metrics")
    async def scrape() -> Response:
        text = await asyncio.to_thread(metrics.render, await catalog.statuses())
        return Response(text, media_type=CONTENT_TYPE_LATEST)

    @app.post(markdown.PATH)
    async def render_markdown(request: Request) -> Response:
        return await markdown.respond(state, request)

    endpoints[markdown.PATH] = markdown.ENDPOINT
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
            allow_methods=["GET", "POST", "DELETE"],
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
    request.state.param = error.param
    error.__traceback__ = error.__context__ = None  # or a cycle would keep the request's data
    return error_response(error, route_path(request.scope))


async def _refuse_route(request: Request, error: HTTPException) -> Response:
    code = "method_not_allowed" if error.status_code == 405 else "not_found"
    response = await _refuse(request, RequestError(_explain(request, error), code=code))
    response.headers.update(error.headers or {})
    return response


def _explain(request: Request, error: HTTPException) -> str:
    path = route_path(request.scope)
    if error.status_code == 405:
        allowed = (error.headers or {}).get("Allow")
        return f"{error.detail}. This route takes {allowed}."
    lacking = missing_routes.explain(path)
    if lacking:
        return lacking
    if path.startswith("/v1/api/"):
        return f"{error.detail}. The base URL for Ollama's clients has no /v1."
    if path.startswith("/api/"):
        return f"{error.detail}. /openapi.json lists the routes."
    return f"{error.detail}. Chats go to POST /v1/chat/completions; the base URL ends in /v1."
