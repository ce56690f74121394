"""Reads `response_format`, and vLLM's `structured_outputs`, into a Constraint."""

from collections.abc import Mapping
from typing import Any

from foveal.errors import RequestError, quoted
from foveal.protocol.constraint import Constraint, read_schema
from foveal.utils import validation

_ANY_OBJECT = {"type": "object"}
_KINDS = ("json", "choice", "regex", "grammar")


def read_constraint(request: Mapping[str, Any]) -> Constraint | None:
    """Reads OpenAI's `response_format` or one of vLLM's fields. `request` has no nulls."""
    openai = read_format(request.get("response_format"), "response_format", nested=True)
    vllm = _read_structured(request.get("structured_outputs", {}), "structured_outputs")
    older = [
        _read_one(kind, request[f"guided_{kind}"], f"guided_{kind}")
        for kind in _KINDS
        if f"guided_{kind}" in request
    ]
    first, *others = [*filter(None, [openai, vllm, *older]), None]
    if first and others[0]:
        raise RequestError(
            f"cannot be used with {first.param.partition('.')[0]}. Send one.", param=others[0].param
        )
    return first


def read_format(value: Any, param: str, nested: bool) -> Constraint | None:
    """Reads a response format. It is `nested` one level deeper in a chat than in a response."""
    if value is None:
        return None
    kinds = ("text", "json_object", "json_schema")
    kind = validation.choice(validation.mapping(value, param).get("type"), kinds, f"{param}.type")
    if kind == "text":
        return None
    if kind == "json_object":  # llama.cpp's clients put a schema here
        return read_schema(value.get("schema") or _ANY_OBJECT, f"{param}.schema")
    if nested:
        value = validation.mapping(value.get("json_schema"), param := f"{param}.json_schema")
    description = validation.string(value.get("description") or "", f"{param}.description")
    return read_schema(value.get("schema"), f"{param}.schema", description)


def _read_structured(value: object, param: str) -> Constraint | None:
    options = validation.mapping(value, param).items()
    given = {name: item for name, item in options if item is not None and item is not False}
    for name in given.keys() - {*_KINDS, "json_object"}:
        raise RequestError(
            f"{quoted(name)} is not supported. Use json_object, {', '.join(_KINDS)}.",
            param=param,
            code="unsupported_parameter",
        )
    if len(given) > 1:
        raise RequestError(f"has {' and '.join(given)}. Send one.", param=param)
    return next((_read_one(name, item, f"{param}.{name}") for name, item in given.items()), None)


def _read_one(kind: str, item: Any, param: str) -> Constraint:
    if kind == "regex":
        return Constraint("regex", validation.string(item, param), param)
    if kind == "grammar":
        return Constraint("grammar", validation.string(item, param), param)
    if kind == "choice":
        choices = tuple(validation.string(*choice) for choice in validation.items(item, param))
        if not choices:
            raise RequestError("is empty. List the allowed answers.", param=param)
        return Constraint("choice", choices, param)
    if kind == "json_object" and validation.boolean(item, param):
        item = _ANY_OBJECT
    return read_schema(validation.parse_json(item, param) if isinstance(item, str) else item, param)
