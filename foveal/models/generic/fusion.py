"""Fuses a decoder's MLPs, QKV projections and RMS norms, where they are the standard ones.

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
from foveal.models.generic.modules import on_last_axis
from foveal.models.layers.linear import LinearFactory, Operation, replace_forward

_ACTIVATIONS: tuple[Activation, ...] = get_args(Activation)
_REFERENCE = Kernels(torch.device("cpu"), torch.float32)


def fuse(module: nn.Module, movable: set[nn.Linear], linears: LinearFactory) -> None:
    """Fuses what it can of `module`, and takes the linear layers that it uses out of `movable`."""
    mlp = _find_children(module, ("gate_proj", "up_proj", "down_proj"), movable)
    qkv = _find_children(module, ("q_proj", "k_proj", "v_proj"), movable)
    activation = _probe_mlp(module, mlp) if mlp else None
    if activation:
        _fuse_mlp(module, mlp, activation, linears)
        movable.difference_update(mlp)
    elif qkv and len({projection.in_features for projection in qkv}) == 1:
        _fuse_qkv(qkv, linears)
        movable.difference_update(qkv)
    elif type(module).__name__.endswith("RMSNorm"):
        _fuse_rms_norm(module, linears.kernels)


def _find_children(
    module: nn.Module, names: tuple[str, ...], movable: set[nn.Linear]
) -> list[nn.Linear]:
    """Returns these children if they are all movable, and all or none have a bias."""
    children: list[Any] = [getattr(module, name, None) for name in names]
    if not all(isinstance(child, nn.Linear) and child in movable for child in children):
        return []
    return children if len({child.bias is None for child in children}) == 1 else []


def _fuse_mlp(
    module: Any, projections: list[nn.Linear], activation: Activation, linears: LinearFactory
) -> None:
    kernels = linears.kernels
    gate, up, down = projections
    gate_up_proj, down_proj = linears.build_mlp([gate, up], down)

    def forward(x: Tensor) -> Tensor:
        return down_proj(kernels.act_and_mul(gate_up_proj(x), activation))

    module.forward = on_last_axis(forward)
    for projection in projections:
        replace_forward(projection, None, kernels)


def _fuse_qkv(projections: list[nn.Linear], linears: LinearFactory) -> None:
    qkv_proj = linears.fuse(*projections)
    widths = [projection.out_features for projection in projections]
    shared = _SharedInput(on_last_axis(qkv_proj), widths)
    for index, projection in enumerate(projections):
        replace_forward(projection, partial(shared.output, index), linears.kernels)


class _SharedInput:
    """Computes several projections in one product, when the first of them is given a new input."""

    def __init__(self, fused: Operation, widths: list[int]) -> None:
        self._fused = fused
        self._widths = widths
        self._input: Tensor | None = None
        self._outputs: dict[int, Tensor] = {}

    def output(self, index: int, x: Tensor) -> Tensor:
        if x is not self._input or index not in self._outputs:
            self._outputs = dict(enumerate(self._fused(x).split_with_sizes(self._widths, -1)))
        output = self._outputs.pop(index)
        self._input = x if self._outputs else None
        return output


def _fuse_rms_norm(module: Any, kernels: Kernels) -> None:
    weight = getattr(module, "weight", None)
    eps = getattr(module, "variance_epsilon", None) or getattr(module, "eps", None)
    if not (isinstance(weight, nn.Parameter) and weight.ndim == 1 and isinstance(eps, float)):
        return
    scale = _probe_rms_norm(module, weight.float(), eps)
    if scale is not None:
        placed = kernels.place_float32(scale)
        module.forward = on_last_axis(lambda x: kernels.fused_add_rms_norm(x, None, placed, eps))


def _probe_mlp(module: nn.Module, projections: list[Any]) -> Activation | None:
    """Returns the activation of a standard gated MLP, or None for any other module.

    The module is run around made-up projections, whose outputs are large enough to show a clamp.
    """
    gate, _, down = projections
    in_projections = {weight for projection in projections for weight in projection.parameters()}
    if set(module.parameters()) != in_projections:
        return None
    x = _wide_range(gate.in_features)
    gates = _wide_range(down.in_features)
    ups = gates.flip(-1)
    y = _wide_range(down.out_features)
    inputs: dict[str, Tensor] = {}

    def stand_in(name: str, output: Tensor, hidden_states: Tensor) -> Tensor:
        inputs[name] = hidden_states
        return output.clone()

    outputs = {"gate": gates, "up": ups, "down": y}
    for projection, (name, output) in zip(projections, outputs.items(), strict=True):
        projection.forward = partial(stand_in, name, output)
    result = _try_call(module, x)
    for projection in projections:
        del projection.forward

    reads_input = _is_close(inputs.get("gate"), x) and _is_close(inputs.get("up"), x)
    if not (reads_input and _is_close(result, y)):
        return None
    for activation in _ACTIVATIONS:
        expected = _REFERENCE.act_and_mul(torch.cat([gates, ups], -1), activation)
        if _is_close(inputs.get("down"), expected):
            return activation
    return None


def _probe_rms_norm(module: nn.Module, weight: Tensor, eps: float) -> Tensor | None:
    """Returns the scale that gives the module's output, for large inputs and small."""
    x = _wide_range(len(weight)) * torch.tensor([[1], [1e-6]])
    result = _try_call(module, x)
    for scale in (weight, weight + 1):
        if _is_close(result, _REFERENCE.fused_add_rms_norm(x, None, scale, eps)):
            return scale
    return None


def _wide_range(width: int) -> Tensor:
    return (torch.linspace(-8, 9, width) ** 3).view(1, 1, width)


def _try_call(module: nn.Module, x: Tensor) -> object:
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
