"""Splits the vision encoder's largest operations on a CPU, so that it can pause inside them.

One layer's attention over a 4-megapixel image takes seconds, and every other request would wait.
"""

import sys
from collections.abc import Callable

import torch
from torch import Tensor

from foveal.kernels.reference import Kernels

_FLOPS_PER_THREAD = 2**32  # about 70 ms
_ROW_MULTIPLE = 96  # so that the kernels' blocks of rows stay whole


class Splitter:
    def __init__(self, kernels: Kernels, pause: Callable[[], None]) -> None:
        self._kernels, self._pause = kernels, pause
        on_cpu = kernels.device.type == "cpu"
        self.max_flops = _FLOPS_PER_THREAD * torch.get_num_threads() if on_cpu else sys.maxsize

    def linear(self, linear: Callable[[Tensor], Tensor], width: int, x: Tensor) -> Tensor:
        """Applies a linear layer with `width` outputs to some rows of `x` at a time."""
        step = self._rows_at_once(2 * x.shape[-1] * width)
        if x.numel() // x.shape[-1] <= step:
            return linear(x)
        rows = x.reshape(-1, x.shape[-1])
        out = x.new_empty(len(rows), width)
        for start in range(0, len(rows), step):
            self._pause()
            out[start : start + step] = linear(rows[start : start + step])
        return out.view(*x.shape[:-1], width)

    def attention(self, queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
        """Computes `Kernels.encoder_attention` for one head and some queries at a time."""
        batch, length, num_heads, head_dim = queries.shape
        flops_per_row = 4 * batch * keys.shape[1] * head_dim
        self._pause()
        if flops_per_row * length * num_heads <= self.max_flops:
            return self._kernels.encoder_attention(queries, keys, values, scale)
        out, step = queries.new_empty(queries.shape), self._rows_at_once(flops_per_row)
        for head in range(num_heads):
            k, v = (x[:, :, head : head + 1].contiguous() for x in (keys, values))
            for start in range(0, length, step):
                part = slice(None), slice(start, start + step), slice(head, head + 1)
                out[part] = self._kernels.encoder_attention(queries[part], k, v, scale)
                self._pause()
        return out

    def _rows_at_once(self, flops_per_row: int) -> int:
        return max(1, self.max_flops // flops_per_row // _ROW_MULTIPLE) * _ROW_MULTIPLE
