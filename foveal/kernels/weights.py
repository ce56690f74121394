"""The formats of a linear layer's weight, and the operations that every format supports.

The format belongs to each weight and not to the backend, because a quantised checkpoint leaves
some of its layers dense. Every checkpoint's layout is read into the one layout of `Quantized`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from foveal.config.quantization import BITS, Scheme, WeightFormat

ROTATED_BLOCK = 64
# Without them, inputs that share an offset would add up to an outlier in a block's first column.
ROTATION_SIGNS = tuple(-1 if 0x9E3779B97F4A7C15 >> i & 1 else 1 for i in range(ROTATED_BLOCK))
_FP4_SIZES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
_GROUP_MULTIPLE = 16
_PER_OUTPUT = ("codes", "scales", "zeros", "output_scales")


class Dense(NamedTuple):
    values: Tensor  # [outputs, inputs] in any floating-point type

    @property
    def shape(self) -> tuple[int, int]:
        return self.values.shape[0], self.values.shape[1]


@dataclass(frozen=True)
class Quantized:
    """A packed weight, which stands for (code - zero) * scale * output_scale.

    Columns beyond the inputs meet zeros.
    """

    format: WeightFormat
    # [outputs, bytes] of uint8. Two 4-bit codes share a byte, the first in its low half.
    codes: Tensor
    scales: Tensor  # [outputs, groups] in any floating-point type
    group_size: int  # a multiple of 8, unless there is one group. The last may be shorter
    num_inputs: int
    zeros: Tensor | None = None  # [outputs, groups] of uint8, in the integer formats
    output_scales: Tensor | None = None  # [outputs] in float32
    columns: Tensor | None = None  # [depth] the input that each column meets; `num_inputs` for none
    input_scales: Tensor | None = None  # [inputs] which are then put through `rotate_blocks`

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.codes), self.num_inputs

    @property
    def depth(self) -> int:
        """The number of columns."""
        return self.codes.shape[1] * 8 // BITS[self.format]

    @property
    def is_rotated(self) -> bool:
        return self.input_scales is not None

    @property
    def scheme(self) -> Scheme:
        dtype = str(self.scales.dtype).removeprefix("torch.")
        return Scheme(
            format=self.format,
            group_size=self.group_size,
            scale_dtype=dtype,
            has_columns=self.columns is not None,
            is_rotated=self.is_rotated,
        )


Weight = Dense | Quantized


@cache
def rotation(device: torch.device, dtype: torch.dtype = torch.float32) -> Tensor:
    """Returns a signed Hadamard matrix. It spreads an outlier over its block, and is orthogonal."""
    matrix = torch.ones(1, 1)
    butterfly = torch.tensor([[1.0, 1], [1, -1]])
    while len(matrix) < ROTATED_BLOCK:
        matrix = torch.kron(butterfly, matrix)
    signed: Tensor = torch.tensor(ROTATION_SIGNS)[:, None] * matrix / ROTATED_BLOCK**0.5
    return signed.to(device, dtype)


def rotate_blocks(x: Tensor, inverse: bool = False) -> Tensor:
    """Pads rows to whole blocks, and rotates each block."""
    missing = -x.shape[-1] % ROTATED_BLOCK
    matrix = rotation(x.device, x.dtype)
    padded = F.pad(x, (0, missing)) if missing else x.contiguous()
    return (padded.view(-1, ROTATED_BLOCK) @ (matrix.T if inverse else matrix)).view(padded.shape)


def unpack_codes(codes: Tensor, bits: int) -> Tensor:
    """Returns a byte for each code."""
    return codes if bits == 8 else torch.stack([codes & 15, codes >> 4], -1).flatten(-2)


def pack_codes(codes: Tensor, bits: int) -> Tensor:
    return codes if bits == 8 else codes[..., 0::2] | codes[..., 1::2] << 4


def dequantize(weight: Weight) -> Tensor:
    """Returns the matrix that a weight stands for, which every fast kernel is checked against."""
    if isinstance(weight, Dense):
        return weight.values
    codes = unpack_codes(weight.codes, BITS[weight.format])
    groups = torch.arange(weight.depth, device=codes.device) // weight.group_size
    if weight.zeros is not None:
        values = codes.float() - weight.zeros[:, groups]
    elif weight.format == "fp8":
        values = codes.view(torch.float8_e4m3fn).float()
    else:
        sizes = torch.tensor(_FP4_SIZES, device=codes.device)
        values = torch.cat([sizes, -sizes])[codes.int()]
    values *= weight.scales.float()[:, groups]
    if weight.output_scales is not None:
        values *= weight.output_scales[:, None]
    if weight.input_scales is not None:
        return rotate_blocks(values, inverse=True)[:, : weight.num_inputs] * weight.input_scales
    if weight.columns is not None:
        ordered = values.new_zeros(len(values), weight.num_inputs + 1)
        values = ordered.index_add_(1, weight.columns, values)
    return values[:, : weight.num_inputs]


def select_outputs(weight: Weight, outputs: Tensor | slice) -> Weight:
    """Returns the weight of the given outputs, in the given order."""
    if isinstance(weight, Dense):
        return Dense(weight.values[outputs])
    return replace(weight, **{name: rows[outputs] for name, rows in _per_output(weight).items()})


def select_inputs(weight: Weight, inputs: range) -> Weight:
    """Returns the weight of some adjacent inputs, for a tensor-parallel rank."""
    start = inputs.start
    stop = inputs.stop
    if isinstance(weight, Dense):
        return Dense(weight.values[:, start:stop])
    assert not weight.is_rotated
    size = weight.group_size
    per_byte = 8 // BITS[weight.format]
    if weight.columns is not None:
        is_kept = (weight.columns >= start) & (weight.columns < stop)
        kept = is_kept.nonzero()[:, 0]
        narrow = replace(weight, num_inputs=len(inputs))
        return _regroup(narrow, kept, kept // size, weight.columns[kept] - start)
    is_one_group = start // size == (stop - 1) // size
    first = start - start % (per_byte if is_one_group else size)
    groups = slice(start // size, -(-stop // size))
    codes = weight.codes[:, first // per_byte : -(-stop // per_byte)]
    columns = torch.arange(codes.shape[1] * per_byte, dtype=torch.int32) + first - start
    return replace(
        weight,
        codes=codes,
        scales=weight.scales[:, groups],
        zeros=None if weight.zeros is None else weight.zeros[:, groups],
        group_size=len(columns) if is_one_group else size,
        num_inputs=len(inputs),
        # A group that the start cuts is kept whole, and its other columns meet no input.
        columns=None if first == start else columns.where(columns >= 0, len(inputs)),
    )


def sort_by_group(weight: Quantized, groups: Tensor) -> Quantized:
    """Orders the columns by the group that each input belongs to, which act-order scatters."""
    groups, inputs = groups.sort(stable=True)
    return _regroup(weight, inputs, groups, inputs)


def _regroup(weight: Quantized, kept: Tensor, groups: Tensor, inputs: Tensor) -> Quantized:
    """Keeps some columns, given in the order of their groups, and pads the groups to one size."""
    counts = groups.bincount(minlength=weight.scales.shape[1])
    size = -(-int(counts.max()) // _GROUP_MULTIPLE) * _GROUP_MULTIPLE
    places = groups * size + torch.arange(len(kept)) - (counts.cumsum(0) - counts)[groups]
    sources = torch.zeros(len(counts) * size, dtype=torch.int64)
    columns = torch.full_like(sources, weight.num_inputs, dtype=torch.int32)
    sources[places] = kept
    columns[places] = inputs.int()
    bits = BITS[weight.format]
    codes = pack_codes(unpack_codes(weight.codes, bits).index_select(1, sources), bits)
    return replace(weight, codes=codes, group_size=size, columns=columns)


def align(weights: Sequence[Quantized]) -> list[Quantized]:
    """Gives experts' weights one depth, where act-order left a rank more of some than others."""
    if all(weight.columns is None for weight in weights):
        return list(weights)
    size = max(weight.group_size for weight in weights)

    def pad(values: Tensor, weight: Quantized, per_element: int, filler: int) -> Tensor:
        num_groups = weight.scales.shape[1]
        old_size = weight.group_size // per_element
        new_size = size // per_element
        whole = F.pad(values, (0, num_groups * old_size - values.shape[-1]), value=filler)
        groups = whole.unflatten(-1, (-1, old_size))
        return F.pad(groups, (0, new_size - old_size), value=filler).flatten(-2)

    def widen(weight: Quantized) -> Quantized:
        in_order = torch.arange(weight.depth, dtype=torch.int32).clamp_max(weight.num_inputs)
        columns = in_order if weight.columns is None else weight.columns
        return replace(
            weight,
            codes=pad(weight.codes, weight, 8 // BITS[weight.format], 0),
            columns=pad(columns, weight, 1, weight.num_inputs),
            group_size=size,
        )

    return list(map(widen, weights))


def are_alike(first: Weight, second: Weight) -> bool:
    """Says whether `concatenate` can join two weights of the same inputs."""
    if isinstance(first, Dense) or isinstance(second, Dense):
        return type(first) is type(second)
    return (
        first.scheme == second.scheme
        and first.depth == second.depth
        and _are_equal(first.columns, second.columns)
        and _are_equal(first.input_scales, second.input_scales)
    )


def _are_equal(first: Tensor | None, second: Tensor | None) -> bool:
    if first is None or second is None:
        return first is second
    return first is second or torch.equal(first, second)


def concatenate(weights: Sequence[Weight]) -> Weight:
    """Joins weights that are alike along their outputs. A single weight is not copied."""
    first = weights[0]
    if len(weights) == 1:
        return first
    if isinstance(first, Dense):
        return Dense(torch.cat(list(map(dequantize, weights))))
    joined = {name: torch.cat([getattr(w, name) for w in weights]) for name in _per_output(first)}
    return replace(first, **joined)  # type: ignore[arg-type]


def _per_output(weight: Quantized) -> dict[str, Any]:
    """Returns the fields that have a row for each output."""
    fields = {name: getattr(weight, name) for name in _PER_OUTPUT}
    return {name: rows for name, rows in fields.items() if rows is not None}
