"""Moves a decoder's layers onto the kernels, fusing those that are seen to be the usual ones.

A name is only a hint. A norm or an MLP is tried on test values, and left alone unless it computes
exactly what the kernel does.
"""

import inspect
from functools import partial
from typing import Any, get_args

import torch
from torch import Tensor, nn

from foveal.config.model import Activation
from foveal.kernels.reference import Kernels
from foveal.models.generic.modules import replace_linear
from foveal.models.generic.replay import Operation, Replayed
from foveal.models.layers.linear import LinearFactory

_REFERENCE = Kernels(torch.device("cpu"), torch.float32)
_MLP = ("gate_proj", "up_proj", "down_proj")
_QKV = ("q_proj", "k_proj", "v_proj")


def fuse(module: Any, movable: set[Any], linears: LinearFactory) -> None:
    """Fuses what it can of `module`, and takes the linear layers that it uses out of `movable`."""
    kernels = linears.kernels
    if (parts := _find_parts(module, _MLP, movable)) and (activation := _try_as_mlp(module, parts)):
        gate_up, down = linears.fuse(*parts[:2]), linears.fuse(parts[2])
        module.forward = Replayed(
            lambda x: down(kernels.act_and_mul(gate_up(x), activation)), kernels
        )
        for part in parts:
            replace_linear(part, None, kernels)
        movable.difference_update(parts)
    elif (parts := _find_parts(module, _QKV, movable)) and len({p.in_features for p in parts}) == 1:
        qkv = linears.build(
            linears.read(parts[0]), *map(linears.for_keys_and_values.read, parts[1:])
        )
        shared = _SharedInput(Replayed(qkv, kernels), parts)
        for index, part in enumerate(parts):
            replace_linear(part, partial(shared.output, index), kernels)
        movable.difference_update(parts)
    elif type(module).__name__.endswith("RMSNorm") and (found := _try_as_rms_norm(module)):
        weight, eps = kernels.place_float32(found[0]), found[1]
        module.forward = Replayed(
            lambda x: kernels.fused_add_rms_norm(x, None, weight, eps), kernels
        )


class _SharedInput:
    """Computes several projections in one product, when the first of them is given a new input."""

    def __init__(self, fused: Operation, parts: list[Any]) -> None:
        self._fused, self._widths = fused, [part.out_features for part in parts]
        self._input: Tensor | None = None
        self._outputs: dict[int, Tensor] = {}

    def output(self, index: int, x: Tensor) -> Tensor:
        if x is not self._input or index not in self._outputs:
            self._outputs = dict(enumerate(self._fused(x).split_with_sizes(self._widths, -1)))
        output = self._outputs.pop(index)
        self._input = x if self._outputs else None
        return output


def _find_parts(module: Any, names: tuple[str, ...], movable: set[Any]) -> list[Any]:
    """Returns these children if they are all movable, and all or none have a bias."""
    parts = [module._modules.get(name) for name in names]
    is_alike = movable.issuperset(parts) and len({part.bias is None for part in parts}) == 1
    return parts if is_alike else []


def _try_as_mlp(module: Any, parts: list[Any]) -> Activation | None:
    """Runs the module around made-up projections, which are large enough to show any clamp."""
    gate, _, down = parts
    if {*module.parameters()} != {p for part in parts for p in part.parameters()}:
        return None
    x, y, *halves = (
        _wide_range(n) for n in (gate.in_features, down.out_features, *[down.in_features] * 2)
    )
    halves[1] = halves[1].flip(-1)
    seen: dict[int, Tensor] = {}

    def stand_in(index: int, output: Tensor, given: Tensor) -> Tensor:
        seen[index] = given
        return output.clone()

    for index, (part, output) in enumerate(zip(parts, [*halves, y], strict=True)):
        part.forward = partial(stand_in, index, output)
    result = _attempt(module, x)
    for part in parts:
        del part.forward
    if not (_is_close(result, y) and _is_close(seen.get(0), x) and _is_close(seen.get(1), x)):
        return None
    gated = partial(_REFERENCE.act_and_mul, torch.cat(halves, -1))
    return next((name for name in get_args(Activation) if _is_close(seen[2], gated(name))), None)


def _try_as_rms_norm(module: Any) -> tuple[Tensor, float] | None:
    """Returns the weight and epsilon that give the module's output, for large inputs and small."""
    weight, eps = getattr(module, "weight", None), getattr(module, "variance_epsilon", None)
    eps = eps or getattr(module, "eps", None)
    if not (isinstance(weight, nn.Parameter) and weight.ndim == 1 and isinstance(eps, float)):
        return None
    x = _wide_range(len(weight)) * torch.tensor([[1], [1e-6]])
    result = _attempt(module, x)
    for scale in (weight.float(), weight.float() + 1):
        if _is_close(result, _REFERENCE.fused_add_rms_norm(x, None, scale, eps)):
            return scale, eps
    return None


def _wide_range(width: int) -> Tensor:
    return (torch.linspace(-8, 9, width) ** 3).view(1, 1, width)


def _attempt(module: Any, x: Tensor) -> object:
    """Returns the module's output, or None if it takes anything but one tensor."""
    if len(inspect.signature(module.forward).parameters) != 1:
        return None
    try:
        return module(x.clone())
    except (RuntimeError, ValueError):
        return None


def _is_close(result: object, expected: Tensor) -> bool:
    if not (isinstance(result, Tensor) and result.shape == expected.shape):
        return False
    return torch.allclose(result.float(), expected, rtol=1e-4, atol=1e-5)
