"""Validates single values, with errors that name the field and never echo it.

Settings and `Sampling` use these functions directly, since the command line starts without
pydantic. The requests' models give their errors the same wording.
"""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from foveal.errors import RequestError, brief, quoted

# Takes a value and its field's name. It returns the value in its normal form, or raises.
Check = Callable[[object, str], object]

MAX_ITEMS = 10_000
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
    """Returns the error for a value that is missing, or of the wrong type."""
    if value is None:
        return RequestError(f"is missing; it must be {wanted}.", param=param, code="invalid_value")
    kind = _KINDS.get(type(value), type(value).__name__)
    return RequestError(f"must be {wanted}, not {kind}.", param=param, code="invalid_value")


def not_among(value: object, options: Sequence[str], param: str) -> RequestError:
    wanted = "one of " + ", ".join(options)
    if not isinstance(value, str):
        return wrong(value, wanted, param)
    return RequestError(
        f"{quoted(value)} is not supported; use {wanted}.", param=param, code="invalid_value"
    )


def too_many_items(param: str) -> RequestError:
    return RequestError(f"has over {MAX_ITEMS:,} items. Send fewer.", param=param)


def not_supported(param: str, remedy: str = "Leave it out") -> RequestError:
    return RequestError(f"is not supported. {remedy}.", param=param, code="unsupported_parameter")


def unknown_name(name: str, remedy: str, param: str) -> RequestError:
    """Returns the error for a key of an object that takes only certain keys."""
    return RequestError(
        f"{quoted(name)} is not supported. Use {remedy}.", param=param, code="unsupported_parameter"
    )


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


def json_text(value: object, param: str) -> str:
    """Returns an object or a list written out as JSON."""
    if not isinstance(value, _CONTAINERS):
        raise wrong(value, "an object or a list", param)
    json_object({"": value}, param)
    return string(json.dumps(value, ensure_ascii=False), param)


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
    """Says whether lists and objects are nested over `max_depth` deep. It does not recurse."""
    level = [value]
    for _ in range(max_depth):
        level = [
            child
            for parent in level
            for child in (parent.values() if isinstance(parent, dict) else parent)
            if isinstance(child, _CONTAINERS)
        ]
        if not level:
            return False
    return True


def present(value: object, param: str) -> dict[str, Any]:
    """Returns an object's fields without the nulls, which count as absent."""
    return {name: item for name, item in mapping(value, param).items() if item is not None}


def items(value: object, param: str) -> list[tuple[Any, str]]:
    """Returns a list's items, each with its field name for errors."""
    if not isinstance(value, list | tuple):
        raise wrong(value, "a list", param)
    if len(value) > MAX_ITEMS:
        raise too_many_items(param)
    return [(item, f"{param}[{i}]") for i, item in enumerate(value)]


def one_or_many(value: object, param: str) -> list[tuple[object, str]]:
    """Returns a list's items with their names, or any other value as the only item."""
    return items(value, param) if isinstance(value, list) else [(value, param)]


def choice(value: object, options: tuple[str, ...], param: str) -> str:
    if not isinstance(value, str) or value not in options:
        raise not_among(value, options, param)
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


@dataclass(frozen=True)
class Number:
    """A check of a number, whose bounds can be read for a JSON schema."""

    low: float
    high: float

    def __call__(self, value: object, param: str) -> float:
        return number(value, param, self.low, self.high)


@dataclass(frozen=True)
class Integer:
    """A check of a whole number, whose bounds can be read for a JSON schema."""

    low: int
    high: float = math.inf

    def __call__(self, value: object, param: str) -> int:
        return integer(value, param, self.low, self.high)
