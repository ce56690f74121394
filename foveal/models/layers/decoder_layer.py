"""One layer of the decoder: attention and then an MLP or experts, each between its norms."""

from typing import Any

from torch import Tensor

from foveal.config.model import LayerType, ModelConfig
from foveal.models.interfaces import AllReduce, LayerCache
from foveal.models.layers.attention import Attention, LayerInputs
from foveal.models.layers.gated_delta_net import GatedDeltaNet
from foveal.models.layers.linear import LinearFactory
from foveal.models.layers.mlp import MLP
from foveal.models.layers.moe import ParallelMoeBlock, SparseMoeBlock
from foveal.models.layers.norm import RMSNorm
from foveal.models.layers.per_layer_inputs import PerLayerInput


class DecoderLayer:
    def __init__(
        self,
        module: Any,
        layer_type: LayerType,
        config: ModelConfig,
        linears: LinearFactory,
        all_reduce: AllReduce,
    ) -> None:
        self.layer_type = layer_type
        self._all_reduce = all_reduce
        self._kernels = linears.kernels
        self._self_attn: Attention | GatedDeltaNet
        if layer_type == "linear_attention":
            self._self_attn = GatedDeltaNet(module.linear_attn, config, linears)
        else:
            self._self_attn = Attention(module.self_attn, config.for_layer(layer_type), linears)
        mlp = SparseMoeBlock if hasattr(module.mlp, "experts") else MLP
        self._mlp = mlp(module.mlp, config, linears)
        self._parallel_moe = None
        self._per_layer_input = None
        self._scale = None
        if hasattr(module, "experts"):
            self._parallel_moe = ParallelMoeBlock(module, config, linears, all_reduce)
        if config.per_layer_input_size:
            self._per_layer_input = PerLayerInput(module, config, linears)
        if config.architecture.scales_layer_outputs:
            self._scale = float(module.layer_scalar)

        def norm(name: str) -> RMSNorm:
            return RMSNorm(getattr(module, name).weight, config, linears.kernels)

        names = config.architecture.norms
        self._pre_attn_norm = norm(names.pre_attention)
        self._post_attn_norm = norm(names.post_attention) if names.post_attention else None
        self._pre_mlp_norm = norm(names.pre_mlp)
        self._post_mlp_norm = norm(names.post_mlp) if names.post_mlp else None

    def attend(
        self, residual: Tensor, hidden_states: Tensor | None, inputs: LayerInputs, cache: LayerCache
    ) -> Tensor:
        """Adds `hidden_states` to `residual` in place, and returns the attention's output."""
        return self._self_attn(self._pre_attn_norm(residual, hidden_states), inputs, cache)

    def write_cache(self, residual: Tensor, inputs: LayerInputs, cache: LayerCache) -> None:
        """Does only what later tokens need of this layer, when its output is not wanted."""
        assert isinstance(self._self_attn, Attention)
        self._self_attn.project(self._pre_attn_norm(residual), inputs, cache)

    def feed_forward(
        self, residual: Tensor, hidden_states: Tensor, layer_input: Tensor | None
    ) -> Tensor | None:
        """Does the rest, row by row. Returns what the next norm has still to add to `residual`."""
        hidden_states = self._all_reduce(hidden_states)
        if self._post_attn_norm:
            hidden_states = self._post_attn_norm(hidden_states)
        x = self._pre_mlp_norm(residual, hidden_states)
        hidden_states = self._all_reduce(self._mlp(x))
        if self._post_mlp_norm and self._parallel_moe:
            hidden_states = self._post_mlp_norm(*self._parallel_moe(residual, hidden_states))
        elif self._post_mlp_norm:
            hidden_states = self._post_mlp_norm(hidden_states)
        if self._per_layer_input and layer_input is not None:
            self._kernels.add_and_scale(residual, hidden_states, 1.0)
            hidden_states = self._per_layer_input(residual, layer_input)
        if self._scale is None:
            return hidden_states
        self._kernels.add_and_scale(residual, hidden_states, self._scale)
        return None
