"""Reads linear layers out of transformers' modules, fuses them, and hands them to the kernels."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from foveal.config.quantization import AT_LOAD, BITS, Scheme
from foveal.kernels.quantization import measure_inputs, quantize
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

Operation = Callable[[Tensor], Tensor]

# A tower loses little to long groups, and each group's end costs a product some time.
_FOR_ENCODER = AT_LOAD["int8"]._replace(group_size=1024)


class Projection(NamedTuple):
    """A linear layer's parameters, in any weight format."""

    weight: Weight
    bias: Tensor | None
    scheme: Scheme | None  # that a dense weight is to be rounded to

    def select(self, outputs: Tensor) -> "Projection":
        bias = None if self.bias is None else self.bias[outputs]
        return self._replace(weight=select_outputs(self.weight, outputs), bias=bias)


def high_precision(scheme: Scheme | None) -> Scheme | None:
    """Returns the scheme for the output head and the vision tower, which need more bits."""
    return scheme and AT_LOAD["int8"]


def for_keys_and_values(scheme: Scheme | None) -> Scheme | None:
    """Those two are small, and at four bits they would cause nearly half of a model's error."""
    return high_precision(scheme) if scheme and BITS[scheme.format] < 8 else scheme


def replace_forward(module: Any, operation: Operation | None, kernels: Kernels) -> None:
    """Makes a module call `operation`, and drops its weights. None means that it is fused away."""
    module.forward = operation
    # Models read a module's weight to learn which type to compute in.
    module.weight = nn.Parameter(kernels.place(torch.empty(0)), requires_grad=False)
    module.bias = None


@dataclass(frozen=True)
class LinearFactory:
    """Makes every linear layer of a model. It rounds dense weights to `scheme`, if there is one."""

    kernels: Kernels
    scheme: Scheme | None = None

    @property
    def high_precision(self) -> "LinearFactory":
        return replace(self, scheme=high_precision(self.scheme))

    @property
    def exact(self) -> "LinearFactory":
        """For a router, whose choices rounding would change."""
        return replace(self, scheme=None)

    @property
    def for_keys_and_values(self) -> "LinearFactory":
        return replace(self, scheme=for_keys_and_values(self.scheme))

    def read(self, module: Any) -> Projection:
        parts = lazy.find(module)
        weight = parts[0][0].read() if parts else Dense(module.weight.detach())
        return Projection(weight, getattr(module, "bias", None), self.scheme)

    def fuse(self, *modules: Any) -> Linear:
        return self.build(*map(self.read, modules))

    def build(self, *projections: Projection) -> Linear:
        """Fuses projections of the same input into one product, with their outputs side by side.

        Those in different formats stay apart, and their outputs are joined.
        """
        runs: list[list[Projection]] = []
        for own in self._round(projections):
            last = runs[-1][-1] if runs else None
            if (
                last
                and are_alike(last.weight, own.weight)
                and (last.bias is None) == (own.bias is None)
            ):
                runs[-1].append(own)
            else:
                runs.append([own])
        products = []
        for run in runs:
            biases = [own.bias for own in run if own.bias is not None]
            weight = concatenate([own.weight for own in run])
            products.append(self.kernels.linear(weight, torch.cat(biases) if biases else None))
        return self._side_by_side(products) if products[1:] else products[0]

    def build_for_encoder(self, projection: Projection) -> Linear:
        scheme = projection.scheme and _FOR_ENCODER
        ((weight, bias, _),) = self._round([projection._replace(scheme=scheme)])
        return self.kernels.encoder_linear(weight, bias)

    def build_grouped(self, module: Any, name: str) -> GroupedLinear:
        """Takes one of a module's stacks of experts, [experts, ..., inputs]."""
        if parts := lazy.find(module, name):
            weights = [part.read() for own in parts for part in own]
        else:
            weights = [Dense(matrix.flatten(0, -2)) for matrix in getattr(module, name).detach()]
        weights = [
            own.weight for own in self._round([Projection(w, None, self.scheme) for w in weights])
        ]
        if not parts or len(parts[0]) == 1:
            return self._stack(weights)
        gates, ups = weights[0::2], weights[1::2]
        if all(map(are_alike, gates, ups)):
            return self._stack(list(map(concatenate, zip(gates, ups, strict=True))))
        return self._side_by_side([self._stack(gates), self._stack(ups)])

    def _round(self, projections: Sequence[Projection]) -> Iterator[Projection]:
        """Rounds the dense ones that have a scheme, with the same scales for their inputs."""
        rotated = [
            weight.values
            for weight, _, scheme in projections
            if isinstance(weight, Dense) and scheme and scheme.is_rotated
        ]
        device = self.kernels.device
        scales = measure_inputs(rotated).to(device) if rotated else None
        for own in projections:
            if own.scheme and isinstance(own.weight, Dense):
                own = own._replace(weight=quantize(own.weight.values, own.scheme, device, scales))
            yield own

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
