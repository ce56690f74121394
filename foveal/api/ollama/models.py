"""/api/tags, /api/ps, /api/show and /api/version. None of them loads a model."""

import time
from importlib.metadata import version

from typing_extensions import TypedDict

from foveal.api.ollama.replies import to_timestamp
from foveal.api.wire_format import Endpoint, Query, RequestContext, Route
from foveal.errors import EngineError
from foveal.protocol.request_model import RequestModel
from foveal.service.catalog.base import Catalog, ModelInfo
from foveal.service.model_facts import Capability

_API_VERSION = "0.12.11"  # of Ollama, whose fields are served. Clients turn features on by it.
_FOR_EVER_SECONDS = 100 * 365 * 86_400


class ModelDetails(TypedDict):
    parent_model: str
    format: str
    family: str
    families: list[str]
    parameter_size: str
    quantization_level: str


class ListedModel(TypedDict):
    name: str
    model: str
    modified_at: str
    size: int
    digest: str
    details: ModelDetails
    capabilities: list[Capability]


class RunningModel(ListedModel):
    expires_at: str
    size_vram: int
    context_length: int


class Tags(TypedDict):
    models: list[ListedModel]


class RunningModels(TypedDict):
    models: list[RunningModel]


class Version(TypedDict):
    version: str
    foveal: str


class ShowRequest(RequestModel):
    model: str | None = None


class ShownModel(TypedDict):
    modified_at: str
    details: ModelDetails
    model_info: dict[str, object]
    capabilities: list[Capability]
    # These are in Ollama's own syntaxes, so they are empty.
    template: str
    modelfile: str
    parameters: str


def _to_details(info: ModelInfo) -> ModelDetails:
    facts = info.facts
    return ModelDetails(
        parent_model=info.adapter.parent if info.adapter else "",
        format="safetensors",
        family=facts.model_type,
        families=[facts.model_type],
        parameter_size="",
        quantization_level=facts.quantization,
    )


def _to_listed(name: str, info: ModelInfo) -> ListedModel:
    facts = info.facts
    return ListedModel(
        name=name,
        model=name,
        modified_at=to_timestamp(facts.modified_at),
        size=facts.weight_bytes,
        digest=facts.digest,
        details=_to_details(info),
        capabilities=list(facts.capabilities),
    )


def _to_running(name: str, info: ModelInfo) -> RunningModel:
    footprint = info.footprint
    size = footprint.num_bytes * len(footprint.devices) if footprint else info.facts.weight_bytes
    seconds_left = _FOR_EVER_SECONDS if info.seconds_left is None else info.seconds_left
    return {
        **_to_listed(name, info),
        "size": size,
        "size_vram": size if info.is_on_gpu else 0,
        "expires_at": to_timestamp(time.time() + seconds_left),
        "context_length": info.max_model_len or 0,
    }


def _list_tags(catalog: Catalog) -> Tags:
    models = []
    for model, names in catalog.names.items():
        info = catalog.describe(model)
        if info.facts.capabilities:  # or else its files cannot be read
            models += [_to_listed(name, info) for name in names]
    return Tags(models=models)


def _list_running(catalog: Catalog) -> RunningModels:
    infos = {name: catalog.describe(name) for name in catalog.names}
    bases = {name: info for name, info in infos.items() if not info.adapter}  # they hold the memory
    loaded = [_to_running(name, info) for name, info in bases.items() if info.state == "loaded"]
    return RunningModels(models=loaded)


def _give_version(catalog: Catalog) -> Version:
    return Version(version=_API_VERSION, foveal=version("foveal"))


async def _show(context: RequestContext, request: ShowRequest) -> ShownModel:
    info = context.info
    facts = info.facts
    if not facts.capabilities:
        raise EngineError(f"{context.model} cannot be read. {info.failure}", code="load_failed")
    return ShownModel(
        modified_at=to_timestamp(facts.modified_at),
        details=_to_details(info),
        model_info={
            "general.architecture": facts.model_type,
            "general.basename": context.model,
            f"{facts.model_type}.context_length": info.max_model_len or facts.max_positions,
        },
        capabilities=list(facts.capabilities),
        template="",
        modelfile="",
        parameters="",
    )


TAGS_QUERY = Query(Endpoint("The served models, in Ollama's shape", reply=Tags), _list_tags)
PS_QUERY = Query(Endpoint("The loaded models", reply=RunningModels), _list_running)
VERSION_QUERY = Query(Endpoint("The versions of the API and foveal", reply=Version), _give_version)
SHOW_ROUTE = Route(
    Endpoint("What a model is and can do", request=ShowRequest, reply=ShownModel),
    ShowRequest.read,
    _show,
)
