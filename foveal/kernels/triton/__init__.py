"""The CUDA backend. Matrix products and the encoder's attention use torch's own kernels."""

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from foveal.config.cache import BLOCK_SIZE
from foveal.config.model import Activation
from foveal.kernels.reference import AttentionMetadata, Gating, Kernels, KVCache, Step
from foveal.kernels.triton import attention, delta, pointwise

_MAX_SPLITS = 32
_GATE_COLUMNS = 1024
_CONVOLVED_COLUMNS = 64
_STATE_COLUMNS = 16


class TritonKernels(Kernels):
    """Launches Triton kernels. It reads no tensor back, and compiles nothing after start-up."""

    name = "triton"

    def __init__(
        self, device: torch.device, dtype: torch.dtype, kv_cache_dtype: torch.dtype | None = None
    ) -> None:
        super().__init__(device, dtype, kv_cache_dtype)
        on_gpu = device.type == "cuda"
        cores = torch.cuda.get_device_properties(device).multi_processor_count if on_gpu else 4
        self._enough_programs = 4 * cores
        # One memory pool for all graphs, as only one of them runs at a time.
        self._graph_pool = torch.cuda.graph_pool_handle() if on_gpu else None

    def fused_add_rms_norm(
        self, residual: Tensor, hidden_states: Tensor | None, weight: Tensor, eps: float
    ) -> Tensor:
        out = torch.empty_like(residual)
        num_tokens, width = residual.shape
        padded = next_power_of_2(width)
        pointwise.fused_add_rms_norm[(num_tokens,)](
            residual,
            hidden_states,
            weight,
            out,
            eps,
            width,
            padded,
            num_warps=8 if padded > 2048 else 4,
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
            x, gates, width, _GATE_COLUMNS, gating == "silu"
        )

    def act_and_mul(self, gate_and_up: Tensor, activation: Activation) -> Tensor:
        num_tokens, width = gate_and_up.shape[0], gate_and_up.shape[1] // 2
        out = gate_and_up.new_empty(num_tokens, width)
        pointwise.act_and_mul[num_tokens, cdiv(width, _GATE_COLUMNS)](
            gate_and_up, out, width, _GATE_COLUMNS, activation == "silu"
        )
        return out

    def rotate_and_cache(
        self, qkv: Tensor, cos: Tensor, sin: Tensor, cache: KVCache, slot_mapping: Tensor
    ) -> Tensor:
        num_tokens, num_kv_heads, head_dim = len(qkv), *cache.keys.shape[1:]
        num_heads = qkv.shape[1] - 2 * num_kv_heads
        queries = qkv.new_empty(num_tokens, num_heads, head_dim)
        pointwise.rotate_and_cache[num_tokens, num_kv_heads](
            *(qkv, cos, sin, slot_mapping, queries, cache.keys, cache.values),
            KV_HEADS=num_kv_heads,
            GROUP=num_heads // num_kv_heads,
            DIM=head_dim,
            PAIRS=cos.shape[1],
            PADDED_ROWS=next_power_of_2(num_heads // num_kv_heads + 1),
            PADDED_DIM=next_power_of_2(head_dim),
        )
        return queries

    def paged_attention(
        self, queries: Tensor, cache: KVCache, metadata: AttentionMetadata, scale: float
    ) -> Tensor:
        num_seqs, table_width = metadata.block_tables.shape
        (num_heads, head_dim), num_kv_heads = queries.shape[1:], cache.keys.shape[1]
        group, padded_dim = num_heads // num_kv_heads, max(16, next_power_of_2(head_dim))
        # Wider heads get smaller blocks, to fit in registers. So does float32, which uses no tensor
        # cores.
        row_size = padded_dim * (4 if queries.dtype == torch.float32 else 1)
        out = torch.empty_like(queries)
        inputs = (
            *(queries, cache.keys, cache.values, metadata.key_starts, metadata.key_ends),
            *(metadata.query_start_loc, metadata.block_tables, table_width, scale),
        )
        sizes = {
            "KV_HEADS": num_kv_heads,
            "GROUP": group,
            "DIM": head_dim,
            "PADDED_DIM": padded_dim,
        }
        tiling = {"PAGE": BLOCK_SIZE, "KEYS": max(16, min(64, 8192 // row_size)), "num_stages": 2}

        # A few long contexts would leave most of the GPU idle, so each is split along its keys.
        splits = min(_MAX_SPLITS, cdiv(self._enough_programs, num_seqs * num_kv_heads))
        partial = queries.new_empty(num_seqs, num_heads, splits, head_dim, dtype=torch.float32)
        log_totals = partial.new_empty(partial.shape[:3])
        attention.decode[num_seqs, num_kv_heads, splits](
            *inputs, partial, log_totals, **sizes, **tiling, ROWS=max(16, next_power_of_2(group))
        )
        attention.join_splits[num_seqs, num_heads](
            partial,
            log_totals,
            metadata.query_start_loc,
            out,
            splits,
            head_dim,
            padded_dim,
            _MAX_SPLITS,
        )
        if metadata.max_query_len > 1:
            rows = max(16, min(128, 16384 // row_size))
            grid = (cdiv(metadata.max_query_len * group, rows), num_kv_heads, num_seqs)
            attention.prefill[grid](*inputs, out, **sizes, **tiling, ROWS=rows, num_warps=8)
        return out.flatten(1)

    def causal_conv1d(
        self, x: Tensor, conv_weight: Tensor, conv_state: Tensor, metadata: AttentionMetadata
    ) -> Tensor:
        out, (num_kept, width) = torch.empty_like(x), conv_state.shape[1:]
        delta.causal_conv1d[len(metadata.block_tables), cdiv(width, _CONVOLVED_COLUMNS)](
            *(x, conv_weight, conv_state, metadata.query_start_loc, metadata.state_indices, out),
            WIDTH=width,
            KEPT=num_kept,
            ROWS=max(16, next_power_of_2(num_kept)),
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
        out = qkv.new_empty(len(qkv), num_heads, value_dim)
        delta.gated_delta_rule[
            len(metadata.block_tables), num_heads, cdiv(value_dim, _STATE_COLUMNS)
        ](
            *(
                qkv,
                gates,
                rates,
                recurrent_state,
                metadata.query_start_loc,
                metadata.state_indices,
                out,
            ),
            KEY_HEADS=(qkv.shape[1] - num_heads * value_dim) // (2 * key_dim),
            HEADS=num_heads,
            KEY_DIM=key_dim,
            VALUE_DIM=value_dim,
            PADDED_KEY_DIM=next_power_of_2(key_dim),
            COLUMNS=_STATE_COLUMNS,
            num_warps=1,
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
        with torch.cuda.graph(graph, self._graph_pool):
            output = step()

        def replay() -> Tensor:
            graph.replay()
            return output

        return replay
