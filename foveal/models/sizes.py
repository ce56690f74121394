"""Counts what a model's weights will take once they are loaded, before any is read."""

from collections.abc import Iterator
from typing import Any

from torch import nn

from foveal.config.quantization import Scheme
from foveal.kernels.reference import Kernels
from foveal.models.layers.linear import for_keys_and_values, high_precision
from foveal.models.loading import lazy
from foveal.models.loading.weights import WeightSource


def list_schemes(weights: WeightSource, at_load: Scheme | None) -> list[Scheme]:
    """Returns the schemes of the packed weights, beginning with the one that has most bytes."""
    sizes: dict[Scheme, int] = {}
    for shape, scheme in _matrices(weights.meta_model, at_load):
        if scheme:
            sizes[scheme] = sizes.get(scheme, 0) + scheme.count_bytes(*shape)
    return sorted(sizes, key=sizes.__getitem__, reverse=True)


def count_weight_bytes(
    weights: WeightSource, at_load: Scheme | None, kernels: Kernels, widens_others: bool = False
) -> int:
    """With `widens_others`, parameters outside the products have the activations' type."""
    model, itemsize = weights.meta_model, kernels.dense_itemsize(weights.dtype)
    in_matrix = kernels.matrix_itemsize(weights.dtype)
    total = sum(
        scheme.count_bytes(*shape) if scheme else round(shape[0] * shape[1] * in_matrix)
        for shape, scheme in _matrices(model, at_load)
    )
    in_products = {id(getattr(module, name)) for module, name in _products(model)}
    head, table = model.get_output_embeddings(), model.get_input_embeddings().weight
    # A tied table is a second copy, unless the head is dense too or the table stays in its file.
    if id(table) in in_products and (widens_others or (at_load and kernels.device.type != "cpu")):
        in_products.remove(id(head.weight))
    num_others = sum(p.numel() for p in model.parameters() if id(p) not in in_products)
    return total + num_others * (kernels.activation_dtype.itemsize if widens_others else itemsize)


def _products(model: Any) -> Iterator[tuple[Any, str]]:
    for module in model.modules():
        if type(module) is nn.Linear:
            yield module, "weight"
        elif lazy.has_usual_experts(module):
            yield from ((module, "gate_up_proj"), (module, "down_proj"))


def _matrices(
    model: Any, at_load: Scheme | None
) -> Iterator[tuple[tuple[int, int], Scheme | None]]:
    in_layers = set(model.get_decoder().modules()) - {model.get_output_embeddings()}
    small = {m for path, m in model.named_modules() if path.endswith((".k_proj", ".v_proj"))}
    for module, name in _products(model):
        rounded = for_keys_and_values(at_load) if module in small else at_load
        rounded = rounded if module in in_layers else high_precision(at_load)
        if parts := lazy.find(module, name):
            yield from ((part.shape, part.scheme or rounded) for own in parts for part in own)
        else:
            weight = getattr(module, name)
            yield (weight.numel() // weight.shape[-1], weight.shape[-1]), rounded
