"""Mixtures of experts, in Qwen's form and in Gemma's."""

from typing import Any

import torch
from torch import Tensor

from foveal.config.model import ModelConfig
from foveal.kernels.reference import Linear
from foveal.models.interfaces import AllReduce
from foveal.models.layers.linear import LinearFactory
from foveal.models.layers.mlp import MLP
from foveal.models.layers.norm import RMSNorm


class Experts:
    """Routes each token, and sums its experts' results. `scales` multiplies each one's weight."""

    def __init__(
        self,
        module: Any,
        router: Any,
        scales: Tensor,
        config: ModelConfig,
        linears: LinearFactory,
    ) -> None:
        assert config.experts
        self._kernels = linears.kernels
        self._activation = config.activation
        self._router = linears.exact.fuse(router)
        self._top_k = config.experts.top_k
        self._scales = self._kernels.place_float32(scales)
        self._gate_up_proj = linears.build_grouped(module, "gate_up_proj")
        self._down_proj = linears.build_grouped(module, "down_proj")

    def __call__(
        self, x: Tensor, router_input: Tensor, shared: tuple[Tensor, Tensor] | None = None
    ) -> Tensor:
        kernels = self._kernels
        routing = kernels.route(self._router(router_input), self._scales, self._top_k)
        inner = kernels.act_and_mul(self._gate_up_proj(x, routing), self._activation)
        return kernels.combine_experts(self._down_proj(inner, routing), routing, shared)


class SparseMoeBlock:
    """Qwen's experts, which replace the MLP. A shared expert takes every token, through a gate."""

    def __init__(self, module: Any, config: ModelConfig, linears: LinearFactory) -> None:
        scales = torch.ones(len(module.gate.weight))
        self._experts = Experts(module.experts, module.gate, scales, config, linears)
        self._shared: tuple[MLP, Linear] | None = None
        if hasattr(module, "shared_expert"):
            gate = linears.exact.fuse(module.shared_expert_gate)
            self._shared = MLP(module.shared_expert, config, linears), gate

    def __call__(self, x: Tensor) -> Tensor:
        if not self._shared:
            return self._experts(x, x)
        expert, gate = self._shared
        return self._experts(x, x, shared=(expert(x), gate(x)))


class ParallelMoeBlock:
    """Gemma's experts, which run beside the layer's MLP, with norms of their own."""

    def __init__(
        self, layer: Any, config: ModelConfig, linears: LinearFactory, all_reduce: AllReduce
    ) -> None:
        kernels = linears.kernels
        router = layer.router
        self._all_reduce = all_reduce
        self._experts = Experts(
            layer.experts, router.proj, router.per_expert_scale, config, linears
        )
        self._router_norm = RMSNorm(
            router.scale.float() * config.hidden_size**-0.5, config, kernels
        )
        self._pre_norm = RMSNorm(layer.pre_feedforward_layernorm_2.weight, config, kernels)
        self._post_norm = RMSNorm(layer.post_feedforward_layernorm_2.weight, config, kernels)
        self._post_mlp_norm = RMSNorm(layer.post_feedforward_layernorm_1.weight, config, kernels)

    def __call__(self, residual: Tensor, mlp_output: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the two branches' outputs, which the next norm adds."""
        output = self._experts(self._pre_norm(residual), self._router_norm(residual))
        return self._post_mlp_norm(mlp_output), self._post_norm(self._all_reduce(output))
