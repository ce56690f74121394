"""Linear attention by the gated delta rule, which keeps a fixed-size state in place of keys."""

from typing import Any

import torch
from torch import Tensor

from foveal.config.model import ModelConfig
from foveal.models.interfaces import LayerCache
from foveal.models.layers.attention import LayerInputs
from foveal.models.layers.linear import LinearFactory


class GatedDeltaNet:
    def __init__(self, module: Any, config: ModelConfig, linears: LinearFactory) -> None:
        assert config.linear_attention
        self._kernels = linears.kernels
        self._eps = config.rms_norm_eps
        self._in_proj_qkv = linears.fuse(module.in_proj_qkv)
        self._in_proj_ba = linears.fuse(module.in_proj_b, module.in_proj_a)
        self._in_proj_z = linears.fuse(module.in_proj_z)
        self._out_proj = linears.fuse(module.out_proj)
        place = self._kernels.place_float32
        self._conv_weight = place(module.conv1d.weight[:, 0].T).contiguous()
        self._rates = torch.stack([place(module.A_log).exp(), place(module.dt_bias)])
        self._norm_weights = place(module.norm.weight).repeat(config.linear_attention.num_heads, 1)

    def __call__(self, x: Tensor, inputs: LayerInputs, cache: LayerCache) -> Tensor:
        kernels = self._kernels
        metadata = inputs.metadata
        conv_state, recurrent_state = cache
        qkv = kernels.causal_conv1d(self._in_proj_qkv(x), self._conv_weight, conv_state, metadata)
        gates = self._in_proj_ba(x)
        output = kernels.gated_delta_rule(qkv, gates, self._rates, recurrent_state, metadata)
        kernels.rms_norm_heads(output, self._norm_weights, self._eps)
        kernels.apply_gates(output.flatten(1), self._in_proj_z(x), "silu")
        return self._out_proj(output.flatten(1))
