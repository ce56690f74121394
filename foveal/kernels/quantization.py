"""Rounds a dense weight to a scheme, with no calibration."""

from collections.abc import Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from foveal.config.quantization import BITS, Scheme
from foveal.kernels.weights import (
    ROTATED_BLOCK,
    Quantized,
    pack_codes,
    rotate_blocks,
)

_ELEMENTS_AT_ONCE = {"cpu": 2**18, "cuda": 2**24}  # so that no float32 copy of a matrix is made
_SAMPLED_ROWS = 512
_LARGEST = {"int8": 127, "fp8": 448, "fp4": 6}
# Sixteen levels mostly serve a group best if they stop a little short of its extremes.
_INT4_REACHES = (0.87, 0.91, 0.95, 0.99)
_FP4_MIDPOINTS = (0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5)


def measure_inputs(matrices: Sequence[Tensor], activation_sizes: Tensor | None = None) -> Tensor:
    """Returns the input scales that even out these matrices' columns, and their inputs, by half.

    An input that is often large tends to have small weights, which a rotation would otherwise
    give as much error as the largest.
    """
    stride = max(1, sum(map(len, matrices)) // _SAMPLED_ROWS)
    rows = torch.cat([matrix[::stride].float() for matrix in matrices])
    sizes = _relative(F.normalize(rows, dim=1).norm(dim=0))
    if activation_sizes is not None:
        sizes /= _relative(activation_sizes)
    return sizes.sqrt().bfloat16().float()


def estimate_gated_sizes(gate_and_up: Sequence[Tensor]) -> Tensor:
    """Estimates the size of each of a gated MLP's activations, from the two rows that make it.

    A few of them reach thousands of times the others, and their rows give them away.
    """
    parts = (part for matrix in gate_and_up for part in matrix.split(_SAMPLED_ROWS))
    gate, up = torch.cat([part.float().norm(dim=1) for part in parts]).chunk(2)
    return gate * up


def _relative(sizes: Tensor) -> Tensor:
    return (sizes / sizes.mean()).nan_to_num(1).clamp_min(1e-2)


def quantize(
    values: Tensor,
    scheme: Scheme,
    device: torch.device | None = None,
    input_scales: Tensor | None = None,
) -> Quantized:
    """Returns [outputs, inputs] in `scheme`, computed on `device` and left there.

    Weights that will share a product have to be given the same `input_scales`, if it rotates.
    """
    device = device or values.device
    num_outputs, num_inputs = values.shape
    multiple = ROTATED_BLOCK if scheme.is_rotated else 8
    depth = num_inputs + -num_inputs % multiple
    size = scheme.group_size or depth
    scale_dtype = getattr(torch, scheme.scale_dtype)

    def empty(width: int, dtype: torch.dtype = torch.uint8) -> Tensor:
        return torch.empty(num_outputs, width, dtype=dtype, device=device)

    num_groups = -(-depth // size)
    bits = BITS[scheme.format]
    codes = empty(depth * bits // 8)
    scales = empty(num_groups, scale_dtype)
    zeros = empty(num_groups) if scheme.has_zeros else None
    weight = Quantized(scheme.format, codes, scales, size, num_inputs, zeros)
    if scheme.format == "fp4":  # its groups' scales are FP8, whose range is too short alone
        peaks = values.abs().amax(1).to(device, torch.float32).clamp_min(1e-20)
        weight = replace(weight, output_scales=peaks / (_LARGEST["fp4"] * _LARGEST["fp8"]))
    if scheme.is_rotated:
        if input_scales is None:
            input_scales = measure_inputs([values])
        weight = replace(weight, input_scales=input_scales.to(device))
    if scheme.has_columns:
        columns = torch.arange(depth, dtype=torch.int32).flip(0).clamp_max(num_inputs)
        weight = replace(weight, columns=columns)

    step = max(1, _ELEMENTS_AT_ONCE.get(torch.device(device).type, values.numel()) // depth)
    for start in range(0, num_outputs, step):
        span = slice(start, start + step)
        rows = F.pad(values[span].to(device).float(), (0, depth - num_inputs))
        if weight.output_scales is not None:
            rows = rows / weight.output_scales[span, None]
        if weight.input_scales is not None:
            rows = rotate_blocks(rows[:, :num_inputs] / weight.input_scales)
        elif scheme.has_columns:
            rows = rows.flip(1)
        groups = F.pad(rows, (0, -depth % size)).view(len(rows), num_groups, size)
        rounded, scales[span], zero = _round(groups, scheme, scale_dtype)
        codes[span] = pack_codes(rounded.flatten(1)[:, :depth], bits)
        if zeros is not None:
            zeros[span] = zero
    return weight


def _round(groups: Tensor, scheme: Scheme, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """Returns a byte for each of [rows, groups, size], and each group's scale and zero."""
    if scheme.format == "int4":
        return _round_to_int4(groups, dtype)
    scales = _as_scales(groups.abs().amax(2) / _LARGEST[scheme.format], dtype)
    steps = groups / scales.float()[..., None]
    zeros = torch.full_like(scales, 128, dtype=torch.float32)
    if scheme.format == "fp8":
        return steps.clamp_(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8), scales, zeros
    if scheme.format == "fp4":
        sizes = torch.bucketize(steps.abs(), steps.new_tensor(_FP4_MIDPOINTS))
        codes = torch.where(steps < 0, sizes + 8, sizes)  # the fourth bit is the sign
        return codes.byte(), scales, zeros
    return steps.add_(zeros[..., None] + 0.5).clamp_(0, 255).byte(), scales, zeros


def _round_to_int4(groups: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """Does what `_round` does. Each group gets whichever of several ranges suits it best."""
    low = groups.amin(2).clamp_max(0)
    high = groups.amax(2).clamp_min(0)
    reaches = groups.new_tensor(_INT4_REACHES).view(-1, 1, 1)
    scales = _as_scales((high - low) * reaches / 15, dtype)  # [reaches, rows, groups]
    zeros = (7.5 - (low + high) / (2 * scales)).round().clamp(0, 15)
    errors = []
    for scale, zero in zip(scales.float(), zeros, strict=True):
        steps = (groups / scale[..., None]).add_(zero[..., None])
        misses = steps.round().clamp_(0, 15).sub_(steps)
        errors.append(misses.norm(dim=2) * scale)
    best = torch.stack(errors, 2).argmin(2)[None]
    scale = scales.gather(0, best)[0]
    zero = zeros.gather(0, best)[0]
    steps = (groups / scale.float()[..., None]).add_(zero[..., None])
    return steps.round_().clamp_(0, 15).byte(), scale, zero


def _as_scales(ideal: Tensor, dtype: torch.dtype) -> Tensor:
    return ideal.clamp_min(max(torch.finfo(dtype).tiny, 1e-30)).to(dtype)
