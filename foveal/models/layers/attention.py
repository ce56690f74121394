"""The two ways in which a layer looks back: attention over KV blocks, and a recurrent state."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from foveal.config.model import ModelConfig
from foveal.kernels.reference import AttentionMetadata, Kernels, Linear


@dataclass(frozen=True)
class View:
    """What the layers of one kind need to know of a batch."""

    cos: Tensor
    sin: Tensor
    metadata: AttentionMetadata


def fuse(kernels: Kernels, *modules: Any) -> Linear:
    """Linear layers with the same input, as one product."""
    weight = torch.cat([m.weight for m in modules]) if modules[1:] else modules[0].weight
    bias = None if modules[0].bias is None else torch.cat([m.bias for m in modules])
    return kernels.linear(weight, bias)


def norm_weight(module: Any, shape: ModelConfig, kernels: Kernels) -> Tensor:
    return kernels.exact(module.weight) + shape.architecture.norm_offset


class Attention:
    def __init__(self, module: Any, shape: ModelConfig, kernels: Kernels, num_blocks: int) -> None:
        self.shape, self.kernels, self.scale = shape, kernels, float(module.scaling)
        weight, gate_weight = _regroup([getattr(module, f"{n}_proj").weight for n in "qkv"], shape)
        bias = gate_bias = None
        if module.q_proj.bias is not None:
            bias, gate_bias = _regroup([getattr(module, f"{n}_proj").bias for n in "qkv"], shape)
        self.qkv = kernels.linear(weight, bias)
        self.gates = None if gate_weight is None else kernels.linear(gate_weight, gate_bias)
        self.output = fuse(kernels, module.o_proj)
        self.head_norms = None
        if shape.architecture.use_qk_norm:
            q, k = (norm_weight(norm, shape, kernels) for norm in (module.q_norm, module.k_norm))
            self.head_norms = torch.stack([q] * shape.num_heads + [k] * shape.num_kv_heads)
        self.cache = kernels.allocate_cache(num_blocks, shape.num_kv_heads, shape.head_dim)

    def __call__(self, x: Tensor, view: View) -> Tensor:
        kernels, metadata = self.kernels, view.metadata
        qkv = self.qkv(x).view(x.shape[0], -1, self.shape.head_dim)
        if self.head_norms is not None:
            kernels.rms_norm_heads(qkv, self.head_norms, self.shape.rms_norm_eps)
        queries = kernels.rotate_and_cache(
            qkv, view.cos, view.sin, self.cache, metadata.slot_mapping
        )
        mixed = kernels.paged_attention(queries, self.cache, metadata, self.scale)
        if self.gates:
            kernels.apply_gates(mixed, self.gates(x), "sigmoid")
        return self.output(mixed)


def _regroup(projections: list[Tensor], shape: ModelConfig) -> tuple[Tensor, Tensor | None]:
    """The rows of q, k and v in the order that the kernels take, and those of the output gates."""
    q, k, v = projections
    gates = None
    if shape.architecture.attn_output_gate:
        halves = q.unflatten(0, (-1, 2, shape.head_dim))
        q, gates = halves[:, 0].flatten(0, 1), halves[:, 1].flatten(0, 1)
    if not shape.architecture.is_neox_style:
        # A score does not depend on the order of the dimensions, if queries and keys agree on it.
        turned = 2 * shape.num_rotary_pairs
        order = [*range(0, turned, 2), *range(1, turned, 2), *range(turned, shape.head_dim)]
        q, k = (rows.unflatten(0, (-1, shape.head_dim))[:, order].flatten(0, 1) for rows in (q, k))
    return torch.cat([q, k, v]), gates


class GatedDeltaNet:
    def __init__(self, module: Any, shape: ModelConfig, kernels: Kernels, num_states: int) -> None:
        assert shape.linear_attention
        self.shape, self.kernels = shape, kernels
        self.qkv = fuse(kernels, module.in_proj_qkv)
        self.step_gates = fuse(kernels, module.in_proj_b, module.in_proj_a)
        self.output_gates = fuse(kernels, module.in_proj_z)
        self.output = fuse(kernels, module.out_proj)
        self.taps = kernels.exact(module.conv1d.weight[:, 0].T).contiguous()
        self.rates = torch.stack([kernels.exact(module.A_log).exp(), kernels.exact(module.dt_bias)])
        self.head_norms = kernels.exact(module.norm.weight).repeat(
            shape.linear_attention.num_heads, 1
        )
        self.states = kernels.allocate_states(num_states, shape.linear_attention)

    def __call__(self, x: Tensor, view: View) -> Tensor:
        kernels, (recent, memory) = self.kernels, self.states
        qkv = kernels.causal_conv1d(self.qkv(x), self.taps, recent, view.metadata)
        found = kernels.gated_delta_rule(qkv, self.step_gates(x), self.rates, memory, view.metadata)
        kernels.rms_norm_heads(found, self.head_norms, self.shape.rms_norm_eps)
        kernels.apply_gates(found.flatten(1), self.output_gates(x), "silu")
        return self.output(found.flatten(1))
