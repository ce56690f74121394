"""The CPU backend: float32 arithmetic on 16-bit weights, compiled by Numba for this CPU."""

from collections.abc import Callable
from functools import partial
from math import gcd, inf
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from foveal.config.cache import AttentionSpec
from foveal.config.model import Activation
from foveal.kernels.cpu import attention, delta, moe, pointwise
from foveal.kernels.cpu.graph import Graph
from foveal.kernels.cpu.linear import DenseExperts, DenseLinear, Int8Experts, Int8Linear, narrowest
from foveal.kernels.cpu.simd import LANES
from foveal.kernels.reference import (
    AttentionMetadata,
    Gating,
    GroupedLinear,
    Kernels,
    KVCache,
    Linear,
    Routing,
    Step,
)
from foveal.kernels.segments import Segments
from foveal.kernels.weights import Dense, Int8, Weight

_NOTHING_TO_ADD = np.empty((0, 0), np.float32)
_FEW_ROWS = 8
_TASKS_PER_THREAD = 16
# How each type of KV cache is stored. Numba has no float16, so the kernels get its bits.
_CACHE_STORAGE = {torch.float32: torch.float32, torch.float16: torch.uint16}


def _empty(*shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.float32)


def has_bfloat16() -> bool:
    return bool(torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported())


class CpuKernels(Kernels):
    """Computes in float32 whatever `dtype` is. Widths that are no multiple of 16 use torch."""

    name = "cpu"

    def __init__(
        self, device: torch.device, dtype: torch.dtype, kv_cache_dtype: torch.dtype | None = None
    ) -> None:
        super().__init__(device, dtype, kv_cache_dtype or torch.float32)
        self.activation_dtype = torch.float32
        # Starting Numba's pool resets the OpenMP thread count that it shares with torch.
        threads = torch.get_num_threads()
        self._num_threads = min(threads, numba.config.NUMBA_NUM_THREADS)
        numba.set_num_threads(self._num_threads)
        torch.set_num_threads(threads)
        self._graph: Graph | None = None  # the one being captured
        self._parts: list[Callable[[], object]] = []  # what a replay does before that graph

    def dense_itemsize(self, stored: torch.dtype) -> int:
        return min(stored.itemsize, self.dtype.itemsize)

    def linear(self, weight: Weight, bias: Tensor | None = None) -> Linear:
        bias = None if bias is None else self.place(bias)
        match weight:
            case Dense(values):
                return DenseLinear(self._narrow(values), bias, self._run)
            case Int8():
                return Int8Linear(weight, bias, self._run)

    def encoder_linear(self, weight: Weight, bias: Tensor | None = None) -> Linear:
        if self.dtype != torch.bfloat16 or not has_bfloat16():
            return self.linear(weight, bias)
        native = Kernels(self.device, self.dtype).linear(weight, bias)  # oneDNN's AMX or AVX-512
        return lambda x: native(x.bfloat16()).float()

    def dtype_warning(self) -> str | None:
        if self.dtype == torch.float32 or (self.dtype == torch.bfloat16 and has_bfloat16()):
            return None
        name = str(self.dtype).removeprefix("torch.")
        return (
            f"--dtype {name} only rounds the weights, as its arithmetic would be slower than "
            "float32 on this CPU; for speed use --quantization int8."
        )

    def fused_add_rms_norm(
        self, residual: Tensor, hidden_states: Tensor | None, weight: Tensor, eps: float
    ) -> Tensor:
        if residual.shape[1] % LANES:
            return super().fused_add_rms_norm(residual, hidden_states, weight, eps)
        out = torch.empty_like(residual)
        added = _NOTHING_TO_ADD if hidden_states is None else hidden_states.numpy()
        self._run(
            pointwise.fused_add_rms_norm, residual.numpy(), added, weight.numpy(), eps, out.numpy()
        )
        return out

    def rms_norm_heads(self, x: Tensor, weights: Tensor, eps: float) -> None:
        if x.shape[2] % LANES:
            return super().rms_norm_heads(x, weights, eps)
        return self._run(pointwise.rms_norm_heads, x.numpy(), weights.numpy(), eps)

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        if len(weight) % LANES:
            return super().layer_norm(x, weight, bias, eps)
        rows, out = x.contiguous().view(-1, len(weight)), _empty(*x.shape)
        arrays = rows.numpy(), weight.numpy(), bias.numpy()
        self._run(pointwise.layer_norm, *arrays, eps, out.view(-1).numpy(), num_rows=len(rows))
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
        self._run(pointwise.act_and_mul, gate_and_up.numpy(), activation == "silu", out.numpy())
        return out

    def apply_gates(self, x: Tensor, gates: Tensor, gating: Gating) -> None:
        if x.shape[1] % LANES:
            return super().apply_gates(x, gates, gating)
        kinds = gating == "silu", gating == "gelu_tanh"
        return self._run(pointwise.apply_gates, x.numpy(), gates.numpy(), *kinds)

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
        order, offsets = (
            torch.empty(n, dtype=torch.int64) for n in (len(logits) * top_k, len(scales) + 1)
        )
        routing = Routing(_empty(len(logits), top_k), order, offsets)
        self._run(moe.route, *(t.numpy() for t in (logits, scales, *routing)))
        return routing

    def grouped_linear(self, weight: Weight, num_experts: int) -> GroupedLinear:
        match weight:
            case Dense(values):
                return DenseExperts(self._narrow(values), num_experts, self._run)
            case Int8():
                return Int8Experts(weight, num_experts, self._run)

    def combine_experts(
        self, outputs: Tensor, routing: Routing, shared: tuple[Tensor, Tensor] | None = None
    ) -> Tensor:
        out = _empty(len(routing.weights), outputs.shape[1])
        added = [t.numpy() for t in shared] if shared else [_NOTHING_TO_ADD] * 2
        self._run(moe.combine, outputs.numpy(), routing.weights.numpy(), *added, out.numpy())
        return out

    def allocate_kv_cache(self, spec: AttentionSpec, num_blocks: int) -> KVCache:
        empty = partial(torch.empty, spec.num_kv_heads, dtype=_CACHE_STORAGE[self.kv_cache_dtype])
        values = empty(-(-spec.head_dim // LANES), num_blocks, LANES, LANES)
        return KVCache(empty(num_blocks, spec.head_dim, LANES), values)

    def rotate_and_cache(
        self, qkv: Tensor, cos: Tensor, sin: Tensor, cache: KVCache, slot_mapping: Tensor
    ) -> Tensor:
        keys, values = cache.keys.numpy(), cache.values.numpy()
        num_tokens, num_heads, head_dim = qkv.shape
        queries = _empty(num_tokens, num_heads - 2 * len(keys), head_dim)
        self._run(
            attention.rotate_and_cache,
            qkv.numpy(),
            cos.numpy(),
            sin.numpy(),
            keys,
            values,
            slot_mapping.numpy(),
            queries.numpy(),
        )
        return queries

    def rotate(self, queries: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        self._run(attention.rotate, queries.numpy(), cos.numpy(), sin.numpy())
        return queries

    def paged_attention(
        self, queries: Tensor, cache: KVCache, metadata: AttentionMetadata, scale: float
    ) -> Tensor:
        out = torch.empty_like(queries)
        # One decode request has too few heads to occupy the threads, so its keys are split too.
        num_items, threads = len(queries) * len(cache.keys), self._num_threads
        is_small = metadata.queries.max_length == 1 and num_items < 4 * threads
        num_parts = min(8, threads // gcd(threads, num_items)) if is_small else 1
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
            scale,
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
        """Lays the keys out as a paged cache, in which each segment is a sequence."""
        lengths = np.array(key_segments.lengths)
        counts = -(-lengths // LANES)
        first_blocks = counts.cumsum() - counts
        shifts = first_blocks * LANES - key_segments.start_loc.numpy()[:-1]
        slot_mapping = torch.from_numpy(np.arange(len(keys)) + shifts.repeat(lengths))
        cache = self.allocate_kv_cache(AttentionSpec(*keys.shape[1:]), int(counts.sum()))
        arrays = (t.contiguous().numpy() for t in (keys, values, *cache, slot_mapping))
        self._run(attention.fill_blocks, *arrays, num_rows=len(keys))
        tables = torch.from_numpy(first_blocks[:, None] + np.arange(counts.max()))
        ends = torch.from_numpy(lengths.repeat(query_segments.lengths))
        metadata = AttentionMetadata(slot_mapping, ends * 0, ends, query_segments, tables)
        return self.paged_attention(queries.contiguous(), cache, metadata, scale).view(
            queries.shape
        )

    def causal_conv1d(
        self, x: Tensor, conv_weight: Tensor, conv_state: Tensor, metadata: AttentionMetadata
    ) -> Tensor:
        if x.shape[1] % LANES:
            return super().causal_conv1d(x, conv_weight, conv_state, metadata)
        return self._recur(
            delta.causal_conv1d, [x, conv_weight, conv_state], metadata, torch.empty_like(x)
        )

    def gated_delta_rule(
        self,
        qkv: Tensor,
        gates: Tensor,
        rates: Tensor,
        recurrent_state: Tensor,
        metadata: AttentionMetadata,
    ) -> Tensor:
        if recurrent_state.shape[3] % LANES:
            return super().gated_delta_rule(qkv, gates, rates, recurrent_state, metadata)
        out = torch.zeros(
            len(qkv), recurrent_state.shape[1], recurrent_state.shape[3], dtype=torch.float32
        )
        return self._recur(
            delta.gated_delta_rule, [qkv, gates, rates, recurrent_state], metadata, out, len(qkv)
        )

    def find_largest(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        # NumPy reduces a row many times faster than torch, which wakes its threads for it.
        indices = (rows := logits.numpy()).argmax(-1)
        return torch.from_numpy(rows[np.arange(len(rows)), indices]), torch.from_numpy(indices)

    def apply_token_bitmask(self, logits: Tensor, rows: Tensor, bitmask: Tensor) -> None:
        forbidden = np.unpackbits(~bitmask.numpy(), 1, logits.shape[1], "little").view(np.bool_)
        for row, mask in zip(rows.tolist(), torch.from_numpy(forbidden), strict=True):
            logits[row].masked_fill_(mask, -inf)

    def graph_sizes(self, max_num_seqs: int) -> list[int]:
        # In larger batches the arithmetic outweighs the Python, and padding costs time.
        return [size for size in (1, 2, 3, 4, 6, 8) if size <= max_num_seqs]

    def capture(self, step: Step) -> Step:
        """Captures the compiled kernels' calls. A torch operation between them is not replayed."""
        self._graph, self._parts = Graph(self._num_threads), []
        try:
            output = step()
            parts = [*self._parts, self._graph.replay]
        finally:
            self._graph, self._parts = None, []

        def replay() -> Tensor:
            for part in parts:
                part()
            return output

        return replay

    def run_captured(self, work: Callable[[], object]) -> None:
        """Ends the graph here, and begins another after the work."""
        work()
        if self._graph:
            self._parts += [self._graph.replay, work]
            self._graph = Graph(self._num_threads)

    def _narrow(self, values: Tensor) -> Tensor:
        return narrowest(values) if self.dtype == torch.float32 else values.to(self.dtype)

    def _recur(
        self,
        function: Any,
        inputs: list[Tensor],
        metadata: AttentionMetadata,
        out: Tensor,
        num_rows: int = 0,
    ) -> Tensor:
        assert metadata.state_indices is not None
        arrays = (
            t.numpy() for t in (*inputs, metadata.queries.start_loc, metadata.state_indices, out)
        )
        self._run(function, *arrays, num_rows=num_rows)
        return out

    def _run(self, function: Any, *args: Any, num_rows: int = 0) -> None:
        """Runs a kernel, and adds it to any graph being captured. `num_rows` makes it parallel."""
        # A few rows are bound by memory, which is fastest with one long read for each thread.
        num_tasks = self._num_threads * (1 if num_rows <= _FEW_ROWS else _TASKS_PER_THREAD)
        if self._graph:
            self._graph.add(function, *args, num_tasks=num_tasks if num_rows else 1)
        if num_rows:
            alone = Graph(self._num_threads)
            alone.add(function, *args, num_tasks=num_tasks)
            alone.replay()
        else:
            function(*args)
