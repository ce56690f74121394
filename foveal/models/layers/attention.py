"""Self-attention over the paged KV cache."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from foveal.config.model import ModelConfig
from foveal.kernels.reference import AttentionMetadata, KVCache
from foveal.models.interfaces import LayerCache
from foveal.models.layers.linear import LinearFactory, Projection
from foveal.models.layers.norm import RMSNorm


class LayerInputs(NamedTuple):
    """What all the layers of one type share in a step."""

    cos: Tensor
    sin: Tensor
    metadata: AttentionMetadata


class Attention:
    def __init__(self, module: Any, config: ModelConfig, linears: LinearFactory) -> None:
        self._config, self._kernels, self._scale = config, linears.kernels, float(module.scaling)
        q, k, v = map(linears.read, (module.q_proj, module.k_proj, module.v_proj))
        self._gate_proj = None
        if config.architecture.attn_output_gate:
            q, gate = _split_off_gate(q, config)
            self._gate_proj = linears.build(gate)
        if not config.architecture.is_neox_style:
            q = _to_neox_order(q, config.num_heads, config)
            k = _to_neox_order(k, config.num_kv_heads, config)
        self._qkv_proj = linears.build(q, k, v)
        self._o_proj = linears.fuse(module.o_proj)
        self._qk_norm_weights = None
        if config.architecture.use_qk_norm:
            q_norm = RMSNorm(module.q_norm, config, self._kernels).weight
            k_norm = RMSNorm(module.k_norm, config, self._kernels).weight
            weights = [q_norm] * config.num_heads + [k_norm] * config.num_kv_heads
            self._qk_norm_weights = torch.stack(weights)

    def __call__(self, x: Tensor, inputs: LayerInputs, cache: LayerCache) -> Tensor:
        kernels, (cos, sin, metadata), kv_cache = self._kernels, inputs, KVCache(*cache)
        qkv = self._qkv_proj(x).view(len(x), -1, self._config.head_dim)
        if self._qk_norm_weights is not None:
            kernels.rms_norm_heads(qkv, self._qk_norm_weights, self._config.rms_norm_eps)
        queries = kernels.rotate_and_cache(qkv, cos, sin, kv_cache, metadata.slot_mapping)
        output = kernels.paged_attention(queries, kv_cache, metadata, self._scale)
        if self._gate_proj:
            kernels.apply_gates(output, self._gate_proj(x), "sigmoid")
        return self._o_proj(output)


def _split_off_gate(q_proj: Projection, config: ModelConfig) -> tuple[Projection, Projection]:
    """Separates the queries from the output gates, which follow them in each head."""
    outputs = torch.arange(2 * config.num_heads * config.head_dim).view(-1, 2, config.head_dim)
    return q_proj.select(outputs[:, 0].flatten()), q_proj.select(outputs[:, 1].flatten())


def _to_neox_order(projection: Projection, num_heads: int, config: ModelConfig) -> Projection:
    """Reorders each head so that RoPE's adjacent pairs become halves, which the kernels expect.

    Attention scores do not change, because queries and keys are reordered alike.
    """
    rotary_dim, head_dim = 2 * config.num_rotary_pairs, config.head_dim
    order = [*range(0, rotary_dim, 2), *range(1, rotary_dim, 2), *range(rotary_dim, head_dim)]
    outputs = torch.arange(num_heads * head_dim).view(-1, head_dim)
    return projection.select(outputs[:, order].flatten())
