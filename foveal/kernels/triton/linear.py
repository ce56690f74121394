"""Keeps packed weights and experts on the device, and launches their products."""

from collections.abc import Sequence
from math import gcd
from typing import Any

import torch
from torch import Tensor
from triton import cdiv

from foveal.kernels.reference import Kernels, Routing
from foveal.kernels.triton import matmul
from foveal.kernels.triton.tiling import Tiling, padded
from foveal.kernels.weights import Dense, Weight, rotate_blocks

_FIELDS = ("codes", "scales", "zeros", "output_scales", "columns")


def as_bytes(tensor: Tensor) -> Tensor:
    """Hides fp8 from Triton, which has that type only on recent GPUs."""
    return tensor.view(torch.uint8) if tensor.dtype == torch.float8_e4m3fn else tensor


def _stack(parts: list[Any], device: torch.device, dtype: torch.dtype | None = None) -> Any:
    """Copies one expert at a time, so that the host holds no second copy of them all."""
    if parts[0] is None:
        return None
    stacked = torch.empty(len(parts), *parts[0].shape, dtype=dtype or parts[0].dtype, device=device)
    for target, part in zip(stacked, parts, strict=True):
        target.copy_(part)
    return as_bytes(stacked)


class PackedLinear:
    """Holds one weight for each expert, or a single one."""

    def __init__(
        self, weights: Sequence[Weight], bias: Tensor | None, kernels: Kernels, tiling: Tiling
    ) -> None:
        first, self._tiling, self._num_experts = weights[0], tiling, len(weights)
        self._num_outputs, self._num_inputs = first.shape
        if isinstance(first, Dense):
            values = [weight.values for weight in weights if isinstance(weight, Dense)]
            tensors = [_stack(values, kernels.device, kernels.dtype), None, None, None, None]
            self._format, self._depth, self._group_size = "dense", first.shape[1], first.shape[1]
        else:
            tensors = [_stack([getattr(w, n) for w in weights], kernels.device) for n in _FIELDS]
            self._format, self._depth, self._group_size = (
                first.format,
                first.depth,
                first.group_size,
            )
        self._tensors = *tensors, None if bias is None else kernels.place(bias)
        scales = None if isinstance(first, Dense) else first.input_scales
        self._input_scales = None if scales is None else kernels.place(scales)

    def __call__(self, x: Tensor, routing: Routing | None = None) -> Tensor:
        if x.ndim != 2:
            return self(x.reshape(-1, x.shape[-1])).view(*x.shape[:-1], self._num_outputs)
        x = x.contiguous() if self._input_scales is None else rotate_blocks(x * self._input_scales)
        num_rows, count = len(routing.order) if routing else len(x), self._num_experts
        options = self._tiling.matmul(num_rows / count, is_packed=self._format != "dense")
        num_used = min(num_rows, count)  # and each may leave a block nearly empty
        num_blocks = num_used + (num_rows - num_used) // options["ROWS"]
        is_one_group, out = (
            self._group_size >= self._depth,
            x.new_empty(num_rows, self._num_outputs),
        )
        matmul.matmul[cdiv(self._num_outputs, options["COLUMNS"]), num_blocks](
            *(x, *self._tensors, *((routing.order, routing.offsets) if routing else (None, None))),
            *(num_rows, num_rows // max(1, len(x)), out, self._format, count, padded(count)),
            *(self._num_outputs, self._depth, x.shape[1], self._group_size),
            STEP=options["DEPTH"] if is_one_group else gcd(self._group_size, options["DEPTH"]),
            **options,
        )
        return out
