"""Counts what a model's weights will take once they are loaded, before any is read."""

from collections import Counter
from collections.abc import Iterator

from foveal.config.quantization import Scheme
from foveal.kernels.reference import Kernels
from foveal.models.layers.linear import at_least_eight_bits, high_precision
from foveal.models.loading.store import WeightStore
from foveal.models.loading.weights import WeightSource
from foveal.models.rounding import find_high_precision


def list_schemes(weights: WeightSource, at_load: Scheme | None) -> list[Scheme]:
    """Returns the schemes of the packed weights, beginning with the one that has most bytes."""
    sizes: Counter[Scheme] = Counter()
    for shape, scheme in _matrices(weights.meta_store, at_load):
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
    matrix_bytes = sum(
        scheme.count_bytes(*shape) if scheme else round(shape[0] * shape[1] * matrix_itemsize)
        for shape, scheme in _matrices(store, at_load)
    )
    counted = {getattr(module, name) for module, name, _ in store.items()}
    # A tied table is a second copy, unless the head is dense too or the table stays in its file.
    if widens_others or (at_load and kernels.device.type != "cpu"):
        counted.discard(store.model.get_input_embeddings().weight)
    others = set(store.model.parameters()) - counted
    itemsize = kernels.dense_itemsize(weights.dtype)
    if widens_others:
        itemsize = kernels.activation_dtype.itemsize
    return matrix_bytes + itemsize * sum(int(parameter.numel()) for parameter in others)


def _matrices(
    store: WeightStore, at_load: Scheme | None
) -> Iterator[tuple[tuple[int, int], Scheme | None]]:
    """Yields each matrix's shape, and the scheme that it will have."""
    model = store.model
    in_layers = set(model.get_decoder().modules()) - {model.get_output_embeddings()}
    eight_bit_modules = find_high_precision(model)
    for module, _, parts in store.items():
        rounded = at_load
        if module not in in_layers:
            rounded = high_precision(at_load)
        elif module in eight_bit_modules:
            rounded = at_least_eight_bits(at_load)
        yield from ((part.shape, part.scheme or rounded) for expert in parts for part in expert)
