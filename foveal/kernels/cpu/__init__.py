"""The CPU backend, which Numba compiles for this CPU."""

from collections.abc import Callable, Sequence
from functools import partial
from math import gcd, inf
from typing import Any

import numba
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
from foveal.kernels.cpu.formats import LANES, storage_of
from foveal.kernels.cpu.graph import Graph
from foveal.kernels.cpu.linear import PackedLinear
from foveal.kernels.cpu.tile import WIDTH
from foveal.kernels.reference import (
    UNSCALED,
    AttentionMetadata,
    Gating,
    GroupedLinear,
    Kernels,
    KVCache,
    KVScales,
    Linear,
    Routing,
    Step,
)
from foveal.kernels.segments import Segments
from foveal.kernels.weights import Dense, Weight

_NOTHING_TO_ADD = np.empty((0, 0), np.float32)
_FEW_ROWS = 16
_TASKS_PER_THREAD = 16


def _empty(*shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.float32)


def has_bfloat16() -> bool:
    return target.has("avx512bf16")


class CpuKernels(Kernels):
    """Activations are float32, though a product may round them. Odd widths use torch."""

    name = "cpu"

    def __init__(
        self,
        device: torch.device,
        dtype: torch.dtype,
        kv_cache_dtype: torch.dtype | None = None,
        is_approximate: bool = False,
    ) -> None:
        super().__init__(device, dtype, kv_cache_dtype, is_approximate)
        self.activation_dtype = torch.float32
        self._uses_bfloat16 = has_bfloat16() and (dtype == torch.bfloat16 or is_approximate)
        # Starting Numba's pool resets the OpenMP thread count that it shares with torch.
        threads = torch.get_num_threads()
        self._num_threads = min(threads, numba.config.NUMBA_NUM_THREADS)
        numba.set_num_threads(self._num_threads)
        torch.set_num_threads(threads)
        self._graph: Graph | None = None  # the one being captured
        self._waiting: Graph | None = None  # calls that run with the next one
        self._parts: list[Callable[[], object]] = []  # what a replay does before that graph

    def dense_itemsize(self, stored: torch.dtype) -> int:
        return min(stored.itemsize, self.dtype.itemsize)

    def matrix_itemsize(self, stored: torch.dtype) -> float:
        held = stored if self.dtype == torch.float32 else self.dtype
        is_compressed = held == torch.bfloat16 and compression.is_supported()
        return compression.BYTES_PER_WEIGHT if is_compressed else self.dense_itemsize(stored)

    def linear(self, weight: Weight, bias: Tensor | None = None) -> Linear:
        return self._pack([weight], None if bias is None else self.place(bias))

    def encoder_linear(self, weight: Weight, bias: Tensor | None = None) -> Linear:
        if self.dtype == torch.bfloat16 and isinstance(weight, Dense) and target.has("amx-bf16"):
            native = Kernels(self.device, self.dtype).linear(weight, bias)  # oneDNN's
            return lambda x: native(x.bfloat16()).float()
        return self.linear(weight, bias)

    def faster_flags(self) -> list[str]:
        return ["--quantization int8", *["--dtype bfloat16"] * has_bfloat16()]

    def dtype_warning(self) -> str | None:
        if self.dtype == torch.float32 or (self.dtype == torch.bfloat16 and has_bfloat16()):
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
        added = _NOTHING_TO_ADD if hidden_states is None else hidden_states.numpy()
        arguments = residual.numpy(), added, weight.numpy(), eps, out.numpy()
        self._run(pointwise.fused_add_rms_norm, *arguments, num_rows=len(out), is_light=True)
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
        arguments = gate_and_up.numpy(), activation == "silu", out.numpy()
        self._run(pointwise.act_and_mul, *arguments, num_rows=num_tokens, is_light=True)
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

    def grouped_linear(self, weights: Sequence[Weight]) -> GroupedLinear:
        return self._pack(weights, None)

    def combine_experts(
        self, outputs: Tensor, routing: Routing, shared: tuple[Tensor, Tensor] | None = None
    ) -> Tensor:
        out = _empty(len(routing.weights), outputs.shape[1])
        added = [t.numpy() for t in shared] if shared else [_NOTHING_TO_ADD] * 2
        self._run(moe.combine, outputs.numpy(), routing.weights.numpy(), *added, out.numpy())
        return out

    def allocate_kv_cache(self, spec: AttentionSpec, num_blocks: int) -> KVCache:
        empty = partial(torch.empty, spec.num_kv_heads, dtype=storage_of(self.kv_cache_dtype))
        values = empty(-(-spec.head_dim // LANES), num_blocks, LANES, LANES)
        return KVCache(empty(num_blocks, spec.head_dim, LANES), values)

    def rotate_and_cache(
        self,
        qkv: Tensor,
        cos: Tensor,
        sin: Tensor,
        cache: KVCache,
        slot_mapping: Tensor,
        kv_scales: KVScales = UNSCALED,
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
            *kv_scales,
            slot_mapping.numpy(),
            queries.numpy(),
            num_rows=num_tokens,
            is_light=True,
        )
        return queries

    def rotate(self, queries: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        self._run(attention.rotate, queries.numpy(), cos.numpy(), sin.numpy())
        return queries

    def paged_attention(
        self,
        queries: Tensor,
        cache: KVCache,
        metadata: AttentionMetadata,
        scale: float,
        kv_scales: KVScales = UNSCALED,
    ) -> Tensor:
        out = torch.empty_like(queries)
        # One decode request has too few heads to occupy the threads, so its keys are split too. A
        # few rows are split alike, so that a draft token's logits are those of a lone step.
        num_items, threads = len(cache.keys), self._num_threads
        is_few = metadata.queries.max_length == 1 and len(queries) <= _FEW_ROWS
        is_small = is_few and num_items < 4 * threads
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
        (num_heads, dim), start_loc = keys.shape[1:], key_segments.start_loc.numpy()
        places = np.cumsum([0, *(length + length % 2 for length in key_segments.lengths)])
        dtype, out = np.int16 if self._uses_bfloat16 else np.float32, _empty(*queries.shape)
        laid_keys = np.empty((num_heads, places[-1], dim + dim % 2), dtype)
        # Rows that are a power of two apart would evict each other from the cache.
        laid_values = np.empty((num_heads, dim, places[-1] // 64 * 64 + 96), dtype)
        q, k, v = (x.contiguous().numpy() for x in (queries, keys, values))
        laid = laid_keys, laid_values
        where = start_loc, key_segments.blocks(WIDTH).numpy(), places
        self._run(encoder_attention.lay_out, k, v, *where, *laid, num_rows=len(k), with_next=True)
        self._run(
            encoder_attention.attend,
            *(q, query_segments.start_loc.numpy(), query_segments.blocks(WIDTH).numpy()),
            *(*laid, start_loc, places, scale, out.numpy()),
            num_rows=len(q),
        )
        return out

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

    def _pack(self, weights: Sequence[Weight], bias: Tensor | None) -> PackedLinear:
        is_dense = isinstance(weights[0], Dense)
        in_pairs = self._uses_bfloat16 and (self.dtype == torch.bfloat16 or not is_dense)
        return PackedLinear(weights, bias, self.dtype, in_pairs, self._run)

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

    def _run(
        self,
        function: Any,
        *args: Any,
        num_rows: int = 0,
        is_light: bool = False,
        with_next: bool = False,
    ) -> None:
        """Runs a kernel, and adds it to any graph being captured.

        `num_rows` is for a kernel that takes tasks. One that `is_light` shares out only many rows.
        One that may run `with_next` waits for that call, so that the threads are woken once.
        """
        num_tasks = self._num_threads * _TASKS_PER_THREAD
        if num_rows <= _FEW_ROWS:  # memory is fastest with one long read for each thread
            num_tasks = 1 if is_light or not num_rows else self._num_threads
        if self._graph:
            self._graph.add(function, *args, num_tasks=num_tasks)
        if num_tasks == 1 and not self._waiting:
            function(*args, *((0, 1) if num_rows or is_light else ()))
            return
        calls, self._waiting = self._waiting or Graph(self._num_threads), None
        calls.add(function, *args, num_tasks=num_tasks)
        if with_next:
            self._waiting = calls
        else:
            calls.replay()
