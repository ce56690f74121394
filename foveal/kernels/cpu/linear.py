"""Linear layers and experts, with their weights packed for the matrix products."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from foveal.config.quantization import BITS
from foveal.kernels.cpu import compression, digits, rows
from foveal.kernels.cpu.formats import LANES, STORAGE, storage_of
from foveal.kernels.cpu.matmul import FEW_ROWS, matmul
from foveal.kernels.cpu.target import has
from foveal.kernels.cpu.tile import PANELS, WIDTH, largest_rounded_input
from foveal.kernels.reference import Routing
from foveal.kernels.weights import Dense, Quantized, Weight, rotation

Run = Callable[..., None]  # calls a kernel with these arguments, on this many rows

_INPUTS_AT_ONCE = 8  # a word of the narrowest format
_USUAL_GROUP = 256
_ROWS_COMPARED = 256
_NO_ORDER, _NO_GROUPS = np.empty(0, np.int64), np.empty((0, 0), np.float32)


def narrowest(matrices: list[Tensor]) -> torch.dtype:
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
    num_outputs, width = (first := prepare(matrices[0])).shape
    num_whole, num_spare = divmod(num_outputs, LANES)
    packed = first.new_empty(len(matrices), -(-num_outputs // WIDTH) * PANELS, width, LANES)
    packed[:, num_whole:] = 0
    for expert, panels in enumerate(packed):
        matrix = prepare(matrices[expert]) if expert else first
        panels[:num_whole] = matrix[: num_whole * LANES].unflatten(0, (num_whole, LANES)).mT
        if num_spare:
            panels[num_whole, :, :num_spare] = matrix[-num_spare:].T
    return packed


def _as_words(matrix: Tensor, num_columns: int) -> Tensor:
    if matrix.shape[1] < num_columns or matrix.storage_offset() * matrix.itemsize % 4:
        matrix = F.pad(matrix, (0, num_columns - matrix.shape[1])).clone()
    return matrix.contiguous().view(torch.int32)


def _with_short_groups(weight: Quantized) -> Quantized:
    """Repeats an output's only scale, since a product is cut into blocks of whole groups."""
    if weight.scales.shape[1] > 1 or weight.is_rotated:
        return weight
    shape = len(weight.scales), -(-weight.depth // _USUAL_GROUP)
    zeros = None if weight.zeros is None else weight.zeros.expand(shape)
    return replace(weight, scales=weight.scales.expand(shape), zeros=zeros, group_size=_USUAL_GROUP)


class PackedLinear:
    """Holds one weight for each expert, or a single one. `dtype` is that of dense weights."""

    def __init__(
        self,
        weights: Sequence[Weight],
        bias: Tensor | None,
        dtype: torch.dtype,
        uses_bfloat16: bool,
        run: Run,
    ) -> None:
        self._run, self._uses_bfloat16, count = run, uses_bfloat16, len(weights)
        self._num_outputs, self._num_inputs = weights[0].shape
        self._format, self._is_rotated, self._takes_digits = "dense", False, False
        self._columns = np.empty((count, 0), np.int32)
        self._scales = np.empty((count, 0, 0, LANES), np.float32)
        self._zeros = np.empty((count, 0, 0, LANES), np.uint8)
        self._high_bytes = np.empty((0, 0), np.uint8)
        padding = -self._num_outputs % WIDTH
        self._output_scales = np.ones((count, self._num_outputs + padding), np.float32)
        self._bias = F.pad(
            torch.zeros(self._num_outputs) if bias is None else bias, (0, padding)
        ).numpy()
        if dense := [weight.values for weight in weights if isinstance(weight, Dense)]:
            self._pack_dense(dense, narrowest(dense) if dtype == torch.float32 else dtype)
        else:
            self._pack_codes([_with_short_groups(w) for w in weights if isinstance(w, Quantized)])

    def __call__(self, x: Tensor, routing: Routing | None = None) -> Tensor:
        if x.ndim != 2:
            return self(x.reshape(-1, x.shape[-1])).view(*x.shape[:-1], self._num_outputs)
        inputs = np.ascontiguousarray(x.numpy())
        if inputs.shape[1] != self._num_inputs or inputs.dtype != np.float32:
            raise ValueError(f"expected {self._num_inputs} float32 inputs, not {x.shape[1]}")
        order, offsets, num_tokens = _NO_ORDER, np.array([0, len(inputs)]), len(inputs)
        if routing:
            order, offsets = routing.order.numpy(), routing.offsets.numpy()
            num_tokens = len(routing.weights)
        out = x.new_empty(len(order) or len(inputs), self._num_outputs)
        product, prepared = matmul, self._prepare(inputs, order, offsets, num_tokens)
        if self._takes_digits and num_tokens <= FEW_ROWS:
            product, prepared = digits.matmul, self._split(prepared[0])
        self._run(
            product,
            *prepared,
            *(self._words, self._scales, self._zeros, self._high_bytes, self._output_scales),
            *(self._bias, self._group_size, order, offsets, out.numpy()),
            num_rows=num_tokens or 1,
        )
        return out

    def _prepare(self, x: Any, order: Any, offsets: Any, num_tokens: int) -> tuple[Any, Any, Any]:
        """Returns the fields of `tile.Rows`."""
        shape = len(order) or len(x), self._depth
        run = partial(self._run, num_rows=num_tokens, is_light=True, with_next=True)
        if self._is_rotated:
            scales, sums = np.empty((2, shape[0], self._scales.shape[2]), np.float32)
            rounded = np.empty(shape, np.int8), scales, sums
            run(
                rows.rotate_and_round,
                x,
                order,
                self._factors,
                self._group_size,
                *self._rounding,
                *rounded,
            )
            return rounded
        # Rounding codes to bfloat16 costs more than it saves, unless many rows share the work.
        in_pairs = self._uses_bfloat16 and (self._format == "dense" or num_tokens > FEW_ROWS)
        if in_pairs or len(order) or self._columns.size or x.shape != shape:
            source, x = x, np.empty(shape, np.int16 if in_pairs else np.float32)
            run(rows.gather, source, order, offsets, self._columns, x)
        return x, _NO_GROUPS, _NO_GROUPS

    def _split(self, x: Any) -> tuple[Any, Any, Any]:
        num_rows = len(x) * digits.NUM_DIGITS
        scales, sums = np.empty((2, num_rows, self._scales.shape[2]), np.float32)
        fields = np.empty((num_rows, self._depth), np.int8), scales, sums
        self._run(digits.split, x, self._group_size, *self._rounding, *fields)
        return fields

    @property
    def _rounding(self) -> tuple[int, bool]:
        """The largest int8 input, and whether even inputs go before odd ones."""
        return largest_rounded_input(self._format), self._format == "int4"

    def _pack_dense(self, matrices: list[Tensor], dtype: torch.dtype) -> None:
        self._depth = depth = self._num_inputs + -self._num_inputs % _INPUTS_AT_ONCE
        self._group_size = _INPUTS_AT_ONCE
        if dtype == torch.bfloat16 and compression.is_supported():
            num_panels = len(self._bias) // LANES
            self._words, self._high_bytes = compression.compress(matrices, num_panels, self._run)
            return
        words = _in_panels(matrices, lambda matrix: _as_words(matrix.to(dtype), depth))
        self._words = words.view(storage_of(dtype)).numpy()

    def _pack_codes(self, weights: list[Quantized]) -> None:
        first = weights[0]
        self._format, self._is_rotated = first.format, first.is_rotated
        self._depth, self._group_size = (
            first.depth + -first.depth % _INPUTS_AT_ONCE,
            first.group_size,
        )
        num_bytes = self._depth * BITS[first.format] // 8
        unit = torch.int16 if first.format == "fp8" else torch.int32  # see `formats.unpack`
        words = _in_panels([w.codes for w in weights], lambda c: _as_words(c, num_bytes).view(unit))
        self._words = (
            words.view(STORAGE[first.format]).view(*words.shape[:2], num_bytes // 4, -1).numpy()
        )
        is_in_vectors = self._depth % LANES == self._group_size % LANES == 0
        is_plain_integer = first.zeros is not None and not first.is_rotated
        has_whole_bytes = has("avx2") and largest_rounded_input(first.format) == 127
        self._takes_digits = is_plain_integer and is_in_vectors and has_whole_bytes
        signed = getattr(torch, f"int{8 * first.scales.itemsize}")
        scales = _in_panels([w.scales for w in weights], lambda own: own.view(signed))
        self._scales = scales.view(storage_of(first.scales.dtype)).numpy()
        if zeros := [w.zeros for w in weights if w.zeros is not None]:
            self._zeros = _in_panels(zeros, lambda own: own).numpy()
        if first.input_scales is not None:  # they are folded into the rotation's own signs
            factors = F.pad(first.input_scales, (0, self._depth - self._num_inputs))
            signs = rotation(factors.device)[:, 0]
            self._factors = (factors.view(-1, len(signs)) * signs).flatten().numpy()
        if columns := [w.columns for w in weights if w.columns is not None]:
            padding = 0, self._depth - first.depth
            self._columns = F.pad(torch.stack(columns), padding, value=self._num_inputs).numpy()
        for target, weight in zip(self._output_scales, weights, strict=True):
            if weight.output_scales is not None:
                target[: self._num_outputs] = weight.output_scales.numpy()
