"""Takes linear layers out of a WeightStore, and rounds and fuses them for the kernels."""

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from foveal.config.quantization import AT_LOAD, BITS, Scheme
from foveal.kernels.quantization import estimate_gated_sizes, measure_inputs, quantize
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
from foveal.models.layers.lora import LoraLayers
from foveal.models.loading.store import Origin, WeightStore
from foveal.models.rounding import find_high_precision

Operation = Callable[[Tensor], Tensor]

# An encoder loses little to long groups, and each group's end costs a product some time.
FOR_ENCODER = AT_LOAD["int8"]._replace(group_size=1024)


class Projection(NamedTuple):
    """A linear layer's parameters, in any weight format."""

    weight: Weight
    bias: Tensor | None
    scheme: Scheme | None  # that a dense weight is to be rounded to
    origin: Origin

    def select(self, outputs: Tensor) -> "Projection":
        bias = None if self.bias is None else self.bias[outputs]
        weight = select_outputs(self.weight, outputs)
        return self._replace(weight=weight, bias=bias, origin=self.origin.select(outputs))


def high_precision(scheme: Scheme | None) -> Scheme | None:
    """Returns the scheme for the output head and the vision tower, which need more bits."""
    return scheme and AT_LOAD["int8"]


def at_least_eight_bits(scheme: Scheme | None) -> Scheme | None:
    """Returns the scheme for the layers that `find_high_precision` has chosen."""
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

    store: WeightStore
    kernels: Kernels
    scheme: Scheme | None = None
    eight_bit_modules: Container[nn.Module] = ()
    loras: LoraLayers = field(default_factory=LoraLayers)

    def for_decoder(self) -> Self:
        return replace(self, eight_bit_modules=find_high_precision(self.store.model))

    @property
    def high_precision(self) -> "LinearFactory":
        return replace(self, scheme=high_precision(self.scheme))

    @property
    def exact(self) -> "LinearFactory":
        """The factory for a router, whose choices rounding would change."""
        return replace(self, scheme=None)

    def read(self, module: Any) -> Projection:
        """Takes a linear layer's weight from the store. A router or a convolution holds its own."""
        if self.store.has(module):
            ((lazy_weight,),) = self.store.take(module)
            weight = lazy_weight.read()
        else:
            weight = Dense(module.weight.detach())
        scheme = self.scheme
        if module in self.eight_bit_modules:
            scheme = at_least_eight_bits(scheme)
        return Projection(
            weight, getattr(module, "bias", None), scheme, self.store.find_origin(module)
        )

    def fuse(self, *modules: Any) -> Linear:
        return self.build(*map(self.read, modules))

    def build(self, *projections: Projection) -> Linear:
        """Fuses projections of the same input into one product, with their outputs side by side.

        Those in different formats stay apart, and their outputs are joined.
        """
        runs: list[list[Projection]] = []
        for projection in self._round(projections):
            if runs and _can_fuse(runs[-1][-1], projection):
                runs[-1].append(projection)
            else:
                runs.append([projection])
        products = []
        for run in runs:
            biases = [projection.bias for projection in run if projection.bias is not None]
            weight = concatenate([projection.weight for projection in run])
            products.append(self.kernels.linear(weight, torch.cat(biases) if biases else None))
        linear = products[0] if len(products) == 1 else _side_by_side(products, self.kernels)
        origins = [projection.origin for projection in projections]
        num_inputs = projections[0].weight.shape[1]
        return self.loras.adapt_linear(linear, origins, num_inputs, self.kernels)

    def build_copy(self, weight: Weight) -> Linear:
        """Builds a product of a weight that stays in the store, and that no adapter changes."""
        (rounded,) = self._round_weights([weight], [self.scheme])
        return self.kernels.linear(rounded)

    def build_mlp(self, gate_and_up: Sequence[Any], down: Any) -> tuple[Linear, Linear]:
        """Builds a gated MLP's two products. The first is from two modules, or from a fused one."""
        first = list(map(self.read, gate_and_up))
        second = self.read(down)
        matrices = [weight.values for weight, *_ in first if isinstance(weight, Dense)]
        activation_sizes = None
        if second.scheme and second.scheme.is_rotated and len(matrices) == len(first):
            activation_sizes = estimate_gated_sizes(matrices)
        (rounded,) = self._round([second], activation_sizes)
        return self.build(*first), self.build(rounded)

    def build_with_gelu(self, projection: Projection) -> Linear:
        """Builds an encoder's product and the GELU after it, in one pass if that is possible."""
        if self.loras.num_slots:  # an adapter's product is added between the two
            linear = self.fuse_for_encoder(projection)
            gelu = self.kernels.gelu
            return lambda x: gelu(linear(x))
        (rounded,) = self._round([_for_encoder(projection)])
        return self.kernels.linear_gelu(rounded.weight, rounded.bias)

    def fuse_for_encoder(self, *projections: Projection) -> Linear:
        return self.build(*map(_for_encoder, projections))

    def build_grouped(self, module: nn.Module, name: str) -> GroupedLinear:
        """Builds one product for a matrix of every expert."""
        experts = self.store.take(module, name)
        parts = [part.read() for expert in experts for part in expert]
        weights = self._round_weights(parts, [self.scheme] * len(parts))
        if len(experts[0]) == 1:
            return self._stack(weights)
        gates = weights[0::2]
        ups = weights[1::2]
        if all(map(are_alike, gates, ups)):
            return self._stack([concatenate(pair) for pair in zip(gates, ups, strict=True)])
        return _side_by_side([self._stack(gates), self._stack(ups)], self.kernels)

    def _round(
        self, projections: Sequence[Projection], activation_sizes: Tensor | None = None
    ) -> list[Projection]:
        weights = self._round_weights(
            [projection.weight for projection in projections],
            [projection.scheme for projection in projections],
            activation_sizes,
        )
        pairs = zip(projections, weights, strict=True)
        return [projection._replace(weight=weight) for projection, weight in pairs]

    def _round_weights(
        self,
        weights: Sequence[Weight],
        schemes: Sequence[Scheme | None],
        activation_sizes: Tensor | None = None,
    ) -> list[Weight]:
        """Rounds the dense ones that have a scheme, with the same scales for their inputs."""
        pairs = list(zip(weights, schemes, strict=True))
        rotated = [
            weight.values
            for weight, scheme in pairs
            if isinstance(weight, Dense) and scheme and scheme.is_rotated
        ]
        device = self.kernels.device
        scales = measure_inputs(rotated, activation_sizes).to(device) if rotated else None
        rounded = []
        for weight, scheme in pairs:
            if scheme and isinstance(weight, Dense):
                weight = quantize(weight.values, scheme, device, scales)
            rounded.append(weight)
        return rounded

    def _stack(self, weights: Sequence[Weight]) -> GroupedLinear:
        packed = [weight for weight in weights if isinstance(weight, Quantized)]
        return self.kernels.grouped_linear(align(packed) if packed else weights)


def _for_encoder(projection: Projection) -> Projection:
    return projection._replace(scheme=projection.scheme and FOR_ENCODER)


def _can_fuse(first: Projection, second: Projection) -> bool:
    return are_alike(first.weight, second.weight) and (first.bias is None) == (second.bias is None)


def _side_by_side(
    products: Sequence[Callable[..., Tensor]], kernels: Kernels
) -> Callable[..., Tensor]:
    def apply(*inputs: Any) -> Tensor:
        return kernels.join([product(*inputs) for product in products])

    return apply
