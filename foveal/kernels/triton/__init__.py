"""The CUDA backend. Plain products with dense weights use torch's own kernels."""

from collections.abc import Sequence

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from foveal.config.cache import BLOCK_SIZE
from foveal.config.model import Activation
from foveal.kernels.lora import AddLora, LoraWeights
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
from foveal.kernels.triton.linear import PackedExperts, PackedLinear
from foveal.kernels.triton.lora import TritonLora
from foveal.kernels.triton.tiling import Gpu, Tiling, padded
from foveal.kernels.weights import Dense, Weight

_GATE_COLUMNS = 1024
_CONVOLVED_COLUMNS = 64
_STATE_COLUMNS = 16
_SORTED_ROWS = 1024
_ROTATED_HEADS = 16
_WINDOW_ROWS = 64  # the most patches in a window of Qwen2.5-VL's encoder
_ANY_LENGTH = 2**31


def _with_contiguous_tokens(x: Tensor) -> Tensor:
    """Copies [tokens, heads, dim] unless its only gaps are between the tokens."""
    return x if x[0].is_contiguous() else x.contiguous()


def _for_stores(values: Tensor) -> Tensor:
    """Returns fp8 as bytes, which the kernels round to in the same way on every GPU."""
    return values.view(torch.uint8) if values.itemsize == 1 else values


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
            WIDTH=width,
            PADDED=size,
            num_warps=8 if size > 2048 else 4,
        )
        return out

    def rms_norm_heads(self, x: Tensor, weights: Tensor, eps: float) -> None:
        num_tokens, num_heads, dim = x.shape
        pointwise.rms_norm_heads[num_tokens, len(weights)](
            x, weights, eps, HEADS=num_heads, DIM=dim, PADDED=next_power_of_2(dim), num_warps=1
        )

    def apply_gates(self, x: Tensor, gates: Tensor, gating: Gating) -> None:
        num_tokens, width = x.shape
        pointwise.apply_gates[num_tokens, cdiv(width, _GATE_COLUMNS)](
            x, gates, WIDTH=width, COLUMNS=_GATE_COLUMNS, GATING=gating
        )

    def add_and_scale(self, residual: Tensor, hidden_states: Tensor, scale: float) -> None:
        num_tokens, width = residual.shape
        pointwise.add_and_scale[num_tokens, cdiv(width, _GATE_COLUMNS)](
            residual, hidden_states, scale, WIDTH=width, COLUMNS=_GATE_COLUMNS
        )

    def route(self, logits: Tensor, scales: Tensor, top_k: int) -> Routing:
        num_tokens, num_experts = logits.shape
        choices = logits.new_empty(num_tokens * top_k, dtype=torch.int64)
        weights = scales.new_empty(num_tokens, top_k)
        order = torch.empty_like(choices)
        offsets = choices.new_empty(num_experts + 1)
        moe.choose_experts[(num_tokens,)](
            logits,
            scales,
            weights,
            choices,
            EXPERTS=num_experts,
            PADDED_EXPERTS=padded(num_experts),
            TOP_K=top_k,
            num_warps=1,
        )
        moe.sort_rows[(num_experts + 1,)](choices, len(choices), order, offsets, ROWS=_SORTED_ROWS)
        return Routing(weights, order, offsets)

    def linear(self, weight: Weight, bias: Tensor | None = None) -> Linear:
        if isinstance(weight, Dense):
            return super().linear(weight, bias)
        return PackedLinear(weight, bias, self, self._tiling)

    def lora(self, weights: LoraWeights) -> AddLora:
        return TritonLora(weights, self._tiling)

    def grouped_linear(self, weights: Sequence[Weight]) -> GroupedLinear:
        return PackedExperts(weights, self, self._tiling)

    def combine_experts(
        self, outputs: Tensor, routing: Routing, shared: tuple[Tensor, Tensor] | None = None
    ) -> Tensor:
        num_tokens, top_k = routing.weights.shape
        width = outputs.shape[1]
        out = outputs.new_empty(num_tokens, width)
        moe.combine[num_tokens, cdiv(width, _GATE_COLUMNS)](
            outputs,
            routing.weights,
            shared=shared[0] if shared else None,
            gates=shared[1] if shared else None,
            out=out,
            TOP_K=top_k,
            WIDTH=width,
            COLUMNS=_GATE_COLUMNS,
        )
        return out

    def act_and_mul(self, gate_and_up: Tensor, activation: Activation) -> Tensor:
        num_tokens = gate_and_up.shape[0]
        width = gate_and_up.shape[1] // 2
        out = gate_and_up.new_empty(num_tokens, width)
        pointwise.act_and_mul[num_tokens, cdiv(width, _GATE_COLUMNS)](
            gate_and_up, out, WIDTH=width, COLUMNS=_GATE_COLUMNS, ACTIVATION=activation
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
        num_tokens = len(qkv)
        num_kv_heads, head_dim = cache.keys.shape[1:]
        num_heads = qkv.shape[1] - 2 * num_kv_heads
        queries = qkv.new_empty(num_tokens, num_heads, head_dim)
        pointwise.rotate_and_cache[num_tokens, num_kv_heads](
            qkv,
            cos,
            sin,
            slot_mapping,
            queries,
            _for_stores(cache.keys),
            _for_stores(cache.values),
            kv_scales.keys,
            kv_scales.values,
            KV_HEADS=num_kv_heads,
            GROUP=num_heads // num_kv_heads,
            DIM=head_dim,
            PAIRS=cos.shape[1],
            PADDED_ROWS=next_power_of_2(num_heads // num_kv_heads + 1),
            PADDED_DIM=next_power_of_2(head_dim),
        )
        return queries

    def rotate(self, x: Tensor, cos: Tensor, sin: Tensor, num_heads: int) -> None:
        num_pairs = cos.shape[1]
        pointwise.rotate[len(x), cdiv(num_heads, _ROTATED_HEADS)](
            x,
            cos,
            sin,
            num_heads,
            HEADS=x.shape[1],
            DIM=x.shape[2],
            PAIRS=num_pairs,
            PADDED_PAIRS=next_power_of_2(num_pairs),
            ROWS=_ROTATED_HEADS,
        )

    def paged_attention(
        self,
        queries: Tensor,
        cache: KVCache,
        metadata: AttentionMetadata,
        scale: float,
        kv_scales: KVScales = UNSCALED,
    ) -> Tensor:
        num_heads, head_dim = queries.shape[1:]
        num_kv_heads = cache.keys.shape[1]
        group = num_heads // num_kv_heads
        segments = metadata.queries
        out = torch.empty_like(queries)
        common = {
            "queries": queries,
            "keys": self._tiling.for_loads(cache.keys),
            "values": self._tiling.for_loads(cache.values),
            "key_starts": metadata.key_starts,
            "key_ends": metadata.key_ends,
            "query_start_loc": segments.start_loc,
            "block_tables": metadata.block_tables,
            "table_width": metadata.block_tables.shape[1],
            "scale": scale * kv_scales.keys,
            "value_scale": kv_scales.values,
            "KV_HEADS": num_kv_heads,
            "GROUP": group,
            "PAGE": BLOCK_SIZE,
        }
        num_seqs = segments.decode_span
        if num_seqs:
            # A long context would keep one multiprocessor busy alone, so its keys are in parts.
            num_parts = num_seqs + self._tiling.count_spare_parts(num_kv_heads)
            partial = queries.new_empty(num_parts, num_heads, head_dim, dtype=torch.float32)
            log_totals = partial.new_empty(num_parts, num_heads)
            part_spans = partial.new_empty(num_seqs, 2, dtype=torch.int32)
            attention.decode[num_parts, num_kv_heads](
                num_seqs=num_seqs,
                partial=partial,
                log_totals=log_totals,
                part_spans=part_spans,
                **common,
                **self._tiling.decode_attention(head_dim, group),
            )
            attention.join_parts[num_seqs, num_heads](
                partial,
                log_totals,
                part_spans,
                segments.start_loc,
                out,
                DIM=head_dim,
                PADDED_DIM=padded(head_dim),
            )
        if segments.max_length > 1:
            options = self._tiling.prefill_attention(head_dim, is_fp8=cache.keys.itemsize == 1)
            blocks = segments.blocks(options["ROWS"], rows_per_token=group, min_length=2)
            attention.prefill[len(blocks), num_kv_heads](
                blocks=blocks, out=out, **common, **options
            )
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
        # A lone small image takes the large ones' kernel, which the profile has compiled.
        is_windowed = len(query_segments.lengths) > 1 and query_segments.max_length <= _WINDOW_ROWS
        if not (is_windowed or self._tiling.has_tensor_cores):  # torch's kernel has a T4's
            return super().encoder_attention(
                queries, keys, values, query_segments, key_segments, scale
            )
        num_heads, head_dim = queries.shape[1:]
        out = queries.new_empty(queries.shape)
        q = _with_contiguous_tokens(queries)
        k = _with_contiguous_tokens(keys)
        v = _with_contiguous_tokens(values)
        options = self._tiling.encoder_attention(head_dim, _WINDOW_ROWS if is_windowed else 128)
        blocks = query_segments.blocks(options["ROWS"])
        attention.encoder[len(blocks), num_heads](
            q,
            k,
            v,
            q.stride(0),
            k.stride(0),
            v.stride(0),
            query_segments.start_loc,
            key_segments.start_loc,
            scale,
            blocks,
            out,
            **options,
        )
        return out

    def causal_conv1d(
        self, x: Tensor, conv_weight: Tensor, conv_state: Tensor, metadata: AttentionMetadata
    ) -> Tensor:
        out = torch.empty_like(x)
        num_kept, width = conv_state.shape[1:]
        blocks = metadata.queries.blocks(padded(num_kept))
        delta.causal_conv1d[len(blocks), cdiv(width, _CONVOLVED_COLUMNS)](
            x,
            conv_weight,
            conv_state,
            metadata.queries.start_loc,
            metadata.state_indices,
            blocks,
            out,
            WIDTH=width,
            KEPT=num_kept,
            ROWS=padded(num_kept),
            COLUMNS=_CONVOLVED_COLUMNS,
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
        num_heads, key_dim, value_dim = recurrent_state.shape[1:]
        segments = metadata.queries
        out = qkv.new_empty(len(qkv), num_heads, value_dim)
        common = {
            "qkv": qkv,
            "gates": gates,
            "rates": rates,
            "query_start_loc": segments.start_loc,
            "KEY_HEADS": (qkv.shape[1] - num_heads * value_dim) // (2 * key_dim),
            "HEADS": num_heads,
            "KEY_DIM": key_dim,
            "VALUE_DIM": value_dim,
            "PADDED_KEY_DIM": padded(key_dim),
        }
        if segments.decode_span:
            delta.decode[segments.decode_span, num_heads, cdiv(value_dim, _STATE_COLUMNS)](
                recurrent_state=recurrent_state,
                state_indices=metadata.state_indices,
                out=out,
                COLUMNS=_STATE_COLUMNS,
                num_warps=1,
                **common,
            )
        if segments.max_length > 1:
            options = self._tiling.delta_chunks()
            chunk_size = 2 ** options["LEVELS"]
            chunks = segments.blocks(chunk_size, min_length=2)
            solved = qkv.new_empty(len(qkv), num_heads, 2, chunk_size)
            delta.prepare_chunks[len(chunks), num_heads](
                blocks=chunks, solved=solved, **common, **options
            )
            sequences = segments.blocks(_ANY_LENGTH, min_length=2)
            columns = self._tiling.delta_columns
            delta.prefill[len(sequences), num_heads, cdiv(value_dim, columns)](
                recurrent_state=recurrent_state,
                state_indices=metadata.state_indices,
                out=out,
                sequences=sequences,
                solved=solved,
                COLUMNS=columns,
                **common,
                **options,
            )
        return out

    def graph_sizes(self, max_num_rows: int) -> list[int]:
        small = [size for size in (1, 2, 4, 8) if size < max_num_rows]
        return [*small, *range(16, max_num_rows, 16), max_num_rows]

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
