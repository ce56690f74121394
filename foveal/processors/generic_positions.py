"""Asks a model with M-RoPE for a prompt's positions. That needs no weights."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import transformers

from foveal.protocol.prompt import Indices, PreparedImage

_PER_TOKEN = ("input_ids", "mm_token_type_ids", "attention_mask")


class RopeIndex:
    """Calls the model's own `get_rope_index`, on a model that has no weights."""

    def __init__(
        self, get_rope_index: Callable[..., Any], processor: transformers.ProcessorMixin
    ) -> None:
        self._get_rope_index = get_rope_index
        self._processor = processor
        self._accepted = inspect.signature(get_rope_index).parameters.keys()

    @classmethod
    def find(
        cls, hf_config: transformers.PreTrainedConfig, processor: transformers.ProcessorMixin
    ) -> "RopeIndex | None":
        """Returns None for a model whose positions are its tokens' indices."""
        with torch.device("meta"):
            model = transformers.AutoModelForImageTextToText.from_config(hf_config)
        for owner in (model, model.base_model):
            if hasattr(owner, "get_rope_index"):
                return cls(owner.get_rope_index, processor)
        return None

    def __call__(self, token_ids: list[int], images: Sequence[PreparedImage]) -> Indices:
        """Returns [axes, tokens]. The images' sizes are joined, as its processor joins them."""
        tiles = [tile.inputs for image in images for tile in image.tiles]
        arguments = {
            name: torch.from_numpy(np.concatenate([inputs[name] for inputs in tiles]))
            for name in self._accepted & (tiles[0].keys() - _PER_TOKEN)
        }
        if "mm_token_type_ids" in self._accepted:
            kinds = self._processor.create_mm_token_type_ids([token_ids])
            arguments["mm_token_type_ids"] = torch.tensor(kinds)
        positions, _ = self._get_rope_index(input_ids=torch.tensor([token_ids]), **arguments)
        return positions[:, 0].long().numpy()  # type: ignore[no-any-return]
