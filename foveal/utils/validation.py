"""Validates single request values, with errors that name the field and never echo it."""

import json
import math
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from foveal.errors import RequestError, brief, quoted

_MAX_ITEMS = 10_000
_MAX_DEPTH = 100
_CONTAINERS = (dict, list)
_KINDS = {
    type(None): "null",
    bool: "a boolean",
    int: "a number",
    float: "a number",
    str: "a string",
    list: "a list",
    dict: "an object",
}


def wrong(value: object, wanted: str, param: str) -> RequestError:
    if value is None:
        return RequestError(f"is missing; it must be {wanted}.", param=param, code="invalid_value")
    kind = _KINDS.get(type(value), type(value).__name__)
    return RequestError(f"must be {wanted}, not {kind}.", param=param, code="invalid_value")


def string(value: object, param: str) -> str:
    if not isinstance(value, str):
        raise wrong(value, "a string", param)
    return value


def boolean(value: object, param: str) -> bool:
    if not isinstance(value, bool):
        raise wrong(value, "true or false", param)
    return value


def mapping(value: object, param: str) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise wrong(value, "an object", param)
    return value


def load_json(text: str | bytes | bytearray) -> Any:
    """Parses JSON. Equal numbers share one object, which quarters the memory of a list of them."""
    return json.loads(text, parse_float=lru_cache(4096)(float), parse_int=lru_cache(4096)(int))


def parse_json(text: str | bytes, param: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        cause = f"is not valid JSON ({brief(error)})."
        raise RequestError(cause, param=param, code="invalid_value") from None


def json_object(value: object, param: str) -> dict[str, Any]:
    """Returns a copy that is plain JSON throughout, and shallow enough to walk recursively."""
    try:
        text = json.dumps(dict(mapping(value, param)), allow_nan=False, ensure_ascii=False)
        copy: dict[str, Any] = load_json(text.encode())
    except (TypeError, ValueError, RecursionError):
        cause = "holds what JSON cannot, such as NaN or half a character."
        raise RequestError(cause, param=param, code="invalid_value") from None
    if is_deeper(copy, _MAX_DEPTH):
        raise _too_deep(param)
    return copy


def json_or_text(text: str, param: str) -> Any:
    """Returns the value that a text holds, or the text itself if it is not JSON."""
    try:
        value = load_json(text)
    except ValueError:
        return text
    except RecursionError:
        raise _too_deep(param) from None
    if isinstance(value, _CONTAINERS) and is_deeper(value, _MAX_DEPTH):
        raise _too_deep(param)
    return value


def _too_deep(param: str) -> RequestError:
    return RequestError(f"is nested over {_MAX_DEPTH} deep. Flatten it.", param=param)


def is_deeper(value: dict[str, Any] | list[Any], max_depth: int) -> bool:
    level: list[Any] = [value]
    for _ in range(max_depth):
        inside = (v for item in level for v in (item.values() if isinstance(item, dict) else item))
        if not (level := [item for item in inside if isinstance(item, _CONTAINERS)]):
            return False
    return True


def present(value: object, param: str) -> dict[str, Any]:
    """Returns an object's fields without the nulls, which count as absent."""
    return {name: item for name, item in mapping(value, param).items() if item is not None}


def items(value: object, param: str) -> list[tuple[Any, str]]:
    """Returns a list's items, each with its field name for errors."""
    if not isinstance(value, list | tuple):
        raise wrong(value, "a list", param)
    if len(value) > _MAX_ITEMS:
        raise RequestError(f"has over {_MAX_ITEMS:,} items. Send fewer.", param=param)
    return [(item, f"{param}[{i}]") for i, item in enumerate(value)]


def choice(value: object, options: tuple[str, ...], param: str) -> str:
    wanted = "one of " + ", ".join(options)
    if not isinstance(value, str):
        raise wrong(value, wanted, param)
    if value not in options:
        raise RequestError(
            f"{quoted(value)} is not supported; use {wanted}.", param=param, code="invalid_value"
        )
    return value


def number(value: object, param: str, low: float, high: float) -> float:
    wanted = f"a number from {low:g} to {high:g}"
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise wrong(value, wanted, param)
    if not low <= value <= high:
        raise RequestError(f"must be {wanted}.", param=param, code="invalid_value")
    return float(value)


def integer(value: object, param: str, low: float, high: float = math.inf) -> int:
    wanted = f"a whole number from {low} " + ("up" if high == math.inf else f"to {high}")
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise wrong(value, wanted, param)
    if not low <= value <= high or (isinstance(value, float) and not value.is_integer()):
        raise RequestError(f"must be {wanted}.", param=param, code="invalid_value")
    return int(value)
