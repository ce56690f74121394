"""The kernel interface, written in plain torch. Other backends override it and must agree."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from foveal.config.model import Activation, GatedDeltaNetConfig
from foveal.protocol.prompt import BLOCK_SIZE

Linear = Callable[[Tensor], Tensor]
Step = Callable[[], Tensor]
Gating = Literal["silu", "sigmoid"]


class KVCache(NamedTuple):
    """One layer's blocks, laid out as the backend that allocated them likes."""

    keys: Tensor
    values: Tensor


class DeltaStates(NamedTuple):
    """One recurrent layer's slots."""

    conv_state: Tensor  # [slots, taps - 1, channels] the convolution's last inputs
    recurrent_state: Tensor  # [slots, heads, key_dim, value_dim] in float32


@dataclass(frozen=True)
class AttentionMetadata:
    """Where a batch's packed tokens live in the cache, and which keys each may see.

    Token t attends to its own sequence's keys `key_starts[t]` to `key_ends[t] - 1`. That one rule
    covers causal attention, sliding windows and spans that attend both ways.
    """

    slot_mapping: (
        Tensor  # [tokens] block * BLOCK_SIZE + offset; -1 for padding, which is not written
    )
    key_starts: Tensor  # [tokens]
    key_ends: Tensor  # [tokens]
    query_start_loc: Tensor  # [sequences + 1] where each sequence's tokens begin
    block_tables: Tensor  # [sequences, blocks]
    max_query_len: int
    # [sequences, 2] for recurrent layers: the slot to read, or -1 to start from nothing, and
    # another to write, or -1 for padding.
    state_indices: Tensor | None = None

    def recurrences(self) -> Iterator[tuple[int, int, int, int]]:
        """Each sequence's first token, the one past its last, and its two slots."""
        assert self.state_indices is not None
        spans = zip(
            pairwise(self.query_start_loc.tolist()), self.state_indices.tolist(), strict=True
        )
        return ((*span, *slots) for span, slots in spans)


class Kernels:
    """Activations are contiguous, on `device`, and of type `activation_dtype`."""

    name = "reference"
    allowed_error = 0.0  # beyond its type's, in the start-up check

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype
        self.activation_dtype = dtype

    def place(self, weight: Tensor) -> Tensor:
        """A weight, rounded to `dtype`, ready to meet activations."""
        return weight.detach().to(self.dtype).to(self.device, self.activation_dtype)

    def exact(self, weight: Tensor) -> Tensor:
        """A small weight in float32, as the norms and the recurrence take theirs."""
        return weight.detach().to(self.device, torch.float32)

    def weight_size(self, stored: torch.dtype) -> int:
        """Bytes that a matrix element stored as `stored` takes once it is loaded."""
        return self.dtype.itemsize

    def linear(self, weight: Tensor, bias: Tensor | None = None) -> Linear:
        """Take over an [outputs, inputs] matrix, and return the function that applies it."""
        placed = None if bias is None else self.place(bias)
        return partial(F.linear, weight=self.place(weight), bias=placed)

    def encoder_linear(self, weight: Tensor, bias: Tensor | None = None) -> Linear:
        """As `linear`, for a layer that always meets many rows."""
        return self.linear(weight, bias)

    def remark(self) -> str | None:
        """What the user should know of how `dtype` is honoured."""
        return None

    def fused_add_rms_norm(
        self, residual: Tensor, hidden_states: Tensor | None, weight: Tensor, eps: float
    ) -> Tensor:
        """Add `hidden_states` to `residual` [tokens, width] in place, and return its RMS norm."""
        if hidden_states is not None:
            residual += hidden_states
        return _rms_norm(residual, weight, eps)

    def rms_norm_heads(self, x: Tensor, weights: Tensor, eps: float) -> None:
        """RMS norm in place, of as many heads of [tokens, heads, dim] as `weights` has rows."""
        x[:, : len(weights)] = _rms_norm(x[:, : len(weights)], weights, eps)

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        return F.layer_norm(x, weight.shape, weight, bias, eps)

    def gelu(self, x: Tensor) -> Tensor:
        """GELU in its tanh form. May overwrite `x`."""
        return F.gelu(x, approximate="tanh")

    def act_and_mul(self, gate_and_up: Tensor, activation: Activation) -> Tensor:
        """[tokens, 2 * width] to activation(left half) * right half."""
        gate, up = gate_and_up.chunk(2, dim=-1)
        return (F.silu(gate) if activation == "silu" else F.gelu(gate, approximate="tanh")) * up

    def apply_gates(self, x: Tensor, gates: Tensor, gating: Gating) -> None:
        x *= F.silu(gates) if gating == "silu" else gates.sigmoid()

    def allocate_cache(self, num_blocks: int, num_kv_heads: int, head_dim: int) -> KVCache:
        shape = (2, num_blocks * BLOCK_SIZE, num_kv_heads, head_dim)
        return KVCache(*torch.empty(shape, dtype=self.activation_dtype, device=self.device))

    def rotate_and_cache(
        self, qkv: Tensor, cos: Tensor, sin: Tensor, cache: KVCache, slot_mapping: Tensor
    ) -> Tensor:
        """Apply RoPE, write keys and values to their slots, and return the queries.

        `qkv` is [tokens, heads + 2 * kv_heads, head_dim]. `cos` and `sin` are [tokens, n]: they
        turn dimension i with dimension n + i, and leave those past 2 * n alone.
        """
        num_kv_heads, n = cache.keys.shape[1], cos.shape[1]
        first, second, rest = qkv[:, :-num_kv_heads].tensor_split([n, 2 * n], dim=-1)
        cos, sin = cos[:, None], sin[:, None]
        turned = torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=-1)
        real = slot_mapping >= 0
        cache.keys[slot_mapping[real]] = turned[real, -num_kv_heads:]
        cache.values[slot_mapping[real]] = qkv[real, -num_kv_heads:]
        return turned[:, :-num_kv_heads].contiguous()

    def paged_attention(
        self, queries: Tensor, cache: KVCache, metadata: AttentionMetadata, scale: float
    ) -> Tensor:
        """Attention of [tokens, heads, head_dim] over the cache, as [tokens, heads * head_dim]."""
        out = torch.empty_like(queries)
        spans = pairwise(metadata.query_start_loc.tolist())
        for table, (start, stop) in zip(metadata.block_tables, spans, strict=True):
            starts, ends = (
                metadata.key_starts[start:stop, None],
                metadata.key_ends[start:stop, None],
            )
            index = torch.arange(int(starts.min()), int(ends.max()), device=self.device)
            slots = table[index // BLOCK_SIZE] * BLOCK_SIZE + index % BLOCK_SIZE
            heads = (queries[start:stop], cache.keys[slots], cache.values[slots])
            q, k, v = (part.transpose(0, 1)[None] for part in heads)
            seen = (index >= starts) & (index < ends)
            weighted = F.scaled_dot_product_attention(q, k, v, seen, scale=scale, enable_gqa=True)
            out[start:stop] = weighted[0].transpose(0, 1)
        return out.flatten(1)

    def encoder_attention(
        self, queries: Tensor, keys: Tensor, values: Tensor, scale: float
    ) -> Tensor:
        """Unmasked attention for vision towers, on [batch, tokens, heads, head_dim] throughout."""
        q, k, v = (part.transpose(1, 2) for part in (queries, keys, values))
        return F.scaled_dot_product_attention(q, k, v, scale=scale).transpose(1, 2)

    def allocate_states(self, num_slots: int, shape: GatedDeltaNetConfig) -> DeltaStates:
        empty = partial(torch.empty, num_slots, device=self.device)
        return DeltaStates(
            empty(shape.conv_kernel_size - 1, shape.conv_dim, dtype=self.activation_dtype),
            empty(shape.num_heads, shape.key_dim, shape.value_dim, dtype=torch.float32),
        )

    def causal_conv1d(
        self, x: Tensor, conv_weight: Tensor, conv_state: Tensor, metadata: AttentionMetadata
    ) -> Tensor:
        """SiLU of each channel's last few values, weighted by `conv_weight` [taps, channels]."""
        out = torch.empty_like(x)
        for start, stop, source, target in metadata.recurrences():
            before = conv_state[source] if source >= 0 else torch.zeros_like(conv_state[0])
            values = torch.cat([before, x[start:stop]])
            out[start:stop] = F.silu(
                (values.unfold(0, len(conv_weight), 1) * conv_weight.T).sum(-1)
            )
            if target >= 0:
                conv_state[target] = values[stop - start :]
        return out

    def gated_delta_rule(
        self,
        qkv: Tensor,
        gates: Tensor,
        rates: Tensor,
        recurrent_state: Tensor,
        metadata: AttentionMetadata,
    ) -> Tensor:
        """Each token fades a head's memory, corrects what it holds for the key, and then asks it.

        `gates` is [tokens, 2 * heads]: how much to correct, then how long a step to fade by.
        `rates` is [2, heads]: the rate of fading, and a bias of the step. Returns what the queries
        find, [tokens, heads, value_dim].
        """
        num_heads, key_dim, value_dim = recurrent_state.shape[1:]
        qk, v = qkv.float().tensor_split([-num_heads * value_dim], 1)
        qk, v = qk.unflatten(1, (2, -1, key_dim)), v.unflatten(1, (num_heads, value_dim))
        qk = qk * torch.rsqrt(qk.pow(2).sum(-1, True) + 1e-6)
        q, k = qk.repeat_interleave(num_heads // qk.shape[2], 2)[..., None].unbind(1)
        corrections, steps = gates.float().chunk(2, 1)
        beta, decay = corrections.sigmoid(), (-rates[0] * F.softplus(steps + rates[1])).exp()
        out = torch.empty_like(v)
        for start, stop, source, target in metadata.recurrences():
            held = recurrent_state[source] if source >= 0 else torch.zeros_like(recurrent_state[0])
            for t in range(start, stop):
                held = held * decay[t, :, None, None]
                held += k[t] * ((v[t] - (held * k[t]).sum(1)) * beta[t, :, None])[:, None]
                out[t] = (held * q[t]).sum(1) * key_dim**-0.5
            if target >= 0:
                recurrent_state[target] = held
        return out.to(qkv.dtype).contiguous()

    def graph_sizes(self, max_num_seqs: int) -> list[int]:
        """The sizes of decode batch that are worth recording, in order."""
        return []

    def capture(self, step: Step) -> Step:
        """A quicker way to run `step` again on the same buffers, with whatever they hold then."""
        return step


def _rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    wide = x.float()
    return (weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, True) + eps)).to(x.dtype)).to(x.dtype)
