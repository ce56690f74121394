"""The number formats that a model runs in."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Precision:
    """Independent choices. `foveal.engine.runner.platform` makes them from the settings."""

    dtype: torch.dtype  # of dense weights, and of activations on a GPU
    quantization: str | None = None  # the format that linear weights are rounded to at load
    kv_cache_dtype: torch.dtype | None = None  # None: the activations' type
    encoder_dtype: torch.dtype | None = None  # a wider one, if the vision encoder would overflow
