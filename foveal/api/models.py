"""Lists the served models, and finds the one that a request names."""

from collections.abc import Mapping, Sequence
from typing import Literal, NotRequired

from typing_extensions import TypedDict

from foveal.errors import RequestError, quoted
from foveal.service.catalog.base import Catalog, State
from foveal.service.model_facts import Capability
from foveal.utils import validation

_MAX_SUGGESTED = 5


class ModelStatus(TypedDict):
    value: State  # as in llama.cpp
    error: NotRequired[str]


class ModelCard(TypedDict):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    max_model_len: int | None
    status: ModelStatus
    capabilities: list[Capability]
    root: NotRequired[str]  # an adapter's path
    parent: NotRequired[str]  # an adapter's base model
    digest: NotRequired[str]  # of an adapter's weights


class ModelList(TypedDict):
    object: Literal["list"]
    data: list[ModelCard]


def find_model(value: object, names: Mapping[str, Sequence[str]], default_tag: str = "") -> str:
    """Returns the first name of the model that a request asks for. No name is the first model's.

    The `default_tag` at a name's end may be there or not.
    """
    name = "" if value is None else validation.string(value, "model")
    for spelling in (name, name.removesuffix(default_tag), name + default_tag):
        for model, aliases in names.items():
            if not name or spelling in aliases:
                return model
    suggestions = " or ".join(map(repr, list(names)[:_MAX_SUGGESTED]))
    if len(names) > _MAX_SUGGESTED:
        suggestions += ", or another that /v1/models lists"
    raise RequestError(
        f"{quoted(name)} is not served here. Use {suggestions}.",
        param="model",
        code="model_not_found",
    )


def list_models(catalog: Catalog, created: int) -> ModelList:
    names = [name for aliases in catalog.names.values() for name in aliases]
    return ModelList(object="list", data=[make_card(catalog, name, created) for name in names])


def make_card(catalog: Catalog, name: str, created: int) -> ModelCard:
    model = find_model(name, catalog.names)
    info = catalog.describe(model)
    status = ModelStatus(value=info.state)
    if info.state == "failed":
        status["error"] = info.failure
    card = ModelCard(
        id=name or model,
        object="model",
        created=created,
        owned_by="foveal",
        max_model_len=info.max_model_len,
        status=status,
        capabilities=list(info.facts.capabilities),
    )
    if info.adapter:
        card["root"] = info.adapter.root
        card["parent"] = info.adapter.parent
        card["digest"] = info.adapter.digest
    return card
