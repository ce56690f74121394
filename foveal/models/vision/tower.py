"""Puts the heavy operations of transformers' vision towers on foveal's kernels."""

import inspect
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from foveal.config.transformers_internals import get_attention, set_attention
from foveal.kernels.segments import Segments
from foveal.kernels.weights import Dense
from foveal.models.layers.linear import LinearFactory, Operation, replace_forward
from foveal.models.vision.splitter import Splitter

# With "flash" in the name, a tower builds no mask, and passes all its windows in one call.
_PACKED_ATTENTION = "foveal_flash"
_MASKED_ATTENTION = "foveal_encoder"
# The children of a native tower's plain MLP, in the order that they run.
_MLP_NAMES = (("fc1", "activation_fn", "fc2"), ("linear_fc1", "act_fn", "linear_fc2"))


class TowerConverter:
    """Converts a tower's modules in place. Each converted one offers a pause before it runs.

    Every tower's linear layers and plain attention move to the kernels. A native family's tower is
    tested, so its norms, activations, RoPE and patch embedding move too, and it needs no masks.
    """

    def __init__(self, linears: LinearFactory, pause: Callable[[], None], is_native: bool) -> None:
        self.splitter = Splitter(linears.kernels, pause)
        self._linears = linears
        self._kernels = linears.kernels
        self._pause = pause
        self._is_native = is_native
        self._fused: set[nn.Module] = set()  # each linear layer that applies a GELU, and that GELU

    def convert(self, module: Any) -> None:
        """Converts one module. Its children are to be converted after it."""
        module.foveal_splitter = self.splitter
        if self._is_native:
            set_attention([module], _PACKED_ATTENTION)
            self._fuse_gelu(module)
            if _is_rotary_attention(module):
                module.forward = partial(self._attend_with_rope, module)
        elif get_attention(module) == "sdpa":
            set_attention([module], _MASKED_ATTENTION)
        operation = self._find_operation(module)
        if operation:
            replace_forward(module, partial(_after_pause, self._pause, operation), self._kernels)

    def _fuse_gelu(self, module: nn.Module) -> None:
        """Moves an MLP's GELU into its first product, which saves a pass over its widest tensor."""
        children = dict(module.named_children())
        for first, activation, second in _MLP_NAMES:
            if children.keys() != {first, activation, second}:
                continue
            if type(children[first]) is nn.Linear and _is_gelu(children[activation]):
                self._fused |= {children[first], children[activation]}

    def _attend_with_rope(
        self,
        module: Any,
        hidden_states: Tensor,
        cu_seqlens: Tensor,
        position_embeddings: tuple[Tensor, Tensor],
        **_: Any,
    ) -> Any:
        """Does what Qwen's attention module does, with one pass for RoPE and no float32 copy."""
        qkv = module.qkv(hidden_states).view(len(hidden_states), 3 * module.num_heads, -1)
        num_pairs = qkv.shape[2] // 2  # the second half of the angles repeats the first
        cos, sin = (x[:, :num_pairs].contiguous() for x in position_embeddings)
        self._kernels.rotate(qkv, cos, sin, 2 * module.num_heads)
        q, k, v = qkv.chunk(3, dim=1)
        segments = _read_segments(cu_seqlens, qkv.device)
        output = self.splitter.attention(q, k, v, segments, module.scaling)
        return module.proj(output.flatten(1))

    def _find_operation(self, module: Any) -> Operation | None:
        """Returns the kernel that does this module's work, if there is one."""
        kernels = self._kernels
        if type(module) is nn.Linear:
            projection = self._linears.read(module)
            if module in self._fused:
                linear = self._linears.build_with_gelu(projection)
            else:
                linear = self._linears.fuse_for_encoder(projection)
            return partial(self.splitter.linear, linear, module.out_features)
        if not self._is_native:
            return None
        if is_patch_embedding(module):
            return self._patch_embedding(module)
        if _is_gelu(module):
            return (lambda x: x) if module in self._fused else kernels.gelu
        if type(module) is nn.LayerNorm and module.bias is not None:
            weight = kernels.place(module.weight)
            bias = kernels.place(module.bias)
            eps = module.eps
            return lambda x: kernels.layer_norm(x, weight, bias, eps)
        return None

    def _patch_embedding(self, convolution: nn.Conv2d | nn.Conv3d) -> Operation:
        """Runs a convolution whose patches do not overlap as a matrix product.

        The result has its channels last in memory. Otherwise the tower's residual would stay
        transposed, and be copied before every norm.
        """
        weight = Dense(convolution.weight.flatten(1))
        projection = self._linears.read(convolution)._replace(weight=weight)
        linear = self._linears.fuse_for_encoder(projection)
        sides = convolution.kernel_size

        def apply(images: Tensor) -> Tensor:
            for axis, side in enumerate(sides, 2):
                images = images.unfold(axis, side, side)
            patches = images.movedim(1, 1 + len(sides)).flatten(1 + len(sides))
            return linear(patches).movedim(-1, 1)

        return apply


def _after_pause(pause: Callable[[], None], operation: Operation, x: Tensor) -> Tensor:
    pause()
    return operation(x)


def _is_gelu(module: nn.Module) -> bool:
    return type(module).__name__ in ("GELUTanh", "PytorchGELUTanh")


def _is_rotary_attention(module: nn.Module) -> bool:
    has_fused_qkv = dict(module.named_children()).keys() == {"qkv", "proj"}
    return has_fused_qkv and "position_embeddings" in inspect.signature(module.forward).parameters


def is_patch_embedding(module: Any) -> bool:
    if type(module) not in (nn.Conv2d, nn.Conv3d):
        return False
    is_padded = module.padding != "valid" and any(module.padding)
    return module.kernel_size == module.stride and not is_padded


def _packed_attention(
    module: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attention_mask: None,
    scaling: float,
    cu_seq_lens_q: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """Attends within each row of [batch, heads, tokens, dim], or each segment, without a mask."""
    batch_size = len(q)
    if cu_seq_lens_q is None:
        segments = _equal_segments(batch_size, q.shape[2], q.device)
    else:
        segments = _read_segments(cu_seq_lens_q, q.device)
    q, k, v = (x.transpose(1, 2).flatten(0, 1) for x in (q, k, v))
    output = module.foveal_splitter.attention(q, k, v, segments, scaling)
    return output.unflatten(0, (batch_size, -1)), None


def _masked_attention(
    module: Any, q: Tensor, k: Tensor, v: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    """Runs plain attention on the kernels, and leaves a masked or causal call to transformers."""
    is_causal = options.get("is_causal")
    if is_causal is None:
        is_causal = getattr(module, "is_causal", True)
    is_plain = attention_mask is None and not is_causal and options.get("position_bias") is None
    if is_plain and q.shape == k.shape == v.shape and hasattr(module, "foveal_splitter"):
        scale = float(options.get("scaling") or q.shape[3] ** -0.5)
        return _packed_attention(module, q, k, v, None, scale)
    output, _ = AttentionInterface()["sdpa"](module, q, k, v, attention_mask, **options)
    return output, None


@lru_cache(8)
def _equal_segments(count: int, length: int, device: torch.device) -> Segments:
    return Segments.of([length] * count, device)


@lru_cache(8)
def _read_segments(cu_seqlens: Tensor, device: torch.device) -> Segments:
    """Reads the lengths once for all the layers. That waits for a GPU only if they are on it."""
    return Segments.of(np.diff(cu_seqlens.tolist()).tolist(), device)


AttentionInterface.register(_PACKED_ATTENTION, _packed_attention)
AttentionInterface.register(_MASKED_ATTENTION, _masked_attention)
AttentionMaskInterface.register(_MASKED_ATTENTION, AttentionMaskInterface()["sdpa"])
