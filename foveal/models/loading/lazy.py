"""A weight that has not been read yet, and the functions that derive one from another."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from foveal.config.quantization import Scheme
from foveal.kernels.weights import Dense, Weight, select_inputs, select_outputs


@dataclass(frozen=True)
class LazyWeight:
    """A matrix, dense or packed, that takes no memory of its own until it is read."""

    shape: tuple[int, int]
    scheme: Scheme | None  # None if it is dense
    read: Callable[[], Weight]
    is_merged: bool = False  # `read` makes a new dense tensor, and not a view of a file

    @classmethod
    def dense(cls, values: Tensor) -> "LazyWeight":
        return cls((values.shape[0], values.shape[1]), None, partial(Dense, values))

    def then(self, function: Callable[[Weight], Weight]) -> "LazyWeight":
        """Returns the weight that `function` will make of this one, when it is read."""
        return replace(self, read=lambda: function(self.read()))

    def select_outputs(self, *spans: range) -> "LazyWeight":
        outputs: Tensor | slice = slice(spans[0].start, spans[0].stop)  # a view, where that will do
        if len(spans) > 1:
            outputs = torch.tensor([output for span in spans for output in span])
        shape = (sum(map(len, spans)), self.shape[1])
        return self._select(shape, lambda weight: select_outputs(weight, outputs))

    def select_inputs(self, inputs: range) -> "LazyWeight":
        shape = (self.shape[0], len(inputs))
        return self._select(shape, lambda weight: select_inputs(weight, inputs))

    def _select(self, shape: tuple[int, int], select: Callable[[Weight], Weight]) -> "LazyWeight":
        part = replace(self.then(select), shape=shape)
        return part.then(_copy) if self.is_merged else part  # a view would hold all of it


# For each expert, or for a plain layer alone, the weights whose outputs lie side by side.
LazyParts = list[list[LazyWeight]]


def _copy(weight: Weight) -> Weight:
    assert isinstance(weight, Dense)
    return Dense(weight.values.clone())
