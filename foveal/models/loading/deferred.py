"""Lets a module's parameter be computed when it is first read.

A loader takes a model apart one layer at a time. With deferred parameters, only the layer in hand
has computed ones, and the others are still pages of a mapped file.
"""

from collections import UserDict
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn

Compute = Callable[[], Tensor]  # returns a new tensor, with the same values every time


def defer(module: Any, name: str, compute: Compute) -> None:
    if not isinstance(module._parameters, _Parameters):
        module._parameters = _Parameters(module._parameters)
    module._parameters.defer(name, compute)


class _Parameters(UserDict[str, Tensor | None]):
    """Stands in for `Module._parameters`, through which torch reads and sets every parameter."""

    def __init__(self, parameters: dict[str, Tensor | None]) -> None:
        self._computes: dict[str, Compute] = {}
        super().__init__(parameters)

    def defer(self, name: str, compute: Compute) -> None:
        self.data[name], self._computes[name] = None, compute

    def __getitem__(self, name: str) -> Tensor | None:
        if self.data[name] is None and name in self._computes:
            self.data[name] = nn.Parameter(self._computes[name]().data, requires_grad=False)
        return self.data[name]

    def __setitem__(self, name: str, value: Tensor | None) -> None:
        """Defers a parameter again if it is cut to a shard, whose view would hold all of it."""
        compute, whole = self._computes.pop(name, None), self.data.get(name)
        if compute and whole is not None and value is not None and _is_part_of(value, whole):
            layout = value.shape, value.stride(), value.storage_offset()
            self.defer(name, partial(_compute_part, compute, *layout))
        else:
            self.data[name] = value


def _is_part_of(part: Tensor, whole: Tensor) -> bool:
    """Says whether `part` is a smaller view of `whole`, and nothing has edited either."""
    is_view = part.untyped_storage().data_ptr() == whole.untyped_storage().data_ptr()
    is_smaller = part.dtype == whole.dtype and part.numel() < whole.numel()
    return is_view and is_smaller and whole._version == 0


def _compute_part(compute: Compute, *layout: Any) -> Tensor:
    return compute().as_strided(*layout).clone()
