"""One step of transformers' decoder over the paged cache."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AttentionInterface

from foveal.config.model import UnsupportedError
from foveal.kernels.reference import AttentionMetadata, Kernels, KVCache
from foveal.models.generic.trace import DecoderTrace
from foveal.models.interfaces import LayerCache
from foveal.models.layers.attention import read_kv_scales

# No mask function has this name, so transformers builds no mask. The trace has read their rules.
PAGED_ATTENTION = "foveal_paged"


class Step:
    """Stands in for transformers' Cache while a step's sequences run end to end, as one row."""

    def __init__(
        self,
        trace: DecoderTrace,
        kernels: Kernels,
        token_indices: Tensor,
        metadata: AttentionMetadata,
        caches: Sequence[LayerCache],
    ) -> None:
        self._kernels = kernels
        self.metadata = metadata
        self._calls = zip(trace.attention, caches, strict=False)
        self.states = dict(zip(trace.recurrent, caches[len(trace.attention) :], strict=True))
        self._by_window = {
            window: metadata.for_window((token_indices + 1 - window).clamp_min(0))
            for window in {call.spec.window for call in trace.attention}
            if window
        }
        # The model has applied its own RoPE, so the kernel is given an angle of zero.
        self._sin = token_indices.new_zeros(len(token_indices), 1, dtype=kernels.activation_dtype)
        self._cos = self._sin + 1

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        """Returns only the new keys and values, which `attend` then caches."""
        return keys, values

    def get_seq_length(self, *_: Any, **__: Any) -> int:
        raise UnsupportedError("its layers take positions from the cache's length")

    def attend(self, q: Tensor, k: Tensor, v: Tensor, scale: float, module: Any) -> Tensor:
        """Takes [1, heads, tokens, dim], and returns [1, tokens, heads, dim]."""
        kernels = self._kernels
        call, cache = next(self._calls)
        value_dim = v.shape[3]
        if value_dim != k.shape[3]:  # as in latent attention. The cache has one size for both.
            q, k, v = (F.pad(x, (0, call.spec.head_dim - x.shape[3])) for x in (q, k, v))
        qkv = torch.cat([q, k, v], 1)[0].transpose(0, 1).to(kernels.activation_dtype).contiguous()
        metadata = self._by_window[call.spec.window] if call.spec.window else self.metadata
        cache = KVCache(*cache)
        scales = read_kv_scales(module, kernels)
        slots = metadata.slot_mapping
        queries = kernels.rotate_and_cache(qkv, self._cos, self._sin, cache, slots, scales)
        output = kernels.paged_attention(queries, cache, metadata, scale, scales)
        output = output.view(1, *queries.shape)
        return output if value_dim == call.spec.head_dim else output[..., :value_dim]


def _paged_attention(
    module: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attention_mask: None,
    foveal_step: Step,
    scaling: float | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    return foveal_step.attend(q, k, v, float(scaling or q.shape[3] ** -0.5), module), None


AttentionInterface.register(PAGED_ATTENTION, _paged_attention)
