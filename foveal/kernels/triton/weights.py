"""Lays a layer's weights out on the device, in the form that `matmul.py` reads.

Each output's inputs are padded to whole blocks. A block of codes is divided into planes of adjacent
inputs. Each half of a word holds one code of every plane, so a shift and a mask give two adjacent
inputs. Dense weights are one plane of plain numbers, and so is fp8 on a GPU that has the type.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from math import gcd
from typing import TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from foveal.config.quantization import BITS
from foveal.kernels.triton.tiling import Tiling
from foveal.kernels.weights import Dense, Quantized, Weight, pack_codes, unpack_codes

Expert = TypeVar("Expert")

_ELEMENTS_AT_ONCE = 2**24


class StackedWeights:
    """The tensors of one weight, or of a layer's experts, with a leading axis of experts."""

    def __init__(
        self, weights: Sequence[Weight], device: torch.device, dtype: torch.dtype, tiling: Tiling
    ) -> None:
        self._device = device
        self._dtype = dtype
        self._tiling = tiling
        self.num_experts = len(weights)
        self.num_outputs = weights[0].shape[0]
        self.scales: Tensor | None = None
        self.zeros: Tensor | None = None
        self.output_scales: Tensor | None = None
        self.columns: Tensor | None = None
        self.input_scales: Tensor | None = None
        self._num_groups = 1
        self._group_size = 0  # for a single group
        self._num_planes = 1
        matrices = [weight.values for weight in weights if isinstance(weight, Dense)]
        if matrices:
            self._stack_dense(matrices)
        else:
            self._stack_quantized([weight for weight in weights if isinstance(weight, Quantized)])

    @cached_property
    def arguments(self) -> dict[str, object]:
        """The arguments by which a kernel reads the weights."""
        return {
            "values": self.values,
            "scales": self.scales,
            "zeros": self.zeros,
            "output_scales": self.output_scales,
            "num_outputs": self.num_outputs,
            "depth": self.depth,
            "num_groups": self._num_groups,
            "FORMAT": self.format,
            "PLANES": self._num_planes,
            "GROUP": self._group_size,
            "STEP": gcd(self._group_size, self._tiling.block_depth),
            "DEPTH": self._tiling.block_depth,
        }

    def _stack_dense(self, matrices: list[Tensor]) -> None:
        self.format = "dense"
        self.depth = self._tiling.pad_depth(matrices[0].shape[1])
        self.values = self._stack(matrices, lambda m: _pad(m.to(self._dtype), self.depth))

    def _stack_quantized(self, weights: list[Quantized]) -> None:
        first = weights[0]
        self.format = first.format
        self.depth = self._tiling.pad_depth(first.depth)
        codes = [weight.codes for weight in weights]
        if first.format == "fp8" and self._tiling.has_fp8:
            self.values = self._tiling.for_loads(self._stack(codes, lambda c: _pad(c, self.depth)))
        else:
            self._num_planes = 16 // BITS[first.format]
            self.values = self._stack(codes, self._to_planes)

        self._num_groups = first.scales.shape[1]
        self.output_scales = self._stack(weights, self._find_output_scales)
        if self._num_groups > 1:
            self._group_size = first.group_size
            self.scales = self._stack(weights, self._find_group_scales)
        zeros = [weight.zeros for weight in weights if weight.zeros is not None]
        if zeros:
            self.zeros = self._stack(zeros, lambda tensor: tensor)
        columns = [weight.columns for weight in weights if weight.columns is not None]
        if columns:
            self.columns = self._stack(columns, lambda c: _pad(c, self.depth, first.num_inputs))
        if first.input_scales is not None:
            self.input_scales = first.input_scales.to(self._device, self._dtype)

    def _to_planes(self, codes: Tensor) -> Tensor:
        """Returns [outputs, words] for codes that are in the order of their inputs."""
        num_planes = self._num_planes
        bits = 16 // num_planes
        plane_width = self._tiling.block_depth // num_planes
        out = torch.empty(
            len(codes), self.depth * bits // 8, dtype=torch.uint8, device=self._device
        )
        step = max(1, _ELEMENTS_AT_ONCE // self.depth)
        for source, target in zip(codes.split(step), out.split(step), strict=True):
            padded = _pad(unpack_codes(source.to(self._device), bits), self.depth)
            by_half = padded.view(len(source), -1, num_planes, plane_width).mT
            target.copy_(pack_codes(by_half.flatten(1), bits))
        return out.view(torch.uint32)

    def _find_output_scales(self, weight: Quantized) -> Tensor:
        shared = _find_shared_scales(weight)
        return shared if weight.output_scales is None else shared * weight.output_scales

    def _find_group_scales(self, weight: Quantized) -> Tensor:
        if weight.scales.dtype == torch.float8_e4m3fn:
            return self._tiling.for_loads(weight.scales)
        return (weight.scales.float() / _find_shared_scales(weight)[:, None]).to(self._dtype)

    def _stack(self, experts: Sequence[Expert], prepare: Callable[[Expert], Tensor]) -> Tensor:
        """Copies one expert at a time, so that the host holds no second copy of them all."""
        first = prepare(experts[0])
        if len(experts) == 1:
            return first.contiguous().to(self._device)[None]
        stacked = torch.empty(len(experts), *first.shape, dtype=first.dtype, device=self._device)
        for index, target in enumerate(stacked):
            target.copy_(prepare(experts[index]) if index else first)
        return stacked


def _find_shared_scales(weight: Quantized) -> Tensor:
    """Returns the part of each output's scales that is applied once, after its sum.

    That is all of a single group's scale. Otherwise it is a power of two that brings the scales
    near one, as small ones would lose bits in float16. Scales in fp8 are near one already.
    """
    scales = weight.scales.float()
    if scales.shape[1] == 1:
        return scales[:, 0]
    if weight.scales.dtype == torch.float8_e4m3fn:
        return scales.new_ones(len(scales))
    return scales.abs().amax(1).clamp_min(1e-30).log2().ceil().exp2()


def _pad(values: Tensor, width: int, filler: int = 0) -> Tensor:
    missing = width - values.shape[-1]
    return F.pad(values, (0, missing), value=filler) if missing else values
