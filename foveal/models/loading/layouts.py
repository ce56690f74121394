"""Reads each quantisation tool's tensors into `Quantized`. A tensor that does not fit is named."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NoReturn

import torch
from torch import Tensor

from foveal.config.quantization import BITS, QuantizationConfig, Scheme, WeightFormat
from foveal.errors import ConfigError
from foveal.kernels.weights import Quantized, sort_by_group, unpack_codes
from foveal.models.loading.lazy import LazyWeight

_FP8 = torch.float8_e4m3fn
_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # of eight adjacent outputs, in a word
# Activations are not quantised, so the scales that were calibrated for them have no use.
_OF_ACTIVATIONS = ("input_scale", "input_global_scale", "input_zero_point", "activation_scale")


class ModuleTensors:
    """One quantised module's tensors, by the last part of their names. They stay unread."""

    def __init__(self, owner: str, prefix: str, tensors: dict[str, Tensor]) -> None:
        self._owner = owner
        self._prefix = prefix
        self.left = {name: t for name, t in tensors.items() if name not in _OF_ACTIVATIONS}

    def take(self, name: str, dtypes: Sequence[torch.dtype], *shapes: tuple[int, ...]) -> Tensor:
        """Returns a tensor that has one of these types, and one of `shapes` or else two axes."""
        if name not in self.left:
            self.refuse(name, "is missing")
        tensor = self.left.pop(name)
        if tensor.dtype not in dtypes:
            self.refuse(name, f"is of type {tensor.dtype}, not {dtypes[0]}".replace("torch.", ""))
        if not tensor.numel() or (tensor.shape not in shapes if shapes else tensor.ndim != 2):
            wanted = list(shapes[0]) if shapes else "that of a matrix"
            self.refuse(name, f"has the shape {list(tensor.shape)}, not {wanted}")
        return tensor

    def finite(self, name: str, tensor: Tensor) -> Tensor:
        is_fp8 = tensor.dtype == _FP8  # which has no infinity, and two NaNs
        if is_fp8 and tensor.view(torch.int8).max() < 127 and tensor.view(torch.uint8).max() < 255:
            return tensor
        if is_fp8 or not tensor.isfinite().all():
            self.refuse(name, "is not finite")
        return tensor

    def group_size(
        self, name: str, num_inputs: int, num_groups: int, group_sizes: Sequence[int]
    ) -> int:
        """Returns the size that gives this many groups, of which the last may be short."""
        if num_groups == 1:
            return num_inputs
        sizes = [size for size in group_sizes if size and size % 8 == 0]
        fitting = [size for size in sizes if -(-num_inputs // size) == num_groups]
        if not fitting:
            self.refuse(name, f"has {num_groups} groups for {num_inputs} inputs")
        return fitting[0]

    def refuse(self, name: str, fault: str) -> NoReturn:
        raise ConfigError(
            f"The tensor {self._prefix}{name} of {self._owner} {fault}, so the checkpoint is "
            "damaged or does not match its config; download it again."
        )


def is_packed(tensors: dict[str, Tensor]) -> bool:
    """Says whether a module's tensors, by the last part of their names, are a quantised weight."""
    return not tensors.keys().isdisjoint(
        ("qweight", "qzeros", "weight_packed", "weight_scale", "weight_scale_inv")
    )


def open_layout(tensors: ModuleTensors, config: QuantizationConfig) -> LazyWeight:
    """Checks the tensors' types and shapes. Those that are no part of the weight are left."""
    group_sizes = [scheme.group_size for scheme in config.schemes]
    if config.method == "awq":
        return _open_awq(tensors, group_sizes)
    if config.method == "gptq":  # its config may give a module a size of its own
        return _open_gptq(tensors, [*group_sizes, 16, 32, 64, 128], config.zeros_are_one_low)
    is_packed_in_words = "weight_packed" in tensors.left or "weight_shape" in tensors.left
    name = "weight_packed" if is_packed_in_words else "weight"
    kind = tensors.left[name].dtype if name in tensors.left else None
    if kind == torch.uint8:
        return _open_nvfp4(tensors, name)
    if name == "weight_packed":
        return _open_packed_integers(tensors, group_sizes)
    return _open_bytes(tensors, group_sizes, config.block_size)


def _lazy(
    outline: Quantized,
    num_outputs: int,
    read: Callable[[], Quantized],
    groups: Tensor | None = None,
) -> LazyWeight:
    """Returns the lazy weight that `read` reads.

    `outline` has its format, type of scales and sizes. `groups` is act-order's index.
    """
    size = outline.group_size if outline.group_size < outline.num_inputs else 0
    scheme = Scheme(outline.format, size, outline.scheme.scale_dtype, groups is not None)
    weight = LazyWeight((num_outputs, outline.num_inputs), scheme, read)
    return weight if groups is None else replace(weight, read=lambda: sort_by_group(read(), groups))


def _read_act_order(tensors: ModuleTensors, name: str, weight: Quantized) -> Tensor | None:
    """Returns each input's group, unless the groups are simply runs of inputs."""
    if name not in tensors.left:
        return None
    groups = tensors.take(name, (torch.int32, torch.int64), (weight.num_inputs,)).long()
    in_runs = torch.arange(weight.num_inputs) // weight.group_size
    if not torch.equal(groups.sort().values, in_runs):
        tensors.refuse(name, f"does not put {weight.group_size} inputs in each group")
    return None if torch.equal(groups, in_runs) else groups


def _bytes(words: Tensor) -> Tensor:
    return words.contiguous().view(torch.uint8)


def _open_awq(tensors: ModuleTensors, group_sizes: list[int]) -> LazyWeight:
    """Opens AWQ's layout, where a word holds eight outputs of one input, the even ones first."""
    words = tensors.take("qweight", [torch.int32])
    num_inputs = len(words)
    num_outputs = 8 * words.shape[1]
    num_groups = len(tensors.left.get("scales", words))
    scales = tensors.take("scales", _FLOATS, (num_groups, num_outputs))
    zeros = tensors.take("qzeros", [torch.int32], (num_groups, num_outputs // 8))
    size = tensors.group_size("scales", num_inputs, num_groups, group_sizes)
    if num_inputs % 2:
        tensors.refuse("qweight", "has an odd number of inputs")
    outline = Quantized("int4", words, scales.T, size, num_inputs)

    def read() -> Quantized:
        order = torch.arange(num_outputs).view(-1, 8)[:, _AWQ_PLACES].flatten()
        even = _bytes(words)[0::2]
        odd = _bytes(words)[1::2]
        halves = (even & 15) | (odd << 4), (even >> 4) | (odd & 0xF0)
        codes = torch.stack([half.T.contiguous() for half in halves], 1).flatten(0, 1)
        tensors.finite("scales", scales)
        return replace(outline, codes=codes[order], zeros=unpack_codes(_bytes(zeros), 4).T[order])

    return _lazy(outline, num_outputs, read)


def _open_gptq(
    tensors: ModuleTensors, group_sizes: list[int], zeros_are_one_low: bool
) -> LazyWeight:
    """Opens GPTQ's layout, where a word holds adjacent inputs, or adjacent outputs' zeros."""
    words = tensors.take("qweight", [torch.int32])
    num_outputs = words.shape[1]
    num_groups = len(tensors.left.get("scales", words))
    scales = tensors.take("scales", _FLOATS, (num_groups, num_outputs))
    shapes = [(num_groups, num_outputs // per_word) for per_word in (8, 4)]
    zeros = tensors.take("qzeros", [torch.int32], *shapes)
    bits = 32 * zeros.shape[1] // num_outputs
    num_inputs = len(words) * 32 // bits
    size = tensors.group_size("scales", num_inputs, num_groups, group_sizes)
    outline = Quantized("int4" if bits == 4 else "int8", words, scales.T, size, num_inputs)

    def read() -> Quantized:
        ones = 0
        if zeros_are_one_low:
            ones = 0x11111111 if bits == 4 else 0x01010101
        tensors.finite("scales", scales)
        return replace(
            outline, codes=_bytes(words.T), zeros=unpack_codes(_bytes(zeros + ones), bits).T
        )

    return _lazy(outline, num_outputs, read, _read_act_order(tensors, "g_idx", outline))


def _open_packed_integers(tensors: ModuleTensors, group_sizes: list[int]) -> LazyWeight:
    """Opens compressed-tensors' words of adjacent inputs, or outputs' zeros, with an offset."""
    stored_shape = tensors.take("weight_shape", (torch.int64, torch.int32), (2,))
    num_outputs, num_inputs = stored_shape.tolist()
    shapes = [(num_outputs, -(-num_inputs // per_word)) for per_word in (8, 4)]
    words = tensors.take("weight_packed", [torch.int32], *shapes)
    name: WeightFormat = "int4" if words.shape == shapes[0] else "int8"
    scales, size = _take_scales(
        tensors, "weight_scale", (num_outputs, num_inputs), group_sizes, None
    )
    bits = BITS[name]
    zeros = None
    if "weight_zero_point" in tensors.left:
        shape = -(-num_outputs * bits // 32), scales.shape[1]
        zeros = tensors.take("weight_zero_point", [torch.int32], shape)
    depth = words.shape[1] * 32 // bits
    outline = Quantized(
        name, _bytes(words), scales, depth if size == num_inputs else size, num_inputs
    )

    def read() -> Quantized:
        tensors.finite("weight_scale", scales)
        if zeros is None:
            return replace(
                outline, zeros=torch.full_like(scales, 2 ** (bits - 1), dtype=torch.uint8)
            )
        return replace(outline, zeros=unpack_codes(_bytes(zeros.T), bits).T[:num_outputs])

    return _lazy(outline, num_outputs, read, _read_act_order(tensors, "weight_g_idx", outline))


def _take_scales(
    tensors: ModuleTensors,
    name: str,
    shape: tuple[int, int],
    group_sizes: list[int],
    block_size: tuple[int, int] | None,
) -> tuple[Tensor, int]:
    """Returns the scales, with a row for each output or band of blocks, and the groups' size."""
    num_outputs, num_inputs = shape
    stored = tensors.left.get(name, torch.empty(0))
    num_groups = stored.shape[1] if stored.ndim == 2 else 1
    num_bands = -(-num_outputs // block_size[0]) if block_size else num_outputs
    shapes = (num_bands, num_groups), (num_outputs, num_groups), (num_outputs,), (), (1,), (1, 1)
    scales = tensors.take(name, _FLOATS, *shapes).reshape(-1, num_groups)
    size = tensors.group_size(name, num_inputs, num_groups, group_sizes)
    return scales.expand(num_outputs, -1) if len(scales) == 1 else scales, size


def _open_bytes(
    tensors: ModuleTensors, group_sizes: list[int], block_size: tuple[int, int] | None
) -> LazyWeight:
    """Opens FP8 or int8, which are stored as they are. Even `weight_scale_inv` multiplies."""
    values = tensors.take("weight", [_FP8, torch.int8])
    name = "weight_scale_inv" if "weight_scale_inv" in tensors.left else "weight_scale"
    num_outputs, num_inputs = values.shape
    zeros = None
    stored_shape = tensors.left.get(name, values).shape
    scales, size = _take_scales(tensors, name, (num_outputs, num_inputs), group_sizes, block_size)
    if values.dtype == torch.int8 and "weight_zero_point" in tensors.left:
        zeros = tensors.take("weight_zero_point", [torch.int8], stored_shape)
    kind: WeightFormat = "fp8" if values.dtype == _FP8 else "int8"
    outline = Quantized(kind, values.view(torch.uint8), scales, size, num_inputs)

    def for_each_output(bands: Tensor) -> Tensor:
        if len(bands) == num_outputs:
            return bands
        height = block_size[0] if block_size and len(bands) > 1 else num_outputs
        return bands[torch.arange(num_outputs) // height]

    def read() -> Quantized:
        weight = replace(outline, scales=for_each_output(tensors.finite(name, scales)))
        if kind == "fp8":
            tensors.finite("weight", values)
            return weight
        signed = torch.zeros_like(scales, dtype=torch.int8) if zeros is None else zeros
        offsets = for_each_output(signed.reshape(-1, scales.shape[1]).view(torch.uint8) ^ 128)
        return replace(weight, codes=weight.codes ^ 128, zeros=offsets)

    return _lazy(outline, num_outputs, read)


def _open_nvfp4(tensors: ModuleTensors, name: str) -> LazyWeight:
    """Opens NVFP4. ModelOpt's second scale multiplies, and compressed-tensors' divides."""
    codes = tensors.take(name, [torch.uint8])
    num_outputs = len(codes)
    num_inputs = 2 * codes.shape[1]
    scales = tensors.take("weight_scale", [_FP8], (num_outputs, -(-num_inputs // 16)))
    is_modelopt = name == "weight" or "weight_scale_2" in tensors.left
    second = "weight_scale_2" if is_modelopt else "weight_global_scale"
    factor = tensors.take(second, _FLOATS, (), (1,))
    outline = Quantized("fp4", codes, scales, 16, num_inputs)

    def read() -> Quantized:
        tensors.finite("weight_scale", scales)
        multiplier = tensors.finite(second, factor.float() ** (1 if is_modelopt else -1))
        return replace(outline, output_scales=multiplier.expand(num_outputs))

    return _lazy(outline, num_outputs, read)
