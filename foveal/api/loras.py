"""vLLM's routes that load and unload an adapter while the server runs."""

from typing import ClassVar

from fastapi import Request, Response
from fastapi.responses import PlainTextResponse
from starlette.requests import ClientDisconnect

from foveal.api.body import read_body
from foveal.api.exchange import AppState
from foveal.api.wire_format import Endpoint, Json
from foveal.config.lora_modules import LoraModule
from foveal.errors import RequestError
from foveal.protocol.request_model import RequestModel, Unsupported
from foveal.service.loras.catalog import LoraCatalog

_MAX_NAME_CHARS = 256


class LoadLoraRequest(RequestModel):
    unsupported: ClassVar[Unsupported] = {"is_3d_lora_weight": (False,)}

    lora_name: str
    lora_path: str
    load_inplace: bool = False
    base_model_name: str | None = None


class UnloadLoraRequest(RequestModel):
    lora_name: str


async def _load(catalog: LoraCatalog, fields: Json) -> str:
    request = LoadLoraRequest.read(fields)
    name = request.lora_name
    _check_name(name, "lora_name")
    if request.base_model_name is not None:
        _check_name(request.base_model_name, "base_model_name")
    module = LoraModule(name, request.lora_path, request.base_model_name)
    await catalog.load(module, may_replace=request.load_inplace)
    return f"Success: LoRA adapter '{name}' added successfully."


async def _unload(catalog: LoraCatalog, fields: Json) -> str:
    name = UnloadLoraRequest.read(fields).lora_name
    await catalog.unload(name)
    return f"Success: LoRA adapter '{name}' removed successfully."


def _check_name(name: str, param: str) -> None:
    if not (0 < len(name) <= _MAX_NAME_CHARS and name.isprintable()):
        raise RequestError(
            f"must have 1 to {_MAX_NAME_CHARS} printable characters.",
            param=param,
            code="invalid_value",
        )


ENDPOINTS = {
    "/v1/load_lora_adapter": Endpoint("Adds a LoRA adapter", str, request=LoadLoraRequest),
    "/v1/unload_lora_adapter": Endpoint("Removes a LoRA adapter", str, request=UnloadLoraRequest),
}


async def respond(app: AppState, request: Request) -> Response:
    """Answers either route, in plain text as vLLM does."""
    catalog = app.catalog
    if not (app.settings.allowed_lora_path and isinstance(catalog, LoraCatalog)):
        raise RequestError(
            "This route is off. Start the server with --enable-lora and --allowed-lora-path "
            "FOLDER, the only folder that it may then read adapters from.",
            code="not_found",
        )
    with catalog.admit(request.state.trace) as admission:
        try:
            body = await read_body(request, app.settings, admission.charge)
        except ClientDisconnect:
            request.state.outcome = "client_left"
            return Response(status_code=400)
        fields = await app.parser.parse(body, dict)
        is_load = ENDPOINTS[request.scope["route"].path].request is LoadLoraRequest
        act = _load if is_load else _unload
        return PlainTextResponse(await act(catalog, fields))
