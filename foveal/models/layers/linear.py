"""Reads linear layers out of transformers' modules, fuses them, and hands them to the kernels."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from foveal.config.quantization import AT_LOAD, Scheme
from foveal.kernels.quantization import quantize
from foveal.kernels.reference import GroupedLinear, Kernels, Linear
from foveal.kernels.weights import (
    Dense,
    Quantized,
    Weight,
    align,
    are_alike,
    concatenate,
    select_outputs,
)
from foveal.models.loading import lazy


class Projection(NamedTuple):
    """A linear layer's parameters, in any weight format."""

    weight: Weight
    bias: Tensor | None

    def select(self, outputs: Tensor) -> "Projection":
        bias = None if self.bias is None else self.bias[outputs]
        return Projection(select_outputs(self.weight, outputs), bias)


def sensitive(scheme: Scheme | None) -> Scheme | None:
    """Returns the scheme for the output head and the vision tower, which need more bits."""
    return scheme and AT_LOAD["int8"]


@dataclass(frozen=True)
class LinearFactory:
    """Makes every linear layer of a model. It rounds dense weights to `scheme`, if there is one."""

    kernels: Kernels
    scheme: Scheme | None = None

    @property
    def sensitive(self) -> "LinearFactory":
        return replace(self, scheme=sensitive(self.scheme))

    @property
    def exact(self) -> "LinearFactory":
        """For a router, whose choices rounding would change."""
        return replace(self, scheme=None)

    def read(self, module: Any) -> Projection:
        parts = lazy.find(module)
        weight = parts[0][0].read() if parts else Dense(module.weight.detach())
        return Projection(self._round(weight), getattr(module, "bias", None))

    def from_tensors(self, values: Tensor, bias: Tensor | None) -> Projection:
        return Projection(self._round(Dense(values.detach())), bias)

    def fuse(self, *modules: Any) -> Linear:
        return self.build(*map(self.read, modules))

    def build(self, *projections: Projection) -> Linear:
        """Fuses projections of the same input into one product, with their outputs side by side.

        Those in different formats stay apart, and their outputs are joined.
        """
        weights, biases = zip(*projections, strict=True)
        have_bias = {bias is not None for bias in biases}
        if len(have_bias) > 1 or not all(are_alike(weights[0], other) for other in weights[1:]):
            return self._side_by_side([self.kernels.linear(*one) for one in projections])
        return self.kernels.linear(
            concatenate(weights), torch.cat(biases) if any(have_bias) else None
        )

    def build_grouped(self, module: Any, name: str) -> GroupedLinear:
        """Takes one of a module's stacks of experts, [experts, ..., inputs]."""
        if parts := lazy.find(module, name):
            experts = [[self._round(part.read()) for part in own] for own in parts]
        else:
            stack = getattr(module, name).detach()
            experts = [[self._round(Dense(matrix.flatten(0, -2)))] for matrix in stack]
        if all(are_alike(own[0], own[-1]) for own in experts):
            return self._stack([concatenate(experts.pop(0)) for _ in range(len(experts))])
        return self._side_by_side([self._stack(weights) for weights in zip(*experts, strict=True)])

    def _round(self, weight: Weight) -> Weight:
        if self.scheme and isinstance(weight, Dense):
            return quantize(weight.values, self.scheme, self.kernels.device)
        return weight

    def _stack(self, weights: Sequence[Weight]) -> GroupedLinear:
        packed = [weight for weight in weights if isinstance(weight, Quantized)]
        return self.kernels.grouped_linear(align(packed) if packed else weights)

    def _side_by_side(self, products: Sequence[Callable[..., Tensor]]) -> Callable[..., Tensor]:
        def apply(*inputs: Any) -> Tensor:
            parts = [product(*inputs) for product in products]
            out = parts[0].new_empty(*parts[0].shape[:-1], sum(part.shape[-1] for part in parts))
            self.kernels.run_captured(partial(torch.cat, parts, -1, out=out))
            return out

        return apply
