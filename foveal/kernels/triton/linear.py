"""Launches the products of packed weights, and of experts."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from triton import cdiv

from foveal.kernels.reference import Kernels, Routing
from foveal.kernels.triton import matmul
from foveal.kernels.triton.tiling import ProductTile, Tiling, padded
from foveal.kernels.triton.weights import StackedWeights
from foveal.kernels.weights import Weight, rotate_blocks

_DEQUANTIZED_OUTPUTS = 32
_ADDED_AT_ONCE = 512


class PackedLinear:
    """A linear layer with a packed weight.

    A few rows wait for memory, so a kernel unpacks the weight as it reads it. Many rows wait for
    arithmetic, so they get a dense copy for a moment, and cuBLAS.
    """

    def __init__(
        self, weight: Weight, bias: Tensor | None, kernels: Kernels, tiling: Tiling
    ) -> None:
        self._tiling = tiling
        self._weights = StackedWeights([weight], kernels.device, kernels.dtype, tiling)
        self._bias = None if bias is None else kernels.place(bias)
        self._num_splits = {
            tile: tiling.count_product_splits(tile, self._weights.num_outputs, self._weights.depth)
            for tile in tiling.product_tiles
        }
        if kernels.device.type == "cuda":  # so that no request waits for the compiler
            x = torch.zeros(1, weight.shape[1], dtype=kernels.dtype, device=kernels.device)
            for tile in tiling.product_tiles:
                self._multiply(self._prepare(x), tile)
            self._dequantize(_DEQUANTIZED_OUTPUTS, x.dtype)

    def __call__(self, x: Tensor) -> Tensor:
        if x.ndim != 2:
            return self(x.reshape(-1, x.shape[-1])).view(*x.shape[:-1], self._weights.num_outputs)
        x = self._prepare(x)
        if len(x) > self._tiling.max_packed_rows:
            dense = self._dequantize(self._weights.num_outputs, x.dtype)
            return F.linear(x, dense[:, : x.shape[1]], self._bias)
        return self._multiply(x, self._tiling.choose_product_tile(len(x)))

    def _prepare(self, x: Tensor) -> Tensor:
        """Returns the rows with their inputs in the order of the weight's columns."""
        columns = self._weights.columns
        x = _rotate(x, self._weights)
        return x if columns is None else F.pad(x, (0, 1)).index_select(1, columns[0])

    def _multiply(self, x: Tensor, tile: ProductTile) -> Tensor:
        weights = self._weights
        out = x.new_empty(len(x), weights.num_outputs)
        num_splits = self._num_splits[tile]
        splits = out
        if num_splits > 1:
            splits = x.new_empty(num_splits, *out.shape, dtype=torch.float32)
        grid = (cdiv(weights.num_outputs, tile.columns), cdiv(len(x), tile.rows), num_splits)
        matmul.matmul[grid](
            x,
            columns=None,
            bias=self._bias,
            order=None,
            offsets=None,
            num_rows=len(x),
            repeats=1,
            width=x.shape[1],
            out=splits,
            EXPERTS=1,
            PADDED_EXPERTS=1,
            **weights.arguments,
            **tile.options,
        )
        if num_splits > 1:
            matmul.add_splits[(cdiv(out.numel(), _ADDED_AT_ONCE),)](
                splits, num_splits, out.numel(), out, COLUMNS=_ADDED_AT_ONCE
            )
        return out

    def _dequantize(self, num_outputs: int, dtype: torch.dtype) -> Tensor:
        """Returns the dense weights of all the outputs, or of some whole blocks at their start."""
        weights = self._weights
        dense = weights.values.new_empty(num_outputs, weights.depth, dtype=dtype)
        num_blocks = weights.depth // self._tiling.block_depth
        matmul.dequantize[num_blocks, cdiv(num_outputs, _DEQUANTIZED_OUTPUTS)](
            out=dense, COLUMNS=_DEQUANTIZED_OUTPUTS, **weights.arguments
        )
        return dense


class PackedExperts:
    """One matrix of every expert in a layer, whether packed or dense."""

    def __init__(self, weights: Sequence[Weight], kernels: Kernels, tiling: Tiling) -> None:
        self._tiling = tiling
        self._weights = StackedWeights(weights, kernels.device, kernels.dtype, tiling)
        if kernels.device.type == "cuda":  # so that no request waits for the compiler
            x = torch.zeros(1, weights[0].shape[1], dtype=kernels.dtype, device=kernels.device)
            choices = x.new_zeros(1, 1, dtype=torch.int64)
            routing = Routing.of(choices, x.new_ones(1, 1), len(weights))
            for tile in tiling.product_tiles:
                self._multiply(x, routing, tile)

    def __call__(self, x: Tensor, routing: Routing) -> Tensor:
        rows_per_expert = len(routing.order) / self._weights.num_experts
        return self._multiply(x, routing, self._tiling.choose_product_tile(rows_per_expert))

    def _multiply(self, x: Tensor, routing: Routing, tile: ProductTile) -> Tensor:
        weights = self._weights
        x = _rotate(x, weights)
        num_rows = len(routing.order)
        num_used = min(num_rows, weights.num_experts)  # and each may leave a block nearly empty
        num_blocks = num_used + (num_rows - num_used) // tile.rows
        out = x.new_empty(num_rows, weights.num_outputs)
        matmul.matmul[cdiv(weights.num_outputs, tile.columns), num_blocks](
            x,
            columns=weights.columns,
            bias=None,
            order=routing.order,
            offsets=routing.offsets,
            num_rows=num_rows,
            repeats=num_rows // max(1, len(x)),
            width=x.shape[1],
            out=out,
            EXPERTS=weights.num_experts,
            PADDED_EXPERTS=padded(weights.num_experts),
            **weights.arguments,
            **tile.options,
        )
        return out


def _rotate(x: Tensor, weights: StackedWeights) -> Tensor:
    """Returns contiguous rows, rotated if the weight is."""
    scales = weights.input_scales
    return x.contiguous() if scales is None else rotate_blocks(x * scales)
