"""A table of token embeddings."""

import torch
from torch import Tensor

from foveal.kernels.reference import Kernels


class Embedding:
    """Looks up tokens. In float32 the table keeps its stored type, and each row is widened."""

    def __init__(self, weight: Tensor, scale: float, kernels: Kernels) -> None:
        self.weight = weight.to(
            kernels.device, None if kernels.dtype == torch.float32 else kernels.dtype
        )
        self._dtype = kernels.activation_dtype
        self.scale = torch.tensor(scale, dtype=self._dtype).item()  # rounded, as in transformers

    def __call__(self, token_ids: Tensor) -> Tensor:
        embeds = self.weight.index_select(0, token_ids).to(self._dtype)
        return embeds if self.scale == 1 else embeds * self.scale
