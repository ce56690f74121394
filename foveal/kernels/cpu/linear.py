"""Linear layers and experts, with their weights packed for the matrix products."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from foveal.config.quantization import BITS
from foveal.kernels.cpu import compression, onednn, onednn_matmul, rows
from foveal.kernels.cpu.dispatch import Run
from foveal.kernels.cpu.formats import LANES, STORAGE, storage_of
from foveal.kernels.cpu.graph import Argument
from foveal.kernels.cpu.matmul import matmul
from foveal.kernels.cpu.numba_internals import Kernel
from foveal.kernels.cpu.products import Choice, Product
from foveal.kernels.cpu.simd import Array, aligned_empty, round_up
from foveal.kernels.cpu.tile import PANELS, WIDTH, Rows, largest_rounded_input
from foveal.kernels.reference import Routing
from foveal.kernels.weights import Dense, Quantized, Weight, rotation

_INPUTS_AT_ONCE = 8  # a word of the narrowest format
_SHORT_GROUP = 256
_ROWS_COMPARED = 256
_NO_ORDER = np.empty(0, np.int64)
_NO_GROUPS = np.empty((0, 0), np.float32)


def _narrowest_dtype(matrices: list[Tensor]) -> torch.dtype:
    """Returns a 16-bit type if that holds them exactly.

    bfloat16 does for many a float32 or float16 checkpoint, since that was trained in it.
    """
    for dtype in (torch.bfloat16, torch.float16):
        parts = (part for m in matrices if m.dtype != dtype for part in m.split(_ROWS_COMPARED))
        if all(torch.equal(part.to(dtype).float(), part.float()) for part in parts):
            return dtype
    return torch.float32


def _in_panels(matrices: Sequence[Tensor], prepare: Callable[[Tensor], Tensor]) -> Tensor:
    """Packs [outputs, n] as [experts, panels, n, 16], one at a time and with no other copy."""
    first = prepare(matrices[0])
    num_outputs, width = first.shape
    num_whole, num_spare = divmod(num_outputs, LANES)
    num_panels = -(-num_outputs // WIDTH) * PANELS
    packed = first.new_empty(len(matrices), num_panels, width, LANES)
    packed[:, num_whole:] = 0
    for expert, panels in enumerate(packed):
        matrix = prepare(matrices[expert]) if expert else first
        panels[:num_whole] = matrix[: num_whole * LANES].unflatten(0, (num_whole, LANES)).mT
        if num_spare:
            panels[num_whole, :, :num_spare] = matrix[-num_spare:].T
    return packed


def _as_words(matrix: Tensor, num_columns: int) -> Tensor:
    """Pads a matrix's rows to `num_columns`, and views them as 32-bit words."""
    if matrix.shape[1] < num_columns or matrix.storage_offset() * matrix.itemsize % 4:
        matrix = F.pad(matrix, (0, num_columns - matrix.shape[1])).clone()
    return matrix.contiguous().view(torch.int32)


def _with_short_groups(weight: Quantized) -> Quantized:
    """Repeats an output's only scale, since a product is cut into blocks of whole groups."""
    if weight.scales.shape[1] > 1 or weight.is_rotated:
        return weight
    shape = (len(weight.scales), -(-weight.depth // _SHORT_GROUP))
    zeros = None if weight.zeros is None else weight.zeros.expand(shape)
    return replace(weight, scales=weight.scales.expand(shape), zeros=zeros, group_size=_SHORT_GROUP)


class _Batch(NamedTuple):
    """The rows of one call, and the experts that they go to."""

    x: Array
    order: Array  # as in a Routing. It is empty for a plain layer.
    offsets: Array
    num_tokens: int

    @property
    def num_rows(self) -> int:
        return len(self.order) or len(self.x)


class PackedLinear:
    """A linear layer, or a layer's experts, in panels. `dtype` is that of dense weights.

    Every kind of product reads the same panels, so `choice` may be changed at any time.
    """

    def __init__(
        self,
        weights: Sequence[Weight],
        bias: Tensor | None,
        dtype: torch.dtype,
        run: Run,
        applies_gelu: bool = False,
    ) -> None:
        self._run = run
        self._applies_gelu = applies_gelu
        self._num_outputs, self._num_inputs = weights[0].shape
        num_experts = len(weights)
        padding = -self._num_outputs % WIDTH
        if bias is None:
            bias = torch.zeros(self._num_outputs)
        self._bias = F.pad(bias, (0, padding)).numpy()

        # An array that the format does not need stays empty, since a kernel takes no None.
        self._factors = np.empty(0, np.float32)
        self._columns = np.empty((num_experts, 0), np.int32)
        self._scales = np.empty((num_experts, 0, 0, LANES), np.float32)
        self._zeros = np.empty((num_experts, 0, 0, LANES), np.uint8)
        self._high_bytes = np.empty((0, 0), np.uint8)
        self._output_scales = np.ones((num_experts, self._num_outputs + padding), np.float32)
        matrices = [weight.values for weight in weights if isinstance(weight, Dense)]
        if matrices:
            narrowest = _narrowest_dtype(matrices) if dtype == torch.float32 else dtype
            self._pack_dense(matrices, narrowest)
        else:
            self._pack_codes([_with_short_groups(w) for w in weights if isinstance(w, Quantized)])
        plainest = Product.INT8 if self.is_rotated else Product.FLOAT32
        self.choice = Choice(few_rows=plainest, many_rows=plainest)

    @property
    def is_rotated(self) -> bool:
        return len(self._factors) > 0

    def __call__(self, x: Tensor, routing: Routing | None = None) -> Tensor:
        if x.ndim != 2:
            return self(x.reshape(-1, x.shape[-1])).view(*x.shape[:-1], self._num_outputs)
        inputs = np.ascontiguousarray(x.numpy())
        if inputs.shape[1] != self._num_inputs or inputs.dtype != np.float32:
            raise ValueError(f"expected {self._num_inputs} float32 inputs, not {x.shape[1]}")
        if routing:
            order = routing.order.numpy()
            batch = _Batch(inputs, order, routing.offsets.numpy(), len(routing.weights))
        else:
            batch = _Batch(inputs, _NO_ORDER, np.array([0, len(inputs)]), len(inputs))
        out = x.new_empty(batch.num_rows, self._num_outputs)
        product = self.choice.for_batch(batch.num_tokens, batch.num_rows // len(self._words))
        kernel, operands = self._prepare(product, batch)
        self._run(
            kernel,
            *operands,
            self._output_scales,
            self._bias,
            self._applies_gelu,
            batch.order,
            batch.offsets,
            out.numpy(),
            num_rows=batch.num_tokens or 1,
        )
        return out

    def _prepare(self, product: Product, batch: _Batch) -> tuple[Kernel, list[Argument]]:
        """Returns a product's kernel, and the rows and the weight in the form that it takes."""
        arrays = [self._words, self._scales, self._zeros, self._high_bytes]
        weight: list[Argument] = [*arrays, self._group_size]
        operands: list[Argument]
        match product:
            case Product.FLOAT32:
                return matmul, [*self._gather_rows(batch, np.float32), *weight]
            case Product.BFLOAT16:
                return matmul, [*self._gather_rows(batch, np.int16), *weight]
            case Product.INT8:
                largest = largest_rounded_input(self.format)
                return matmul, [*self._round_rows(batch, np.int8, largest), *weight]
            case Product.ONEDNN_INT8:
                # oneDNN sums in 32 bits, so the rows keep all 8.
                left = self._round_rows(batch, np.uint8, 127, num_spare=onednn.ROW_MULTIPLE)
                operands = [left.values, left.scales, self._words, self._scales, self._group_size]
                return onednn_matmul.matmul_int8, [onednn.find_functions(), *operands]
            case Product.ONEDNN_BFLOAT16 | Product.ONEDNN_SPLIT:
                parts = self._split_rows(batch, 2 if product is Product.ONEDNN_SPLIT else 1)
                operands = [parts, *weight, self._depth]
                return onednn_matmul.matmul_bfloat16, [onednn.find_functions(), *operands]

    def _round_rows(
        self, batch: _Batch, dtype: type[np.generic], largest: int, num_spare: int = 0
    ) -> Rows:
        """Returns the rows sorted by their expert, rotated, and rounded to at most `largest`."""
        values = aligned_empty((batch.num_rows + num_spare, self._depth), dtype)
        scales, sums = np.empty((2, batch.num_rows, self._scales.shape[2]), np.float32)
        evens_first = self.format == "int4"
        self._run(
            rows.rotate_and_round,
            batch.x,
            batch.order,
            self._factors,
            self._group_size,
            largest,
            evens_first,
            values,
            scales,
            sums,
            num_rows=batch.num_tokens,
            is_light=True,
            with_next=True,
        )
        return Rows(values, scales, sums)

    def _gather_rows(self, batch: _Batch, dtype: type[np.generic]) -> Rows:
        """Returns the rows in the weight's order, in float32 or bfloat16. They may be the input."""
        shape = (batch.num_rows, self._depth)
        is_reordered = len(batch.order) or self._columns.size
        if batch.x.shape == shape and batch.x.dtype == dtype and not is_reordered:
            return Rows(batch.x, _NO_GROUPS, _NO_GROUPS)
        values = np.empty(shape, dtype)
        self._run(
            rows.gather,
            batch.x,
            batch.order,
            batch.offsets,
            self._columns,
            values,
            num_rows=batch.num_tokens,
            is_light=True,
            with_next=True,
        )
        return Rows(values, _NO_GROUPS, _NO_GROUPS)

    def _split_rows(self, batch: _Batch, num_parts: int) -> Array:
        """Returns the rows as sums of bfloat16, with room for oneDNN to read past their ends."""
        width = round_up(self._depth, onednn.DEPTH_MULTIPLE) + onednn.DEPTH_MULTIPLE
        parts = aligned_empty((num_parts, batch.num_rows + onednn.ROW_MULTIPLE, width), np.int16)
        self._run(
            rows.to_bfloat16,
            batch.x,
            batch.order,
            batch.offsets,
            self._columns,
            self._factors,
            parts,
            num_rows=batch.num_tokens,
            is_light=True,
            with_next=True,
        )
        return parts

    def _pack_dense(self, matrices: list[Tensor], dtype: torch.dtype) -> None:
        self.format = str(dtype).removeprefix("torch.")
        self._depth = round_up(self._num_inputs, _INPUTS_AT_ONCE)
        self._group_size = _INPUTS_AT_ONCE
        if dtype == torch.bfloat16 and compression.is_supported():
            num_panels = len(self._bias) // LANES
            self._words, self._high_bytes = compression.compress(matrices, num_panels, self._run)
            return
        words = _in_panels(matrices, lambda matrix: _as_words(matrix.to(dtype), self._depth))
        self._words = words.view(storage_of(dtype)).numpy()

    def _pack_codes(self, weights: list[Quantized]) -> None:
        first = weights[0]
        self.format = first.format
        self._depth = round_up(first.depth, _INPUTS_AT_ONCE)
        self._group_size = first.group_size

        num_bytes = self._depth * BITS[first.format] // 8
        unit = torch.int16 if first.format == "fp8" else torch.int32  # see `formats.unpack`
        codes = [weight.codes for weight in weights]
        words = _in_panels(codes, lambda matrix: _as_words(matrix, num_bytes).view(unit))
        num_experts, num_panels = words.shape[:2]
        words = words.view(STORAGE[first.format])
        self._words = words.view(num_experts, num_panels, num_bytes // 4, -1).numpy()

        signed = getattr(torch, f"int{8 * first.scales.itemsize}")
        scales = _in_panels([w.scales for w in weights], lambda matrix: matrix.view(signed))
        self._scales = scales.view(storage_of(first.scales.dtype)).numpy()
        zeros = [weight.zeros for weight in weights if weight.zeros is not None]
        if zeros:
            self._zeros = _in_panels(zeros, lambda matrix: matrix).numpy()
        for target, weight in zip(self._output_scales, weights, strict=True):
            if weight.output_scales is not None:
                target[: self._num_outputs] = weight.output_scales.numpy()

        if first.input_scales is not None:  # they are folded into the rotation's own signs
            factors = F.pad(first.input_scales, (0, self._depth - self._num_inputs))
            signs = rotation(factors.device)[:, 0]
            self._factors = (factors.view(-1, len(signs)) * signs).flatten().numpy()
        columns = [weight.columns for weight in weights if weight.columns is not None]
        if columns:
            padding = (0, self._depth - first.depth)
            self._columns = F.pad(torch.stack(columns), padding, value=self._num_inputs).numpy()
