"""The CUDA backend. Plain products with dense weights use torch's own kernels."""

from collections.abc import Sequence

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from foveal.config.cache import BLOCK_SIZE
from foveal.config.model import Activation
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
from foveal.kernels.triton import attention, delta, moe, pointwise
from foveal.kernels.triton.linear import PackedLinear, as_bytes
from foveal.kernels.triton.tiling import Gpu, Tiling, padded
from foveal.kernels.weights import Dense, Weight

_MAX_SPLITS = 32
_GATE_COLUMNS = 1024
_CONVOLVED_COLUMNS = 64
_STATE_COLUMNS = 16
_SORTED_ROWS = 1024
_WINDOW_ROWS = 64  # the most patches in a window of Qwen2.5-VL's encoder
_ANY_LENGTH = 2**31


class TritonKernels(Kernels):
    """Launches Triton kernels. It reads no tensor back, and compiles nothing after start-up."""

    name = "triton"
    is_asynchronous = True

    def __init__(
        self,
        device: torch.device,
        dtype: torch.dtype,
        kv_cache_dtype: torch.dtype | None = None,
        is_approximate: bool = False,
    ) -> None:
        super().__init__(device, dtype, kv_cache_dtype, is_approximate)
        on_gpu = device.type == "cuda"
        self._tiling = Tiling(Gpu.of(device), dtype)
        if not on_gpu:  # the interpreter takes milliseconds for each token
            self.max_checked_context = 70
        # One memory pool for all graphs, as only one of them runs at a time.
        self._graph_pool = torch.cuda.graph_pool_handle() if on_gpu else None

    def fused_add_rms_norm(
        self, residual: Tensor, hidden_states: Tensor | None, weight: Tensor, eps: float
    ) -> Tensor:
        out = torch.empty_like(residual)
        num_tokens, width = residual.shape
        size = next_power_of_2(width)
        pointwise.fused_add_rms_norm[(num_tokens,)](
            residual,
            hidden_states,
            weight,
            out,
            eps,
            width,
            size,
            num_warps=8 if size > 2048 else 4,
        )
        return out

    def rms_norm_heads(self, x: Tensor, weights: Tensor, eps: float) -> None:
        num_tokens, num_heads, dim = x.shape
        pointwise.rms_norm_heads[num_tokens, len(weights)](
            x, weights, eps, num_heads, dim, next_power_of_2(dim), num_warps=1
        )

    def apply_gates(self, x: Tensor, gates: Tensor, gating: Gating) -> None:
        num_tokens, width = x.shape
        pointwise.apply_gates[num_tokens, cdiv(width, _GATE_COLUMNS)](
            x, gates, width, _GATE_COLUMNS, gating
        )

    def add_and_scale(self, residual: Tensor, hidden_states: Tensor, scale: float) -> None:
        num_tokens, width = residual.shape
        pointwise.add_and_scale[num_tokens, cdiv(width, _GATE_COLUMNS)](
            residual, hidden_states, scale, width, _GATE_COLUMNS
        )

    def route(self, logits: Tensor, scales: Tensor, top_k: int) -> Routing:
        num_tokens, num_experts = logits.shape
        choices = logits.new_empty(num_tokens * top_k, dtype=torch.int64)
        weights = scales.new_empty(num_tokens, top_k)
        order, offsets = torch.empty_like(choices), choices.new_empty(num_experts + 1)
        moe.choose_experts[(num_tokens,)](
            *(logits, scales, weights, choices, num_experts, padded(num_experts), top_k),
            num_warps=1,
        )
        moe.sort_rows[(num_experts + 1,)](choices, len(choices), order, offsets, _SORTED_ROWS)
        return Routing(weights, order, offsets)

    def linear(self, weight: Weight, bias: Tensor | None = None) -> Linear:
        if isinstance(weight, Dense):
            return super().linear(weight, bias)
        return PackedLinear([weight], bias, self, self._tiling)

    def grouped_linear(self, weights: Sequence[Weight]) -> GroupedLinear:
        return PackedLinear(weights, None, self, self._tiling)

    def combine_experts(
        self, outputs: Tensor, routing: Routing, shared: tuple[Tensor, Tensor] | None = None
    ) -> Tensor:
        (num_tokens, top_k), width = routing.weights.shape, outputs.shape[1]
        out = outputs.new_empty(num_tokens, width)
        moe.combine[num_tokens, cdiv(width, _GATE_COLUMNS)](
            *(outputs, routing.weights, *(shared or (None, None)), out),
            *(top_k, width, _GATE_COLUMNS),
        )
        return out

    def act_and_mul(self, gate_and_up: Tensor, activation: Activation) -> Tensor:
        num_tokens, width = gate_and_up.shape[0], gate_and_up.shape[1] // 2
        out = gate_and_up.new_empty(num_tokens, width)
        pointwise.act_and_mul[num_tokens, cdiv(width, _GATE_COLUMNS)](
            gate_and_up, out, width, _GATE_COLUMNS, activation
        )
        return out

    def rotate_and_cache(
        self,
        qkv: Tensor,
        cos: Tensor,
        sin: Tensor,
        cache: KVCache,
        slot_mapping: Tensor,
        kv_scales: KVScales = UNSCALED,
    ) -> Tensor:
        num_tokens, num_kv_heads, head_dim = len(qkv), *cache.keys.shape[1:]
        num_heads = qkv.shape[1] - 2 * num_kv_heads
        queries = qkv.new_empty(num_tokens, num_heads, head_dim)
        pointwise.rotate_and_cache[num_tokens, num_kv_heads](
            *(qkv, cos, sin, slot_mapping, queries, *map(as_bytes, cache), *kv_scales),
            KV_HEADS=num_kv_heads,
            GROUP=num_heads // num_kv_heads,
            DIM=head_dim,
            PAIRS=cos.shape[1],
            PADDED_ROWS=next_power_of_2(num_heads // num_kv_heads + 1),
            PADDED_DIM=next_power_of_2(head_dim),
        )
        return queries

    def rotate(self, queries: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        out, (num_tokens, num_heads, dim) = torch.empty_like(queries), queries.shape
        pointwise.rotate[(num_tokens,)](
            *(queries, cos, sin, out, num_heads, dim, cos.shape[1]),
            *(next_power_of_2(num_heads), next_power_of_2(dim)),
        )
        return out

    def paged_attention(
        self,
        queries: Tensor,
        cache: KVCache,
        metadata: AttentionMetadata,
        scale: float,
        kv_scales: KVScales = UNSCALED,
    ) -> Tensor:
        (num_heads, head_dim), num_kv_heads = queries.shape[1:], cache.keys.shape[1]
        group, segments, out = (
            num_heads // num_kv_heads,
            metadata.queries,
            torch.empty_like(queries),
        )
        inputs = (
            *(queries, *map(as_bytes, cache), metadata.key_starts, metadata.key_ends),
            *(segments.start_loc, metadata.block_tables, metadata.block_tables.shape[1]),
            *(scale * kv_scales.keys, kv_scales.values),
        )
        sizes = {"KV_HEADS": num_kv_heads, "GROUP": group, "PAGE": BLOCK_SIZE}
        if num_seqs := segments.decode_span:
            # A few long contexts would leave most of the GPU idle, so each is split along its keys.
            splits = self._tiling.count_splits(num_seqs * num_kv_heads, _MAX_SPLITS)
            partial = queries.new_empty(num_seqs, num_heads, splits, head_dim, dtype=torch.float32)
            log_totals = partial.new_empty(partial.shape[:3])
            options = self._tiling.decode_attention(head_dim, group)
            attention.decode[num_seqs, num_kv_heads, splits](
                *inputs, partial, log_totals, **sizes, **options
            )
            attention.join_splits[num_seqs, num_heads](
                *(partial, log_totals, segments.start_loc, out, splits),
                *(head_dim, padded(head_dim), _MAX_SPLITS),
            )
        if segments.max_length > 1:
            options = self._tiling.prefill_attention(head_dim, is_fp8=cache.keys.itemsize == 1)
            blocks = segments.blocks(options["ROWS"], rows_per_token=group, min_length=2)
            attention.prefill[len(blocks), num_kv_heads](*inputs, blocks, out, **sizes, **options)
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
        is_windowed = query_segments.max_length <= _WINDOW_ROWS
        if not (is_windowed or self._tiling.has_tensor_cores):  # torch's kernel has a T4's
            arguments = queries, keys, values, query_segments, key_segments, scale
            return super().encoder_attention(*arguments)
        (num_heads, head_dim), out = queries.shape[1:], queries.new_empty(queries.shape)
        qkv = [x if x[0].is_contiguous() else x.contiguous() for x in (queries, keys, values)]
        options = self._tiling.prefill_attention(head_dim, _WINDOW_ROWS if is_windowed else 128)
        blocks = query_segments.blocks(options["ROWS"])
        attention.encoder[len(blocks), num_heads](
            *(*qkv, *(x.stride(0) for x in qkv), query_segments.start_loc, key_segments.start_loc),
            *(scale, blocks, out),
            **options,
        )
        return out

    def causal_conv1d(
        self, x: Tensor, conv_weight: Tensor, conv_state: Tensor, metadata: AttentionMetadata
    ) -> Tensor:
        out, (num_kept, width) = torch.empty_like(x), conv_state.shape[1:]
        blocks = metadata.queries.blocks(padded(num_kept))
        delta.causal_conv1d[len(blocks), cdiv(width, _CONVOLVED_COLUMNS)](
            *(x, conv_weight, conv_state, metadata.queries.start_loc, metadata.state_indices),
            *(blocks, out, width, num_kept, padded(num_kept), _CONVOLVED_COLUMNS),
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
        (num_heads, key_dim, value_dim), segments = recurrent_state.shape[1:], metadata.queries
        out = qkv.new_empty(len(qkv), num_heads, value_dim)
        inputs = qkv, gates, rates, segments.start_loc
        outputs = recurrent_state, metadata.state_indices, out
        sizes = {
            "KEY_HEADS": (qkv.shape[1] - num_heads * value_dim) // (2 * key_dim),
            "HEADS": num_heads,
            "KEY_DIM": key_dim,
            "VALUE_DIM": value_dim,
            "PADDED_KEY_DIM": padded(key_dim),
        }
        if segments.decode_span:
            delta.decode[segments.decode_span, num_heads, cdiv(value_dim, _STATE_COLUMNS)](
                *inputs, *outputs, **sizes, COLUMNS=_STATE_COLUMNS, num_warps=1
            )
        if segments.max_length > 1:
            options = sizes | self._tiling.delta_chunks()
            chunk_size = 2 ** options["LEVELS"]
            chunks = segments.blocks(chunk_size, min_length=2)
            solved = qkv.new_empty(len(qkv), num_heads, 2, chunk_size)
            delta.prepare_chunks[len(chunks), num_heads](*inputs, chunks, solved, **options)
            sequences = segments.blocks(_ANY_LENGTH, min_length=2)
            columns = self._tiling.delta_columns
            delta.prefill[len(sequences), num_heads, cdiv(value_dim, columns)](
                *inputs, *outputs, sequences, solved, **options, COLUMNS=columns
            )
        return out

    def graph_sizes(self, max_num_seqs: int) -> list[int]:
        small = [size for size in (1, 2, 4, 8) if size < max_num_seqs]
        return [*small, *range(16, max_num_seqs, 16), max_num_seqs]

    def capture(self, step: Step) -> Step:
        if self.device.type != "cuda":  # the interpreter
            return step
        step()  # compiling, and allocating cuBLAS's workspace, cannot be captured
        graph = torch.cuda.CUDAGraph()
        # NCCL's own thread goes on calling CUDA, which would spoil a capture of the usual kind.
        with torch.cuda.graph(graph, self._graph_pool, capture_error_mode="thread_local"):
            output = step()

        def replay() -> Tensor:
            graph.replay()
            return output

        return replay
