"""Reads linear layers out of transformers' modules, fuses them, and hands them to the kernels."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from foveal.kernels.reference import GroupedLinear, Kernels, Linear
from foveal.kernels.weights import Dense, Weight, concatenate, quantize, select_outputs


class Projection(NamedTuple):
    """A linear layer's parameters, in any weight format."""

    weight: Weight
    bias: Tensor | None

    def select(self, outputs: Tensor) -> "Projection":
        bias = None if self.bias is None else self.bias[outputs]
        return Projection(select_outputs(self.weight, outputs), bias)


class LinearFactory:
    """Decides each weight's format. Every linear layer of a model is made here."""

    def __init__(self, kernels: Kernels, quantization: str | None) -> None:
        self.kernels, self._quantization = kernels, quantization

    def itemsize(self, stored: torch.dtype) -> int:
        """Returns the bytes that one element of a weight will take."""
        return torch.int8.itemsize if self._quantization else self.kernels.dense_itemsize(stored)

    def read(self, module: Any) -> Projection:
        return self.from_tensors(module.weight, module.bias)

    def from_tensors(self, values: Tensor, bias: Tensor | None) -> Projection:
        return Projection(quantize(Dense(values.detach()), self._quantization), bias)

    def build(self, *projections: Projection) -> Linear:
        """Fuses projections of the same input into one product, with their outputs side by side."""
        biases = [bias for _, bias in projections if bias is not None]
        weight = concatenate([weight for weight, _ in projections])
        return self.kernels.linear(weight, torch.cat(biases) if biases else None)

    def build_grouped(self, values: Tensor) -> GroupedLinear:
        """Takes the experts' matrices, as [experts, ..., inputs]."""
        weight, _ = self.from_tensors(values.flatten(0, -2), None)
        return self.kernels.grouped_linear(weight, len(values))

    def fuse(self, *modules: Any) -> Linear:
        return self.build(*map(self.read, modules))
