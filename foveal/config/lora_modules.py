"""Reads `--lora-modules`, in both of vLLM's forms."""

from typing import Any, NamedTuple

from foveal.config.kinds import JSON_OBJECT, Kind


class LoraModule(NamedTuple):
    """An adapter that is to be served under a name of its own."""

    name: str
    path: str  # a folder or a hub name
    base_model_name: str | None = None


def _read_module(value: Any) -> LoraModule:
    if isinstance(value, LoraModule):
        return value
    if isinstance(value, str) and not value.lstrip().startswith("{"):
        name, path = value.split("=", 1)
        return LoraModule(name, path)
    return LoraModule(**JSON_OBJECT.convert(value))


def _read_modules(value: Any) -> tuple[LoraModule, ...]:
    return tuple(map(_read_module, [value] if isinstance(value, str) else value))


def _is_complete(module: LoraModule) -> bool:
    texts = [module.name, module.path]
    if module.base_model_name is not None:
        texts.append(module.base_model_name)
    return all(text and isinstance(text, str) for text in texts)


LORA_MODULES = Kind(
    "NAME=PATH",
    "words of the form NAME=PATH, or JSON objects with name, path and perhaps base_model_name",
    _read_modules,
    accepts=lambda modules: all(map(_is_complete, modules)),
    takes_several=True,
    is_list=True,
)
