"""The number formats that a model runs in."""

from dataclasses import dataclass

import torch

from foveal.config.quantization import Scheme

# How far two ways of computing one answer may differ, as a fraction of the logits' spread.
_TOLERANCES = {
    torch.float32: 1e-3,
    torch.float16: 3e-2,
    torch.bfloat16: 0.15,
    torch.float8_e4m3fn: 0.3,
}


@dataclass(frozen=True)
class Precision:
    """The types of a model's weights, cache and encoder, which are chosen independently.

    `foveal.engine.runner.platform` takes them from the settings.
    """

    dtype: torch.dtype  # of dense weights, and of activations on a GPU
    schemes: tuple[Scheme, ...] = ()  # of the packed weights
    kv_cache_dtype: torch.dtype | None = None  # None: `dtype`
    encoder_dtype: torch.dtype | None = None  # a wider one, if the vision encoder would overflow
    is_approximate: bool = False  # the weights are rounded at load, so activations may be too
    cpu_products: str = "auto"  # as the setting

    @property
    def tolerance(self) -> float:
        rounded = torch.bfloat16 if self.is_approximate else self.dtype
        dtypes = [self.dtype, self.kv_cache_dtype or self.dtype, rounded]
        return max(_TOLERANCES[dtype] for dtype in dtypes)
