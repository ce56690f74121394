"""The WeightStore, which holds a model's matrices until their layers are built."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from foveal.kernels.weights import Dense, dequantize
from foveal.models.loading.lazy import LazyParts, LazyWeight

# The matrices of a module of experts, and how many projections lie side by side in each.
EXPERT_MATRICES = {"gate_up_proj": 2, "down_proj": 1}


class Origin(NamedTuple):
    """Which outputs and inputs of which module a weight has, so that an adapter's are cut alike."""

    module_name: str
    outputs: Tensor  # their indices, in the weight's order
    inputs: slice = slice(None)

    def select(self, outputs: Tensor) -> "Origin":
        return self._replace(outputs=self.outputs[outputs])


class WeightStore:
    """Maps the name of each linear layer's and each expert's matrix to its lazy weight.

    Merging an adapter and sharding replace a lazy weight with another, and read nothing. A layer
    takes its weights out as it is built, so only that layer's are ever in memory twice. `model`
    holds the other tensors, and a parameter without data for each matrix that it no longer has.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        lazy_weights: Mapping[str, LazyParts] | None = None,
        release_pages: Callable[[], None] = lambda: None,
    ) -> None:
        self.model = model
        self.release_pages = release_pages  # frees the memory that reading has used so far
        # A module that is dropped from the model takes its weights with it.
        self._weights: WeakKeyDictionary[nn.Module, dict[str, LazyParts]] = WeakKeyDictionary()
        self._names: WeakKeyDictionary[nn.Module, str] = WeakKeyDictionary()
        self._shards: WeakKeyDictionary[nn.Module, Origin] = WeakKeyDictionary()
        for path, module in model.named_modules():
            self._names[module] = path
            self._weights[module] = {
                name: _wrap(getattr(module, name), name) for name in list_matrices(module)
            }
        for full_name, parts in (lazy_weights or {}).items():
            path, _, name = full_name.rpartition(".")
            self._put(model.get_submodule(path), name, parts)

    def has(self, module: nn.Module, name: str = "weight") -> bool:
        return name in self._weights[module]

    def items(self) -> Iterator[tuple[nn.Module, str, LazyParts]]:
        for module in self.model.modules():
            for name, parts in self._weights[module].items():
                yield module, name, parts

    def assign(self, module: nn.Module, name: str, values: Tensor) -> None:
        """Gives a module another tensor, whether or not that is one of the store's matrices."""
        if isinstance(getattr(module, name), nn.Parameter):
            values = nn.Parameter(values, requires_grad=False)
        setattr(module, name, values)
        if self.has(module, name):
            self._weights[module][name] = _wrap(values, name)

    def update(
        self, module: nn.Module, name: str, function: Callable[[LazyWeight], LazyWeight]
    ) -> None:
        """Replaces each part of a matrix with what `function` makes of it."""
        parts = [[function(part) for part in expert] for expert in self._weights[module][name]]
        self._put(module, name, parts)

    def keep_outputs(self, module: nn.Module, *spans: range) -> None:
        """Cuts a linear layer's weight down to some of its outputs."""
        outputs = torch.cat([torch.arange(span.start, span.stop) for span in spans])
        self._shards[module] = self.find_origin(module).select(outputs)
        self.update(module, "weight", lambda weight: weight.select_outputs(*spans))

    def keep_inputs(self, module: nn.Module, inputs: range) -> None:
        """Cuts a linear layer's weight down to some of its inputs."""
        origin = self.find_origin(module)
        self._shards[module] = origin._replace(inputs=slice(inputs.start, inputs.stop))
        self.update(module, "weight", lambda weight: weight.select_inputs(inputs))

    def name_of(self, module: nn.Module) -> str:
        return self._names[module]

    def find_origin(self, module: Any) -> Origin:
        if module in self._shards:
            return self._shards[module]
        return Origin(self._names[module], torch.arange(len(module.weight)))

    def peek(self, module: nn.Module) -> LazyWeight:
        """Returns a linear layer's weight, and leaves it for the layer that is to hold it."""
        ((weight,),) = self._weights[module]["weight"]
        return weight

    def take(self, module: nn.Module, name: str = "weight") -> LazyParts:
        """Removes a matrix, for the layer that is to hold it."""
        return self._weights[module].pop(name)

    def restore_rest(self) -> None:
        """Gives the model, as dense parameters, the matrices that no layer has taken."""
        for module, name, parts in list(self.items()):
            self.take(module, name)
            placeholder = getattr(module, name)
            if placeholder.is_meta:
                values = torch.cat([dequantize(part.read()) for expert in parts for part in expert])
                dtype = values.dtype if parts[0][0].is_merged else placeholder.dtype
                self.assign(module, name, values.view(placeholder.shape).to(dtype))

    def walk(self) -> Iterator[tuple[str, Any]]:
        """Yields each module with its name, and releases the pages read before each layer."""
        stacks = (module for module in self.model.modules() if isinstance(module, nn.ModuleList))
        layers = {layer for stack in stacks for layer in stack}
        for path, module in self.model.named_modules():
            if module in layers:
                self.release_pages()
            yield path, module

    def _put(self, module: nn.Module, name: str, parts: LazyParts) -> None:
        previous = getattr(module, name)
        shape = [sum(part.shape[0] for part in parts[0]), parts[0][0].shape[1]]
        if previous.ndim == 3:
            shape.insert(0, len(parts))
        placeholder = torch.empty(shape, dtype=previous.dtype, device="meta")
        setattr(module, name, nn.Parameter(placeholder, requires_grad=False))
        self._weights[module][name] = parts


def list_matrices(module: nn.Module) -> list[str]:
    """Returns the names of a module's own parameters that the kernels can multiply by."""
    if type(module) is nn.Linear:
        return ["weight"]
    return list(EXPERT_MATRICES) if has_standard_experts(module) else []


def has_standard_experts(module: nn.Module) -> bool:
    """Says whether a module is a stack of gated MLPs, laid out as transformers usually does."""
    if not (getattr(module, "has_gate", False) and getattr(module, "is_concatenated", False)):
        return False
    names = {name for name, _ in module.named_parameters(recurse=False)}
    variants = ("has_bias", "is_transposed", "has_post_expert_norm")
    return names == set(EXPERT_MATRICES) and not any(getattr(module, name) for name in variants)


def _wrap(parameter: Tensor, name: str) -> LazyParts:
    """Returns the lazy weights of a matrix that the model already holds."""
    values = parameter.detach()
    if values.ndim == 2:
        return [[LazyWeight.dense(values)]]
    num_experts, num_outputs, num_inputs = values.shape
    size = num_outputs // EXPERT_MATRICES[name]

    def read(expert: int, start: int) -> Dense:
        return Dense(values[expert, start : start + size])

    starts = range(0, num_outputs, size)
    return [
        [LazyWeight((size, num_inputs), None, partial(read, expert, start)) for start in starts]
        for expert in range(num_experts)
    ]
