"""The gated feed-forward layer."""

from typing import Any

from torch import Tensor

from foveal.config.model import ModelConfig
from foveal.models.layers.linear import LinearFactory


class MLP:
    def __init__(self, module: Any, config: ModelConfig, linears: LinearFactory) -> None:
        self._kernels = linears.kernels
        self._activation = config.activation
        if hasattr(module, "gate_up_proj"):
            gate_and_up = [module.gate_up_proj]
        else:
            gate_and_up = [module.gate_proj, module.up_proj]
        self._gate_up_proj, self._down_proj = linears.build_mlp(gate_and_up, module.down_proj)

    def __call__(self, x: Tensor) -> Tensor:
        return self._down_proj(self._kernels.act_and_mul(self._gate_up_proj(x), self._activation))
