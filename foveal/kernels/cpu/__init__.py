"""The CPU backend, which Numba compiles for this CPU. docs/cpu-kernels.md explains it."""

from collections.abc import Sequence
from math import gcd, inf

import numpy as np
import torch
from torch import Tensor

from foveal.config.cache import AttentionSpec
from foveal.config.model import Activation
from foveal.kernels.cpu import (
    attention,
    compression,
    delta,
    encoder_attention,
    moe,
    pointwise,
    target,
)
from foveal.kernels.cpu.dispatch import NumbaKernels
from foveal.kernels.cpu.formats import LANES, storage_of
from foveal.kernels.cpu.linear import PackedLinear
from foveal.kernels.cpu.lora import CpuLora
from foveal.kernels.cpu.matmul import FEW_ROWS
from foveal.kernels.cpu.products import has_bfloat16
from foveal.kernels.cpu.tuner import Tuner
from foveal.kernels.lora import AddLora, LoraWeights
from foveal.kernels.reference import (
    UNSCALED,
    AttentionMetadata,
    Gating,
    GroupedLinear,
    KVCache,
    KVScales,
    Linear,
    Routing,
)
from foveal.kernels.segments import Segments
from foveal.kernels.weights import Weight

_NOTHING_TO_ADD = np.empty((0, 0), np.float32)
_WIDE_HIDDEN_SIZE = 2048
_MAX_KEY_PARTS = 8


def _empty(*shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.float32)


class CpuKernels(NumbaKernels):
    """Gives each operation's tensors to its kernel, or to torch if their width does not suit it.

    Activations are float32, though a product may round them.
    """

    name = "cpu"

    def __init__(
        self,
        device: torch.device,
        dtype: torch.dtype,
        kv_cache_dtype: torch.dtype | None = None,
        is_approximate: bool = False,
        products: str = "auto",
    ) -> None:
        """`products` is the setting that chooses among the kinds of product."""
        super().__init__(device, dtype, kv_cache_dtype, is_approximate)
        self.activation_dtype = torch.float32
        self.tuner = Tuner(self._run, dtype, is_approximate, products)

    def dense_itemsize(self, stored: torch.dtype) -> int:
        return min(stored.itemsize, self.dtype.itemsize)

    def matrix_itemsize(self, stored: torch.dtype) -> float:
        loaded = stored if self.dtype == torch.float32 else self.dtype
        if loaded == torch.bfloat16 and compression.is_supported():
            return compression.BYTES_PER_WEIGHT
        return self.dense_itemsize(stored)

    def estimate_row_cost(self, hidden_size: int) -> float:
        # Only wide vectors multiply a few rows as fast as memory delivers a wide model's weights.
        # docs/performance.md has the measurements.
        if target.has("avx512f") and hidden_size >= _WIDE_HIDDEN_SIZE:
            return 0.08
        return super().estimate_row_cost(hidden_size)

    def linear(self, weight: Weight, bias: Tensor | None = None) -> Linear:
        return self._pack([weight], bias)

    def linear_gelu(self, weight: Weight, bias: Tensor | None = None) -> Linear:
        return self._pack([weight], bias, applies_gelu=True)

    def lora(self, weights: LoraWeights) -> AddLora:
        return CpuLora(weights, self._run)

    def faster_flags(self) -> dict[str, float] | None:
        return self.tuner.find_faster_flags()

    def dtype_warning(self) -> str | None:
        is_native = self.dtype == torch.bfloat16 and has_bfloat16()
        if self.dtype == torch.float32 or is_native:
            return None
        name = str(self.dtype).removeprefix("torch.")
        return (
            f"--dtype {name} only rounds the weights and the KV cache, as its arithmetic would be "
            "slower than float32 on this CPU; for speed use --quantization int8."
        )

    def fused_add_rms_norm(
        self, residual: Tensor, hidden_states: Tensor | None, weight: Tensor, eps: float
    ) -> Tensor:
        if residual.shape[1] % LANES:
            return super().fused_add_rms_norm(residual, hidden_states, weight, eps)
        out = torch.empty_like(residual)
        self._run(
            pointwise.fused_add_rms_norm,
            residual.numpy(),
            _NOTHING_TO_ADD if hidden_states is None else hidden_states.numpy(),
            weight.numpy(),
            eps,
            out.numpy(),
            num_rows=len(out),
            is_light=True,
        )
        return out

    def rms_norm_heads(self, x: Tensor, weights: Tensor, eps: float) -> None:
        if x.shape[2] % LANES:
            return super().rms_norm_heads(x, weights, eps)
        return self._run(
            pointwise.rms_norm_heads,
            x.numpy(),
            weights.numpy(),
            eps,
            num_rows=len(x),
            is_light=True,
        )

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        if len(weight) % LANES:
            return super().layer_norm(x, weight, bias, eps)
        rows = x.contiguous().view(-1, len(weight))
        out = _empty(*x.shape)
        self._run(
            pointwise.layer_norm,
            rows.numpy(),
            weight.numpy(),
            bias.numpy(),
            eps,
            out.view(-1).numpy(),
            num_rows=len(rows),
        )
        return out

    def gelu(self, x: Tensor) -> Tensor:
        if x.numel() % LANES or not x.is_contiguous():
            return super().gelu(x)
        self._run(pointwise.gelu, x.view(-1).numpy(), num_rows=x.numel() // x.shape[-1])
        return x

    def act_and_mul(self, gate_and_up: Tensor, activation: Activation) -> Tensor:
        num_tokens, width = gate_and_up.shape
        if width % (2 * LANES):
            return super().act_and_mul(gate_and_up, activation)
        out = _empty(num_tokens, width // 2)
        is_silu = activation == "silu"
        self._run(
            pointwise.act_and_mul,
            gate_and_up.numpy(),
            is_silu,
            out.numpy(),
            num_rows=num_tokens,
            is_light=True,
        )
        return out

    def apply_gates(self, x: Tensor, gates: Tensor, gating: Gating) -> None:
        if x.shape[1] % LANES:
            return super().apply_gates(x, gates, gating)
        is_silu = gating == "silu"
        is_gelu = gating == "gelu_tanh"
        return self._run(pointwise.apply_gates, x.numpy(), gates.numpy(), is_silu, is_gelu)

    def add_and_scale(self, residual: Tensor, hidden_states: Tensor, scale: float) -> None:
        if residual.shape[1] % LANES:
            return super().add_and_scale(residual, hidden_states, scale)
        return self._run(pointwise.add_and_scale, residual.numpy(), hidden_states.numpy(), scale)

    def soft_cap(self, logits: Tensor, cap: float) -> Tensor:
        if logits.shape[1] % LANES:
            return super().soft_cap(logits, cap)
        self._run(pointwise.soft_cap, logits.numpy(), cap)
        return logits

    def route(self, logits: Tensor, scales: Tensor, top_k: int) -> Routing:
        weights = _empty(len(logits), top_k)
        order = torch.empty(len(logits) * top_k, dtype=torch.int64)
        offsets = torch.empty(len(scales) + 1, dtype=torch.int64)
        self._run(
            moe.route,
            logits.numpy(),
            scales.numpy(),
            weights.numpy(),
            order.numpy(),
            offsets.numpy(),
        )
        return Routing(weights, order, offsets)

    def grouped_linear(self, weights: Sequence[Weight]) -> GroupedLinear:
        return self._pack(weights, None)

    def combine_experts(
        self, outputs: Tensor, routing: Routing, shared: tuple[Tensor, Tensor] | None = None
    ) -> Tensor:
        out = _empty(len(routing.weights), outputs.shape[1])
        shared_outputs = shared_gates = _NOTHING_TO_ADD
        if shared:
            shared_outputs = shared[0].numpy()
            shared_gates = shared[1].numpy()
        self._run(
            moe.combine,
            outputs.numpy(),
            routing.weights.numpy(),
            shared_outputs,
            shared_gates,
            out.numpy(),
        )
        return out

    def allocate_kv_cache(self, spec: AttentionSpec, num_blocks: int) -> KVCache:
        dtype = storage_of(self.kv_cache_dtype)
        num_strips = -(-spec.head_dim // LANES)
        return KVCache(
            keys=torch.empty(spec.num_kv_heads, num_blocks, spec.head_dim, LANES, dtype=dtype),
            values=torch.empty(
                spec.num_kv_heads, num_strips, num_blocks, LANES, LANES, dtype=dtype
            ),
        )

    def rotate_and_cache(
        self,
        qkv: Tensor,
        cos: Tensor,
        sin: Tensor,
        cache: KVCache,
        slot_mapping: Tensor,
        kv_scales: KVScales = UNSCALED,
    ) -> Tensor:
        keys = cache.keys.numpy()
        values = cache.values.numpy()
        num_tokens, num_heads, head_dim = qkv.shape
        queries = _empty(num_tokens, num_heads - 2 * len(keys), head_dim)
        self._run(
            attention.rotate_and_cache,
            qkv.numpy(),
            cos.numpy(),
            sin.numpy(),
            keys,
            values,
            kv_scales.keys,
            kv_scales.values,
            slot_mapping.numpy(),
            queries.numpy(),
            num_rows=num_tokens,
            is_light=True,
        )
        return queries

    def rotate(self, x: Tensor, cos: Tensor, sin: Tensor, num_heads: int) -> None:
        self._run(
            attention.rotate,
            x.numpy(),
            cos.numpy(),
            sin.numpy(),
            num_heads,
            num_rows=len(x),
            is_light=True,
        )

    def paged_attention(
        self,
        queries: Tensor,
        cache: KVCache,
        metadata: AttentionMetadata,
        scale: float,
        kv_scales: KVScales = UNSCALED,
    ) -> Tensor:
        out = torch.empty_like(queries)
        num_parts = self._count_key_parts(metadata, len(queries), num_kv_heads=len(cache.keys))
        parts = out[None] if num_parts == 1 else _empty(num_parts, *out.shape)
        log_totals = np.empty(parts.shape[:3], np.float32)
        self._run(
            attention.paged_attention,
            queries.numpy(),
            cache.keys.numpy(),
            cache.values.numpy(),
            metadata.key_starts.numpy(),
            metadata.key_ends.numpy(),
            metadata.queries.start_loc.numpy(),
            metadata.block_tables.numpy(),
            scale * kv_scales.keys,
            kv_scales.values,
            parts.numpy(),
            log_totals,
            num_rows=len(queries),
        )
        if num_parts > 1:
            self._run(attention.join_parts, parts.numpy(), log_totals, out.numpy())
        return out.flatten(1)

    def encoder_attention(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        query_segments: Segments,
        key_segments: Segments,
        scale: float,
    ) -> Tensor:
        product = self.tuner.choose_for_attention(head_dim=keys.shape[2])
        return encoder_attention.run(
            self._run, product, queries, keys, values, query_segments, key_segments, scale
        )

    def causal_conv1d(
        self, x: Tensor, conv_weight: Tensor, conv_state: Tensor, metadata: AttentionMetadata
    ) -> Tensor:
        if x.shape[1] % LANES:
            return super().causal_conv1d(x, conv_weight, conv_state, metadata)
        assert metadata.state_indices is not None
        out = torch.empty_like(x)
        self._run(
            delta.causal_conv1d,
            x.numpy(),
            conv_weight.numpy(),
            conv_state.numpy(),
            metadata.queries.start_loc.numpy(),
            metadata.state_indices.numpy(),
            out.numpy(),
        )
        return out

    def gated_delta_rule(
        self,
        qkv: Tensor,
        gates: Tensor,
        rates: Tensor,
        recurrent_state: Tensor,
        metadata: AttentionMetadata,
    ) -> Tensor:
        _, num_heads, _, value_dim = recurrent_state.shape
        if value_dim % LANES:
            return super().gated_delta_rule(qkv, gates, rates, recurrent_state, metadata)
        assert metadata.state_indices is not None
        out = torch.zeros(len(qkv), num_heads, value_dim, dtype=torch.float32)
        self._run(
            delta.gated_delta_rule,
            qkv.numpy(),
            gates.numpy(),
            rates.numpy(),
            recurrent_state.numpy(),
            metadata.queries.start_loc.numpy(),
            metadata.state_indices.numpy(),
            out.numpy(),
            num_rows=len(qkv),
        )
        return out

    def find_largest(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        # NumPy reduces a row many times faster than torch, which wakes its threads for it.
        rows = logits.numpy()
        indices = rows.argmax(-1)
        largest = rows[np.arange(len(rows)), indices]
        return torch.from_numpy(largest), torch.from_numpy(indices)

    def apply_token_bitmask(self, logits: Tensor, rows: Tensor, bitmask: Tensor) -> None:
        bits = np.unpackbits(~bitmask.numpy(), axis=1, count=logits.shape[1], bitorder="little")
        forbidden = torch.from_numpy(bits.view(np.bool_))
        for row, mask in zip(rows.tolist(), forbidden, strict=True):
            logits[row].masked_fill_(mask, -inf)

    def _pack(
        self, weights: Sequence[Weight], bias: Tensor | None, applies_gelu: bool = False
    ) -> PackedLinear:
        placed = None if bias is None else self.place(bias)
        linear = PackedLinear(weights, placed, self.dtype, self._run, applies_gelu)
        linear.choice = self.tuner.choose_for_linear(linear, weights)
        return linear

    def _count_key_parts(
        self, metadata: AttentionMetadata, num_rows: int, num_kv_heads: int
    ) -> int:
        """Returns how many parts attention splits each sequence's keys into.

        One decode request has too few heads to occupy the threads. A few rows are split alike, so
        that a draft token's logits are those of a lone step.
        """
        threads = self._num_threads
        if metadata.queries.max_length != 1 or num_rows > FEW_ROWS or num_kv_heads >= 4 * threads:
            return 1
        return min(_MAX_KEY_PARTS, threads // gcd(threads, num_kv_heads))
