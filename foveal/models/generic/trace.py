"""Traces a decoder without weights, to learn each layer's attention and cache.

A config cannot be trusted for this, since each model reads its fields in its own way. The trace
needs no weights, so a model is refused before any are read.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, DynamicCache, PreTrainedModel

from foveal.config.cache import AttentionSpec, CacheSpec, RecurrentSpec
from foveal.config.model import UnsupportedError
from foveal.config.transformers_internals import (
    is_recurrent_layer,
    set_attention,
    use_eager_experts,
)
from foveal.models.generic import recurrent

_ATTENTION = "foveal_trace"
_NUM_TOKENS = 3
# An attention call's other arguments, such as `softcap` and `s_aux`, change what it computes.
_UNDERSTOOD = {"dropout", "scaling", "sliding_window", "position_ids", "use_cache", "is_causal"}


class AttentionCall(NamedTuple):
    num_heads: int
    spec: AttentionSpec


class _Mask(NamedTuple):
    """Stands in for a mask, with the rule that transformers would have built it from."""

    allows: Callable[..., Tensor]  # takes the indices of the batch, head, query and key
    local_size: int | None


@dataclass
class DecoderTrace:
    """What a decoder did with three tokens."""

    attention: list[AttentionCall] = field(default_factory=list)  # in the order of the calls
    recurrent: dict[int, RecurrentSpec] = field(default_factory=dict)  # by layer index
    called_linears: set[str] = field(default_factory=set)  # the others' weights are read directly
    output_type: type = object

    @property
    def cache_specs(self) -> list[CacheSpec]:
        return [call.spec for call in self.attention] + list(self.recurrent.values())


@torch.inference_mode()
def trace_decoder(decoder: PreTrainedModel) -> DecoderTrace:
    """Runs a decoder that is on the meta device, and leaves it unusable."""
    trace = DecoderTrace()
    cache = DynamicCache(config=decoder.config)
    _stub_weights(decoder, trace)
    set_attention(decoder.modules(), _ATTENTION)
    output = decoder(
        inputs_embeds=torch.zeros(1, _NUM_TOKENS, decoder.config.hidden_size),
        position_ids=torch.arange(_NUM_TOKENS)[None],
        cache=cache,
        use_cache=True,
        foveal_trace=trace,
    )
    trace.output_type = type(output)
    for index, layer in enumerate(cache.layers):
        spec = recurrent.read_spec(layer) if is_recurrent_layer(layer) else None
        if spec and spec.tensors:
            trace.recurrent[index] = spec
    with_keys = [layer for layer in cache.layers if getattr(layer, "keys", None) is not None]
    if not trace.attention or len(trace.attention) < len(with_keys):
        raise UnsupportedError("its attention does not go through transformers' AttentionInterface")
    if trace.recurrent.keys() != recurrent.find_mixers(decoder).keys():
        raise UnsupportedError("its recurrent layers keep their state in an unknown way")
    return trace


def _stub_weights(decoder: PreTrainedModel, trace: DecoderTrace) -> None:
    """Makes every weight a view of one zero, and skips the linear layers' products."""

    def skip(name: str, width: int, x: Tensor) -> Tensor:
        trace.called_linears.add(name)
        return x.new_zeros(*x.shape[:-1], width)

    for name, module in decoder.named_modules():
        for key, parameter in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            setattr(module, key, nn.Parameter(_zeros_like(parameter), requires_grad=False))
        for key, buffer in list(module.named_buffers(recurse=False, remove_duplicate=False)):
            setattr(module, key, _zeros_like(buffer))
        if type(module) is nn.Linear:
            module.forward = partial(skip, name, module.out_features)  # type: ignore[method-assign]
        if hasattr(module, "config"):  # the grouped product would copy every expert
            use_eager_experts(module.config)


def _zeros_like(tensor: Tensor) -> Tensor:
    return torch.zeros((), dtype=tensor.dtype).expand(tensor.shape)


def _record_attention(
    module: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attention_mask: object,
    foveal_trace: DecoderTrace | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    if foveal_trace is None:
        raise UnsupportedError("its layers do not pass their keyword arguments on to attention")
    for name, value in options.items():
        if name not in _UNDERSTOOD and value is not None and value is not False:
            raise UnsupportedError(f"its attention takes {name}, which the kernels do not")
    if not (len(q) == 1 and q.shape[2] == k.shape[2] == _NUM_TOKENS):
        raise UnsupportedError("its attention has keys other than those of its tokens")
    spec = AttentionSpec(k.shape[1], max(k.shape[3], v.shape[3]), _read_window(attention_mask))
    foveal_trace.attention.append(AttentionCall(q.shape[1], spec))
    return q.new_zeros(1, _NUM_TOKENS, q.shape[1], v.shape[3]), None


def _read_window(mask: object) -> int | None:
    """Returns the size of a causal mask's sliding window. Any other kind of mask is refused."""
    if isinstance(mask, _Mask):
        size = mask.local_size or 64
        zero = torch.tensor(0)
        queries = torch.tensor([[1], [size], [2 * size + 1]])
        keys = torch.arange(3 * size)
        starts = queries + 1 - size if mask.local_size else 0
        expected = (starts <= keys) & (keys <= queries)
        if torch.equal(mask.allows(zero, zero, queries, keys), expected):
            return mask.local_size
    raise UnsupportedError("its attention mask is neither causal nor a sliding window")


def _record_mask(
    mask_function: Callable[..., Tensor], local_size: int | None = None, **_: Any
) -> _Mask:
    return _Mask(mask_function, local_size)


AttentionInterface.register(_ATTENTION, _record_attention)
AttentionMaskInterface.register(_ATTENTION, _record_mask)
