"""Applies the size limits in `mm_processor_kwargs` to transformers' image processor."""

from collections.abc import Mapping
from copy import copy
from typing import Any

from foveal.errors import RequestError
from foveal.utils import validation

_EDGES = {"min_pixels": "shortest_edge", "max_pixels": "longest_edge"}
_SOFT_TOKENS = (70, 140, 280, 560, 1120)  # the budgets that Gemma 4's processor allows
LIMIT_NAMES = (*_EDGES, *_EDGES.values(), "max_soft_tokens")


def read_limits(fields: Mapping[str, object], param: str) -> dict[str, int]:
    """Checks the values of fields whose names are among LIMIT_NAMES."""
    if fields.get("max_soft_tokens", _SOFT_TOKENS[0]) not in _SOFT_TOKENS:
        wanted = ", ".join(map(str, _SOFT_TOKENS))
        raise RequestError(
            f"max_soft_tokens must be one of {wanted}.", param=param, code="invalid_value"
        )
    return {name: validation.integer(n, f"{param}.{name}", 1, 2**31) for name, n in fields.items()}


def with_limits(images: Any, limits: Mapping[str, int]) -> tuple[Any, dict[str, int]]:
    """Returns a copy of an image processor with these limits, and the limits that it lacks."""
    images = copy(images)
    unused = dict(limits)
    if "max_soft_tokens" in unused and hasattr(images, "max_soft_tokens"):
        images.max_soft_tokens = unused.pop("max_soft_tokens")
    size = getattr(images, "size", None)
    if not size:
        return images, unused

    edges = {name: length for name, length in dict(size).items() if length}
    # Qwen's processor and its like state their areas under the names of edges.
    counts_pixels = hasattr(images, "merge_size") and edges.keys() == set(_EDGES.values())
    for name in list(unused):
        edge = _EDGES.get(name, name) if counts_pixels else name
        if edge in edges:
            edges[edge] = unused.pop(name)
    if counts_pixels:
        edges["shortest_edge"] = min(edges.values())
    images.size = type(size)(**edges)
    return images, unused
