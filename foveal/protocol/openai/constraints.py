"""Reads `response_format`, and vLLM's `structured_outputs`, into a Constraint."""

from collections.abc import Mapping
from typing import Any

from foveal.errors import RequestError, quoted
from foveal.protocol.constraint import Constraint, read_schema
from foveal.utils import validation

_ANY_OBJECT = {"type": "object"}


def read_constraint(request: Mapping[str, Any]) -> Constraint | None:
    """Reads OpenAI's `response_format` or vLLM's `structured_outputs`. `request` has no nulls."""
    openai = read_format(request.get("response_format"), "response_format", nested=True)
    vllm = _read_structured(request.get("structured_outputs", {}), "structured_outputs")
    if openai and vllm:
        raise RequestError("cannot be used with response_format. Send one.", param=vllm.param)
    return openai or vllm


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
    for name in given.keys() - {"json", "json_object", "choice", "regex"}:
        raise RequestError(
            f"{quoted(name)} is not supported. Use json, json_object, choice or regex.",
            param=param,
            code="unsupported_parameter",
        )
    if len(given) > 1:
        raise RequestError(f"has {' and '.join(given)}. Send one.", param=param)
    for name, item in given.items():
        param = f"{param}.{name}"
        if name == "regex":
            return Constraint("regex", validation.string(item, param), param)
        if name == "choice":
            choices = tuple(validation.string(*choice) for choice in validation.items(item, param))
            if not choices:
                raise RequestError("is empty. List the allowed answers.", param=param)
            return Constraint("choice", choices, param)
        if name == "json_object" and validation.boolean(item, param):
            item = _ANY_OBJECT
        return read_schema(
            validation.parse_json(item, param) if isinstance(item, str) else item, param
        )
    return None
