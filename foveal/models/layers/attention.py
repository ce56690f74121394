"""Self-attention over the paged KV cache."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from foveal.config.model import ModelConfig
from foveal.kernels.reference import UNSCALED, AttentionMetadata, Kernels, KVCache, KVScales
from foveal.models.interfaces import LayerCache
from foveal.models.layers.linear import LinearFactory, Projection
from foveal.models.layers.norm import RMSNorm


class LayerInputs(NamedTuple):
    """What all the layers of one type share in a step."""

    cos: Tensor
    sin: Tensor
    metadata: AttentionMetadata


def read_kv_scales(module: Any, kernels: Kernels) -> KVScales:
    """Returns the checkpoint's scales for an attention module, if its cache is of fp8."""
    is_scaled = kernels.kv_cache_dtype == torch.float8_e4m3fn
    return getattr(module, "foveal_kv_scales", UNSCALED) if is_scaled else UNSCALED


def share_kv_scales(owner: Any, borrower: Any) -> None:
    """Gives a layer that reads another's cache the scales that it was written with."""
    borrower.self_attn.foveal_kv_scales = getattr(owner.self_attn, "foveal_kv_scales", UNSCALED)


class Attention:
    """Attends over the paged cache. A layer without a `k_proj` reads an earlier layer's cache."""

    def __init__(self, module: Any, config: ModelConfig, linears: LinearFactory) -> None:
        architecture = config.architecture
        self._config = config
        self._kernels = linears.kernels
        self._scale = float(module.scaling)
        self._has_keys = hasattr(module, "k_proj")
        self._gate_proj = None
        q = linears.read(module.q_proj)
        if architecture.attn_output_gate:
            q, gate = _split_off_gate(q, config)
            self._gate_proj = linears.build(gate)
        projections = [_to_neox_order(q, config)]
        if self._has_keys:
            k = linears.read(module.k_proj)
            v = k if module.v_proj is None else linears.read(module.v_proj)
            projections += [_to_neox_order(k, config), v]
        self._qkv_proj = linears.build(*projections)
        self._o_proj = linears.fuse(module.o_proj)
        self._kv_scales = read_kv_scales(module, self._kernels)
        self._head_norms = self._read_head_norms(module) if architecture.use_qk_norm else None

    def __call__(self, x: Tensor, inputs: LayerInputs, cache: LayerCache) -> Tensor:
        kernels = self._kernels
        queries = self.project(x, inputs, cache)
        output = kernels.paged_attention(
            queries, KVCache(*cache), inputs.metadata, self._scale, self._kv_scales
        )
        if self._gate_proj:
            kernels.apply_gates(output, self._gate_proj(x), "sigmoid")
        return self._o_proj(output)

    def project(self, x: Tensor, inputs: LayerInputs, cache: LayerCache) -> Tensor:
        """Returns the queries, and writes any keys and values to the cache."""
        kernels = self._kernels
        cos, sin, metadata = inputs
        qkv = self._qkv_proj(x).view(len(x), -1, self._config.head_dim)
        if self._head_norms is not None:
            kernels.rms_norm_heads(qkv, self._head_norms, self._config.rms_norm_eps)
        if self._has_keys:
            return kernels.rotate_and_cache(
                qkv, cos, sin, KVCache(*cache), metadata.slot_mapping, self._kv_scales
            )
        kernels.rotate(qkv, cos, sin, self._config.num_heads)
        return qkv

    def _read_head_norms(self, module: Any) -> Tensor:
        """Returns a weight for each head of `qkv` that is normalised."""
        config = self._config
        weights = [RMSNorm(module.q_norm.weight, config, self._kernels).weight] * config.num_heads
        if self._has_keys:
            k_norm = RMSNorm(module.k_norm.weight, config, self._kernels).weight
            weights += [k_norm] * config.num_kv_heads
            if config.architecture.use_v_norm:
                weights += [torch.ones_like(k_norm)] * config.num_kv_heads
        return torch.stack(weights)


def _split_off_gate(q_proj: Projection, config: ModelConfig) -> tuple[Projection, Projection]:
    """Separates the queries from the output gates, which follow them in each head."""
    outputs = torch.arange(2 * config.num_heads * config.head_dim).view(-1, 2, config.head_dim)
    return q_proj.select(outputs[:, 0].flatten()), q_proj.select(outputs[:, 1].flatten())


def _to_neox_order(projection: Projection, config: ModelConfig) -> Projection:
    """Reorders each head so that RoPE's adjacent pairs become halves, which the kernels expect.

    Attention scores do not change, because queries and keys are reordered alike.
    """
    if config.architecture.is_neox_style:
        return projection
    rotary_dim = 2 * config.num_rotary_pairs
    head_dim = config.head_dim
    dims = torch.arange(head_dim)
    order = torch.cat([dims[0:rotary_dim:2], dims[1:rotary_dim:2], dims[rotary_dim:]])
    outputs = torch.arange(projection.weight.shape[0]).view(-1, head_dim)
    return projection.select(outputs[:, order].flatten())
