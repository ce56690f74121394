"""Runs transformers' standard experts on the kernels. Routing and gating stay the model's."""

from typing import Any

import torch
from torch import Tensor, nn

from foveal.config.transformers_internals import apply_gate
from foveal.kernels.reference import Routing
from foveal.models.layers.linear import LinearFactory


def replace_experts(module: Any, linears: LinearFactory) -> None:
    kernels = linears.kernels
    num_experts = len(module.down_proj)
    gate_up = linears.build_grouped(module, "gate_up_proj")
    down = linears.build_grouped(module, "down_proj")

    def forward(hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        routing = Routing.of(top_k_index, top_k_weights, num_experts)
        inner = apply_gate(module, gate_up(hidden_states.contiguous(), routing))
        return kernels.combine_experts(down(inner.contiguous(), routing), routing)

    module.forward = forward
    for name in ("gate_up_proj", "down_proj"):
        setattr(module, name, nn.Parameter(kernels.place(torch.empty(0)), requires_grad=False))
