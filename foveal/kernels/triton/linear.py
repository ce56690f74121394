"""Keeps packed weights and experts on the device, and launches their products."""

from collections.abc import Sequence
from math import gcd
from typing import NamedTuple

import torch
from torch import Tensor
from triton import cdiv

from foveal.kernels.reference import Kernels, Routing
from foveal.kernels.triton import matmul
from foveal.kernels.triton.tiling import Tiling, padded
from foveal.kernels.weights import Dense, Quantized, Weight, rotate_blocks


def as_bytes(tensor: Tensor) -> Tensor:
    """Hides fp8 from Triton, which has that type only on recent GPUs."""
    return tensor.view(torch.uint8) if tensor.dtype == torch.float8_e4m3fn else tensor


def _stack(
    parts: Sequence[Tensor | None], device: torch.device, dtype: torch.dtype | None = None
) -> Tensor | None:
    """Stacks the experts' tensors on the device, if they have any.

    It copies one at a time, so that the host holds no second copy of them all.
    """
    tensors = [part for part in parts if part is not None]
    if not tensors:
        return None
    first = tensors[0]
    stacked = torch.empty(len(parts), *first.shape, dtype=dtype or first.dtype, device=device)
    for target, tensor in zip(stacked, tensors, strict=True):
        target.copy_(tensor)
    return as_bytes(stacked)


class _StackedWeights(NamedTuple):
    """The tensors of `Quantized`, in the kernel's order, with a leading axis of experts."""

    values: Tensor | None  # dense ones, or codes
    scales: Tensor | None = None
    zeros: Tensor | None = None
    output_scales: Tensor | None = None
    columns: Tensor | None = None

    @classmethod
    def of(cls, weights: Sequence[Weight], kernels: Kernels) -> "_StackedWeights":
        device = kernels.device
        matrices = [weight.values for weight in weights if isinstance(weight, Dense)]
        if matrices:
            return cls(_stack(matrices, device, kernels.dtype))
        packed = [weight for weight in weights if isinstance(weight, Quantized)]
        return cls(
            values=_stack([weight.codes for weight in packed], device),
            scales=_stack([weight.scales for weight in packed], device),
            zeros=_stack([weight.zeros for weight in packed], device),
            output_scales=_stack([weight.output_scales for weight in packed], device),
            columns=_stack([weight.columns for weight in packed], device),
        )


class PackedLinear:
    """A linear layer with a packed weight, or a layer's experts."""

    def __init__(
        self, weights: Sequence[Weight], bias: Tensor | None, kernels: Kernels, tiling: Tiling
    ) -> None:
        first = weights[0]
        self._tiling = tiling
        self._num_experts = len(weights)
        self._num_outputs, num_inputs = first.shape
        self._weights = _StackedWeights.of(weights, kernels)
        self._bias = None if bias is None else kernels.place(bias)
        self._input_scales: Tensor | None = None
        if isinstance(first, Dense):
            self._format = "dense"
            self._depth = num_inputs
            self._group_size = num_inputs
        else:
            self._format = first.format
            self._depth = first.depth
            self._group_size = first.group_size
            if first.input_scales is not None:
                self._input_scales = kernels.place(first.input_scales)

    def __call__(self, x: Tensor, routing: Routing | None = None) -> Tensor:
        if x.ndim != 2:
            return self(x.reshape(-1, x.shape[-1])).view(*x.shape[:-1], self._num_outputs)
        x = x.contiguous() if self._input_scales is None else rotate_blocks(x * self._input_scales)
        num_rows = len(routing.order) if routing else len(x)
        num_experts = self._num_experts
        options = self._tiling.matmul(num_rows / num_experts, is_packed=self._format != "dense")
        num_used = min(num_rows, num_experts)  # and each may leave a block nearly empty
        num_blocks = num_used + (num_rows - num_used) // options["ROWS"]
        is_one_group = self._group_size >= self._depth
        out = x.new_empty(num_rows, self._num_outputs)
        matmul.matmul[cdiv(self._num_outputs, options["COLUMNS"]), num_blocks](
            x,
            *self._weights,
            bias=self._bias,
            order=routing.order if routing else None,
            offsets=routing.offsets if routing else None,
            num_rows=num_rows,
            repeats=num_rows // max(1, len(x)),
            out=out,
            FORMAT=self._format,
            EXPERTS=num_experts,
            PADDED_EXPERTS=padded(num_experts),
            OUTPUTS=self._num_outputs,
            INPUTS=self._depth,
            WIDTH=x.shape[1],
            GROUP=self._group_size,
            STEP=options["DEPTH"] if is_one_group else gcd(self._group_size, options["DEPTH"]),
            **options,
        )
        return out
