"""RoPE's cosines and sines, computed by transformers' own module."""

import torch
from torch import Tensor, nn

from foveal.config.model import LayerType, ModelConfig
from foveal.models.interfaces import InputBatch


class RotaryEmbedding:
    """Computes RoPE's angles, for one `layer_type` if the kinds of layer differ in them."""

    def __init__(
        self, module: nn.Module, config: ModelConfig, layer_type: LayerType | None
    ) -> None:
        self._module = module
        self._max_positions = config.max_positions
        self._is_interleaved = config.architecture.interleaves_rope_table
        self._module_args = (layer_type,) if layer_type else ()
        self._table: Tensor | None = None  # [2, positions, pairs]

    def __call__(self, embeds: Tensor, batch: InputBatch) -> Tensor:
        """Returns [2, tokens, pairs] in the type of `embeds`. Positions on one axis are cached."""
        if len(batch.positions) > 1:
            return self._compute(embeds, batch.positions[:, None])
        if batch.max_position >= self._max_positions:  # a slow video has more positions than tokens
            return self._compute(embeds, batch.positions)
        if self._table is None or self._table.shape[1] <= batch.max_position:
            # The table stops at the model's own length, where dynamic RoPE changes its frequencies.
            length = min(2 * batch.max_position + 1, self._max_positions)
            self._table = self._compute(embeds, torch.arange(length, device=embeds.device)[None])
        return self._table.index_select(1, batch.positions[0])

    def _compute(self, embeds: Tensor, positions: Tensor) -> Tensor:
        cos_and_sin = torch.cat(self._module(embeds, positions, *self._module_args))
        # transformers has each angle twice.
        once = cos_and_sin[..., ::2] if self._is_interleaved else cos_and_sin.chunk(2, -1)[0]
        return once.contiguous()
