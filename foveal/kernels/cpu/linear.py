"""Linear layers, with their weights packed for the matrix products."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from foveal.kernels.cpu import int8, moe, pointwise
from foveal.kernels.cpu.matmul import PANELS_PER_GROUP, matmul
from foveal.kernels.cpu.simd import LANES
from foveal.kernels.reference import Routing
from foveal.kernels.weights import Int8

Run = Callable[..., None]  # calls a kernel with these arguments, on this many rows

_GROUP = LANES * PANELS_PER_GROUP
_ROWS_AT_ONCE = 8 * _GROUP  # when packing int8, so that no second copy of a whole matrix is made


def narrowest(weight: Tensor) -> Tensor:
    """Returns the weight in 16 bits if that is exact, as it is in many float32 checkpoints."""
    if weight.dtype == torch.float32:
        for dtype in (torch.bfloat16, torch.float16):
            if torch.equal(narrow := weight.to(dtype), weight):
                return narrow
    return weight


def _in_whole_groups(values: Tensor) -> Tensor:
    missing = -len(values) % _GROUP
    return torch.cat([values, values.new_zeros(missing, *values.shape[1:])]) if missing else values


def _pack(weight: Tensor) -> Any:
    """Packs [outputs, inputs] as [panels, inputs, LANES], in the form that `simd.load` widens."""
    weight, depth = _in_whole_groups(weight), weight.shape[1]
    if weight.dtype == torch.bfloat16:
        paired = weight.reshape(-1, 2, LANES // 2, depth).permute(0, 3, 2, 1)
        return paired.contiguous().view(-1, depth, LANES).view(torch.int16).numpy()
    panels = weight.reshape(-1, LANES, depth).transpose(1, 2).contiguous().numpy()
    return panels.view(np.uint16) if weight.dtype == torch.float16 else panels


def _pack_int8(values: Tensor) -> Any:
    """Packs as `_pack` does, with two adjacent inputs in each element."""
    num_panels = -(-len(values) // _GROUP) * PANELS_PER_GROUP
    panels = np.empty((num_panels, -(-values.shape[1] // 2), LANES), np.int16)
    for start in range(0, len(values), _ROWS_AT_ONCE):
        rows = F.pad(values[start : start + _ROWS_AT_ONCE], (0, values.shape[1] % 2))
        packed = _pack(rows.contiguous().view(torch.int16))
        panels[start // LANES :][: len(packed)] = packed
    return panels


def _pack_each(pack: Callable[[Tensor], Any], values: Tensor, num_experts: int) -> Any:
    """Packs one expert at a time, so that no second copy of them all is made."""
    first, *others = values.chunk(num_experts)
    panels = np.empty((num_experts, *(packed := pack(first)).shape), packed.dtype)
    panels[0] = packed
    for expert, matrix in enumerate(others, 1):
        panels[expert] = pack(matrix)
    return panels


def _round(rows: Any, run: Run) -> tuple[Any, Any]:
    """Returns rows as pairs of int16, and their scales."""
    n = len(rows)
    pairs, scales = np.empty((n, -(-rows.shape[1] // 2)), np.int32), np.empty(n, np.float32)
    run(int8.round_rows, rows, pairs.view(np.int16), scales, num_rows=n)
    return pairs, scales


class PackedLinear(ABC):
    """Checks the input and pads the output. Each weight format supplies its own product."""

    def __init__(self, shape: torch.Size, bias: Tensor | None, run: Run) -> None:
        self._run = run
        self._num_outputs, self._num_inputs = shape
        self._bias = _in_whole_groups(torch.zeros(shape[0]) if bias is None else bias).numpy()

    def __call__(self, x: Tensor) -> Tensor:
        if x.ndim != 2:
            return self(x.reshape(-1, x.shape[-1])).view(*x.shape[:-1], -1)
        rows = np.ascontiguousarray(x.numpy())
        if rows.shape[1] != self._num_inputs or rows.dtype != np.float32:
            raise ValueError(f"expected {self._num_inputs} float32 inputs, not {x.shape[1]}")
        out = x.new_empty(len(rows), self._num_outputs + -self._num_outputs % LANES)
        self._multiply(rows, out.numpy())
        if self._num_outputs % LANES == 0:
            return out
        trimmed = x.new_empty(len(rows), self._num_outputs)
        self._run(pointwise.trim, out.numpy(), trimmed.numpy())
        return trimmed

    @abstractmethod
    def _multiply(self, rows: Any, out: Any) -> None: ...


class DenseLinear(PackedLinear):
    def __init__(self, values: Tensor, bias: Tensor | None, run: Run) -> None:
        super().__init__(values.shape, bias, run)
        self._panels = _pack(values)

    def _multiply(self, rows: Any, out: Any) -> None:
        self._run(matmul, rows, self._panels, self._bias, out, num_rows=len(rows))


class Int8Linear(PackedLinear):
    def __init__(self, weight: Int8, bias: Tensor | None, run: Run) -> None:
        super().__init__(weight.values.shape, bias, run)
        scales = _in_whole_groups(weight.scales).numpy()
        self._operands = _pack_int8(weight.values), scales, self._bias, np.zeros_like(self._bias)

    def _multiply(self, rows: Any, out: Any) -> None:
        self._run(int8.matmul, *_round(rows, self._run), *self._operands, out, num_rows=len(rows))


class PackedExperts(ABC):
    """Sorts the rows by their expert around a product, which each weight format supplies."""

    def __init__(self, num_outputs: int, run: Run) -> None:
        self._run, self._num_outputs = run, num_outputs
        self._zeros = _in_whole_groups(torch.zeros(num_outputs)).numpy()

    def __call__(self, x: Tensor, routing: Routing) -> Tensor:
        order, num_tokens = routing.order.numpy(), len(routing.weights)
        rows = np.empty((len(order), x.shape[1]), np.float32)
        products = np.empty((len(order), len(self._zeros)), np.float32)
        out = x.new_empty(len(order), self._num_outputs)
        self._run(moe.gather, x.numpy(), order, rows, num_rows=num_tokens)
        self._multiply(rows, routing.offsets.numpy(), products, num_tokens)
        self._run(moe.scatter, products, order, out.numpy(), num_rows=num_tokens)
        return out

    @abstractmethod
    def _multiply(self, rows: Any, offsets: Any, out: Any, num_tokens: int) -> None: ...


class DenseExperts(PackedExperts):
    def __init__(self, values: Tensor, num_experts: int, run: Run) -> None:
        super().__init__(len(values) // num_experts, run)
        self._panels = _pack_each(_pack, values, num_experts)

    def _multiply(self, rows: Any, offsets: Any, out: Any, num_tokens: int) -> None:
        self._run(moe.matmul, rows, offsets, self._panels, self._zeros, out, num_rows=num_tokens)


class Int8Experts(PackedExperts):
    def __init__(self, weight: Int8, num_experts: int, run: Run) -> None:
        super().__init__(len(weight.values) // num_experts, run)
        scales = _pack_each(lambda own: _in_whole_groups(own).numpy(), weight.scales, num_experts)
        self._operands = _pack_each(_pack_int8, weight.values, num_experts), scales, self._zeros

    def _multiply(self, rows: Any, offsets: Any, out: Any, num_tokens: int) -> None:
        rounded = _round(rows, self._run)
        self._run(moe.int8_matmul, *rounded, offsets, *self._operands, out, num_rows=num_tokens)
