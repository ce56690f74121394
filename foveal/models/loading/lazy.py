"""Weights that transformers never holds: packed ones, and experts that it would copy to stack.

A module that has one keeps a parameter of the same shape on the meta device. The weight is read
when its layer is built, so only the layer in hand takes memory.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from foveal.config.quantization import Scheme
from foveal.kernels.weights import Weight, dequantize, select_inputs, select_outputs


@dataclass(frozen=True)
class LazyWeight:
    shape: tuple[int, int]
    scheme: Scheme | None  # None if it is dense
    read: Callable[[], Weight]

    def select_outputs(self, *spans: range) -> "LazyWeight":
        outputs: Any = slice(spans[0].start, spans[0].stop)  # a view, where that will do
        if spans[1:]:
            outputs = torch.tensor([output for span in spans for output in span])
        shape = sum(map(len, spans)), self.shape[1]
        return replace(self, shape=shape, read=lambda: select_outputs(self.read(), outputs))

    def select_inputs(self, inputs: range) -> "LazyWeight":
        shape = self.shape[0], len(inputs)
        return replace(self, shape=shape, read=lambda: select_inputs(self.read(), inputs))


# For each expert, or for a plain layer alone, the weights whose outputs lie side by side.
LazyParts = list[list[LazyWeight]]


def has_usual_experts(module: Any) -> bool:
    """Says whether a module is a stack of gated MLPs, laid out as transformers usually does."""
    unusual = ("has_bias", "is_transposed", "has_post_expert_norm")
    is_usual = getattr(module, "has_gate", False) and getattr(module, "is_concatenated", False)
    has_weights = {"gate_up_proj", "down_proj"} == set(module._parameters)
    return bool(is_usual and has_weights and not any(getattr(module, name) for name in unusual))


def attach(module: Any, name: str, parts: LazyParts) -> None:
    setattr(module, name, nn.Parameter(getattr(module, name).to("meta"), requires_grad=False))
    vars(module).setdefault("foveal_lazy", {})[name] = parts


def find(module: Any, name: str = "weight") -> LazyParts | None:
    """Returns None for an ordinary parameter, such as one that an adapter has replaced."""
    parts: LazyParts | None = getattr(module, "foveal_lazy", {}).get(name)
    return parts if parts and getattr(module, name).is_meta else None


def cut(module: Any, name: str, select: Callable[[LazyWeight], LazyWeight]) -> None:
    if parts := find(module, name):
        module.foveal_lazy[name] = [list(map(select, own)) for own in parts]


def find_all(model: Any) -> Iterator[tuple[Any, str, LazyParts]]:
    for module in model.modules():
        for name in getattr(module, "foveal_lazy", ()):
            if parts := find(module, name):
                yield module, name, parts


def unpack(module: Any, name: str, parts: LazyParts) -> None:
    """Gives a module the dense parameter, for code that reads it and does not call the module."""
    hollow = getattr(module, name)
    values = torch.cat([dequantize(part.read()) for own in parts for part in own])
    setattr(module, name, nn.Parameter(values.view(hollow.shape).to(hollow.dtype), False))


def walk(model: nn.Module, release_pages: Callable[[], None]) -> Iterator[tuple[str, Any]]:
    """Yields each module with its name, and releases the pages read before each layer."""
    stacks = (module for module in model.modules() if isinstance(module, nn.ModuleList))
    layers = {layer for stack in stacks for layer in stack}
    for name, module in model.named_modules():
        if module in layers:
            release_pages()
        yield name, module
