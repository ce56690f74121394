"""RMS norm, fused with the addition to the residual."""

from torch import Tensor

from foveal.config.model import ModelConfig
from foveal.kernels.reference import Kernels


class RMSNorm:
    def __init__(self, weight: Tensor, config: ModelConfig, kernels: Kernels) -> None:
        self.weight = kernels.place_float32(weight) + config.architecture.norm_offset
        self._kernels = kernels
        self._eps = config.rms_norm_eps

    def __call__(self, residual: Tensor, hidden_states: Tensor | None = None) -> Tensor:
        """Adds `hidden_states` to `residual` in place, and returns the norm of the sum."""
        return self._kernels.fused_add_rms_norm(residual, hidden_states, self.weight, self._eps)
