"""Counts what a model's weights will take once they are loaded, before any is read."""

from collections import Counter
from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

from torch import nn

from foveal.config.model import MoeConfig
from foveal.config.quantization import Scheme
from foveal.kernels.reference import Kernels
from foveal.models.layers.linear import at_least_eight_bits, high_precision
from foveal.models.loading.store import WeightStore, has_standard_experts
from foveal.models.loading.weights import WeightSource
from foveal.models.rounding import find_high_precision


class _Matrix(NamedTuple):
    module: nn.Module
    shape: tuple[int, int]
    scheme: Scheme | None  # that it will have

    def count_bytes(self, dense_itemsize: float) -> int:
        if self.scheme:
            return self.scheme.count_bytes(*self.shape)
        return round(self.shape[0] * self.shape[1] * dense_itemsize)


def list_schemes(weights: WeightSource, at_load: Scheme | None) -> list[Scheme]:
    """Returns the schemes of the packed weights, beginning with the one that has most bytes."""
    sizes: Counter[Scheme] = Counter()
    for _, shape, scheme in _matrices(weights.meta_store, at_load):
        if scheme:
            sizes[scheme] += scheme.count_bytes(*shape)
    return [scheme for scheme, _ in sizes.most_common()]


def count_weight_bytes(
    weights: WeightSource, at_load: Scheme | None, kernels: Kernels, widens_others: bool = False
) -> int:
    """Returns the bytes of the loaded weights.

    With `widens_others`, the parameters that are no matrices have the activations' type.
    """
    store = weights.meta_store
    matrix_itemsize = kernels.matrix_itemsize(weights.dtype)
    matrix_bytes = sum(matrix.count_bytes(matrix_itemsize) for matrix in _matrices(store, at_load))
    counted = {getattr(module, name) for module, name, _ in store.items()}
    # A tied table is a second copy, unless the head is dense too or the table stays in its file.
    table = store.model.get_input_embeddings()
    if table and (widens_others or (at_load and kernels.device.type != "cpu")):
        counted.discard(table.weight)
    others = set(store.model.parameters()) - counted
    itemsize = kernels.dense_itemsize(weights.dtype)
    if widens_others:
        itemsize = kernels.activation_dtype.itemsize
    return matrix_bytes + itemsize * sum(int(parameter.numel()) for parameter in others)


def count_step_bytes(
    weights: WeightSource,
    at_load: Scheme | None,
    kernels: Kernels,
    experts: MoeConfig | None = None,
    reads_head: bool = True,
) -> float:
    """Returns the bytes of the decoder's matrices that one token reads."""
    itemsize = kernels.matrix_itemsize(weights.dtype)
    return sum(_count_reads(weights.meta_store, at_load, itemsize, experts, reads_head))


def find_expert_share(
    weights: WeightSource, at_load: Scheme | None, experts: MoeConfig | None
) -> float:
    """Returns the fraction of a token's bytes that are its own experts'."""
    if not experts:
        return 0
    shared, routed = _count_reads(weights.meta_store, at_load, weights.dtype.itemsize, experts)
    return routed / (shared + routed)


def _count_reads(
    store: WeightStore,
    at_load: Scheme | None,
    dense_itemsize: float,
    experts: MoeConfig | None,
    reads_head: bool = True,
) -> tuple[float, float]:
    """Returns the bytes that every token reads, and those of the experts that one is routed to."""
    modules = set(store.model.get_decoder().modules())
    if reads_head:
        modules.add(store.model.get_output_embeddings())
    shared = routed = 0.0
    for matrix in _matrices(store, at_load):
        if experts and has_standard_experts(matrix.module):
            routed += matrix.count_bytes(dense_itemsize) * experts.top_k / experts.num_experts
        elif matrix.module in modules:
            shared += matrix.count_bytes(dense_itemsize)
    return shared, routed


def _matrices(store: WeightStore, at_load: Scheme | None) -> Iterator[_Matrix]:
    model = store.model
    in_layers = set(model.get_decoder().modules()) - {model.get_output_embeddings()}
    eight_bit_modules = find_high_precision(model)
    for module, _, parts in store.items():
        rounded = at_load
        if module not in in_layers:
            rounded = high_precision(at_load)
        elif module in eight_bit_modules:
            rounded = at_least_eight_bits(at_load)
        for part in chain.from_iterable(parts):
            yield _Matrix(module, part.shape, part.scheme or rounded)
