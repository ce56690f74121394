"""The formats of a linear layer's weight, and the operations that every format supports.

The format belongs to each weight and not to the backend, because a quantised checkpoint leaves
some of its layers dense. The first axis of every tensor here runs over the layer's outputs.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

_ROWS_AT_ONCE = 512  # when quantising, so that no float32 copy of a whole matrix is made


class Dense(NamedTuple):
    values: Tensor  # [outputs, inputs] in any floating-point type


class Int8(NamedTuple):
    values: Tensor  # [outputs, inputs]
    scales: Tensor  # [outputs] in float32


Weight = Dense | Int8


def quantize(weight: Dense, quantization: str | None) -> Weight:
    """Rounds a weight as `--quantization` asks. int8 maps each output's largest value to 127."""
    if quantization is None:
        return weight
    rounded = torch.empty_like(weight.values, dtype=torch.int8)
    scales = torch.empty(len(rounded), dtype=torch.float32, device=rounded.device)
    for start in range(0, len(rounded), _ROWS_AT_ONCE):
        span = slice(start, start + _ROWS_AT_ONCE)
        rows = weight.values[span].float()
        scales[span] = rows.abs().amax(1).clamp_min(1e-30) / 127
        rounded[span] = (rows / scales[span, None]).round()
    return Int8(rounded, scales)


def dequantize(weight: Weight) -> Tensor:
    """Returns the matrix that a weight stands for, which every fast kernel is checked against."""
    match weight:
        case Dense(values):
            return values
        case Int8(values, scales):
            return values * scales[:, None]


def select_outputs(weight: Weight, outputs: Tensor) -> Weight:
    """Returns the weight of the given outputs, in the given order."""
    return type(weight)(*(tensor[outputs] for tensor in weight))


def concatenate(weights: Sequence[Weight]) -> Weight:
    """Joins weights of one format along their outputs. A single weight is not copied."""
    first, *others = weights
    return type(first)(*map(torch.cat, zip(*weights, strict=True))) if others else first
