"""The kernel interface, written in plain torch. Other backends override it and must agree."""

import math
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from foveal.config.cache import BLOCK_SIZE, AttentionSpec, RecurrentSpec
from foveal.config.model import Activation
from foveal.kernels.lora import AddLora, LoraWeights, add_lora
from foveal.kernels.segments import Segments
from foveal.kernels.weights import Weight, dequantize

Linear = Callable[[Tensor], Tensor]
Step = Callable[[], Tensor]
Gating = Literal["silu", "sigmoid", "gelu_tanh"]


class Routing(NamedTuple):
    """Which experts each token goes to. Token t's j-th choice is row t * top_k + j of a product."""

    weights: Tensor  # [tokens, top_k] in float32
    order: Tensor  # [tokens * top_k] the rows, sorted by their expert
    offsets: Tensor  # [experts + 1] where in `order` each expert's rows begin

    @classmethod
    def of(cls, experts: Tensor, weights: Tensor, num_experts: int) -> "Routing":
        """Sorts choices [tokens, top_k] that have been made."""
        sorted_experts, order = experts.flatten().sort(stable=True)
        firsts = torch.arange(num_experts + 1, device=experts.device)
        return cls(weights.float().contiguous(), order, torch.searchsorted(sorted_experts, firsts))


GroupedLinear = Callable[[Tensor, Routing], Tensor]


class KVCache(NamedTuple):
    """One layer's blocks. Their layout is private to the backend that allocated them."""

    keys: Tensor
    values: Tensor


class KVScales(NamedTuple):
    """What a layer's keys and values are divided by, so that they fit a cache of fp8."""

    keys: float
    values: float


UNSCALED = KVScales(1.0, 1.0)


@dataclass(frozen=True)
class AttentionMetadata:
    """Says where a batch's tokens are in the cache, and which keys each of them attends to.

    Token t attends to its own sequence's keys `key_starts[t]` to `key_ends[t] - 1`. That one rule
    covers causal attention, sliding windows and bidirectional spans.
    """

    slot_mapping: Tensor  # [tokens] block * BLOCK_SIZE + offset, or -1 to write nothing
    key_starts: Tensor  # [tokens]
    key_ends: Tensor  # [tokens]
    queries: Segments  # each sequence's tokens
    block_tables: Tensor  # [sequences, blocks]
    # [sequences, 2] for recurrent layers: the state to read, or -1 to start from zeros, and the
    # state to write, or -1 to write nothing. A draft token is a sequence of one token, which reads
    # the state that the one before it writes.
    state_indices: Tensor | None = None
    # For the caches that have a window, whose blocks are numbered apart.
    window_slot_mapping: Tensor | None = None
    window_block_tables: Tensor | None = None

    @classmethod
    def causal(
        cls, chunks: list[tuple[int, int]], tables: list[list[int]], device: torch.device
    ) -> "AttentionMetadata":
        """Makes the metadata of a check, from chunks of (tokens already cached, new tokens)."""
        slots = []
        key_ends = []
        for seq, (num_cached, num_new) in enumerate(chunks):
            for position in range(num_cached, num_cached + num_new):
                block, offset = divmod(position, BLOCK_SIZE)
                slots.append(tables[seq][block] * BLOCK_SIZE + offset)
                key_ends.append(position + 1)
        return cls(
            slot_mapping=torch.tensor(slots, device=device),
            key_starts=torch.tensor([0] * len(slots), device=device),
            key_ends=torch.tensor(key_ends, device=device),
            queries=Segments.of([num_new for _, num_new in chunks], device),
            block_tables=torch.tensor(tables, device=device),
        )

    def for_window(self, key_starts: Tensor) -> "AttentionMetadata":
        """Returns the metadata of a layer whose AttentionSpec has a window."""
        slots = self.window_slot_mapping
        tables = self.window_block_tables
        assert slots is not None
        assert tables is not None
        return AttentionMetadata(slots, key_starts, self.key_ends, self.queries, tables)

    def recurrences(self) -> Iterator[tuple[int, int, int, int]]:
        """Yields each sequence's first row, the row after its last, and its two state indices."""
        assert self.state_indices is not None
        spans = self.queries.spans()
        states = self.state_indices.tolist()
        for (start, stop), (source, target) in zip(spans, states, strict=True):
            yield start, stop, source, target


class Kernels:
    """One backend. Activations are contiguous, on `device`, and of type `activation_dtype`."""

    name = "reference"
    is_asynchronous = False  # a call returns before its work is done
    max_checked_context = sys.maxsize  # in the start-up check, for a backend that is very slow

    def __init__(
        self,
        device: torch.device,
        dtype: torch.dtype,
        kv_cache_dtype: torch.dtype | None = None,
        is_approximate: bool = False,
    ) -> None:
        """A backend that `is_approximate` may compute in fewer bits than `dtype` has."""
        self.device = device
        self.dtype = dtype
        self.activation_dtype = dtype
        self.kv_cache_dtype = kv_cache_dtype or dtype
        self.is_approximate = is_approximate

    def place(self, weight: Tensor) -> Tensor:
        """Rounds a weight to `dtype`, and returns it on the device in the activations' type."""
        return weight.detach().to(self.dtype).to(self.device, self.activation_dtype)

    def place_float32(self, weight: Tensor) -> Tensor:
        """Returns a small weight on the device in float32, as norms and recurrences need it."""
        return weight.detach().to(self.device, torch.float32)

    def dense_itemsize(self, stored: torch.dtype) -> int:
        """Returns the bytes that one element of a dense weight takes once it is loaded."""
        return self.dtype.itemsize

    def matrix_itemsize(self, stored: torch.dtype) -> float:
        """Returns the bytes of one element of a dense matrix, which `linear` may compress."""
        return self.dense_itemsize(stored)

    def estimate_row_cost(self, hidden_size: int) -> float:
        """Returns what each of a few more rows adds to a decode step, as a fraction of its time."""
        return 0.05 if self.device.type == "cuda" else 0.22

    def linear(self, weight: Weight, bias: Tensor | None = None) -> Linear:
        """Prepares a weight for this backend, and returns the function that applies it."""
        placed = None if bias is None else self.place(bias)
        return partial(F.linear, weight=self.place(dequantize(weight)), bias=placed)

    def linear_gelu(self, weight: Weight, bias: Tensor | None = None) -> Linear:
        """Does what `linear` does, and applies `gelu` to each result."""
        linear = self.linear(weight, bias)
        return lambda x: self.gelu(linear(x))

    def lora(self, weights: LoraWeights) -> AddLora:
        """Returns the function that adds each row's adapter, whichever the slots then hold."""
        return partial(add_lora, weights)

    def faster_flags(self) -> dict[str, float] | None:
        """Returns the flags that trade a little accuracy for speed, with how many times faster.

        It returns None if there may be some, and they have not been timed on this machine.
        """
        return {}

    def dtype_warning(self) -> str | None:
        """Returns a warning for the user if `dtype` gives no speed-up on this device."""
        return None

    def fused_add_rms_norm(
        self, residual: Tensor, hidden_states: Tensor | None, weight: Tensor, eps: float
    ) -> Tensor:
        """Adds `hidden_states` to `residual` [tokens, width] in place, and returns its RMS norm."""
        if hidden_states is not None:
            residual += hidden_states
        return _rms_norm(residual, weight, eps)

    def rms_norm_heads(self, x: Tensor, weights: Tensor, eps: float) -> None:
        """Applies RMS norm in place to the first `len(weights)` heads of [tokens, heads, dim]."""
        x[:, : len(weights)] = _rms_norm(x[:, : len(weights)], weights, eps)

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        return F.layer_norm(x, weight.shape, weight, bias, eps)

    def gelu(self, x: Tensor) -> Tensor:
        """Applies GELU in its tanh form. It may overwrite `x`."""
        return F.gelu(x, approximate="tanh")

    def act_and_mul(self, gate_and_up: Tensor, activation: Activation) -> Tensor:
        """Returns activation(left half) * right half of [tokens, 2 * width]."""
        gate, up = gate_and_up.chunk(2, dim=-1)
        return _activate(gate, activation) * up

    def apply_gates(self, x: Tensor, gates: Tensor, gating: Gating) -> None:
        x *= gates.sigmoid() if gating == "sigmoid" else _activate(gates, gating)

    def add_and_scale(self, residual: Tensor, hidden_states: Tensor, scale: float) -> None:
        """Sets `residual` to the sum of the two, times `scale`."""
        residual.add_(hidden_states).mul_(scale)

    def join(self, parts: list[Tensor]) -> Tensor:
        """Returns tensors side by side. Unlike `torch.cat`, it is repeated by every graph."""
        out = parts[0].new_empty(*parts[0].shape[:-1], sum(part.shape[-1] for part in parts))
        self.run_captured(partial(torch.cat, parts, -1, out=out))
        return out

    def soft_cap(self, logits: Tensor, cap: float) -> Tensor:
        """Returns cap * tanh(logits / cap). It may overwrite `logits`."""
        return logits.div_(cap).tanh_().mul_(cap)

    def route(self, logits: Tensor, scales: Tensor, top_k: int) -> Routing:
        """Chooses each token's `top_k` experts, the lower of two that tie.

        A weight is the softmax over the chosen logits, times the expert's entry in `scales`.
        """
        ranked = logits.float().sort(dim=-1, descending=True, stable=True)
        chosen = ranked.values[:, :top_k]
        experts = ranked.indices[:, :top_k]
        return Routing.of(experts, chosen.softmax(-1) * scales[experts], len(scales))

    def grouped_linear(self, weights: Sequence[Weight]) -> GroupedLinear:
        """Prepares the experts' weights, of one scheme and shape, and returns their product.

        The function takes a row for each token or for each choice, and gives one for each choice.
        """
        matrices = torch.stack([self.place(dequantize(weight)) for weight in weights])

        def apply(x: Tensor, routing: Routing) -> Tensor:
            out = x.new_empty(len(routing.order), matrices.shape[1])
            repeats = len(routing.order) // len(x)
            rows_by_expert = routing.order.split(routing.offsets.diff().tolist())
            for matrix, rows in zip(matrices, rows_by_expert, strict=True):
                out[rows] = F.linear(x[rows // repeats], matrix)
            return out

        return apply

    def combine_experts(
        self, outputs: Tensor, routing: Routing, shared: tuple[Tensor, Tensor] | None = None
    ) -> Tensor:
        """Returns the weighted sum of each token's rows.

        `shared` adds a shared expert's output, times the sigmoid of its gate [tokens, 1].
        """
        total = (outputs.view(*routing.weights.shape, -1) * routing.weights[..., None]).sum(1)
        if shared:
            total += shared[0] * shared[1].float().sigmoid()
        return total.to(outputs.dtype)

    def allocate_kv_cache(self, spec: AttentionSpec, num_blocks: int) -> KVCache:
        shape = (2, num_blocks * BLOCK_SIZE, spec.num_kv_heads, spec.head_dim)
        return KVCache(*torch.empty(shape, dtype=self.kv_cache_dtype, device=self.device))

    def rotate_and_cache(
        self,
        qkv: Tensor,
        cos: Tensor,
        sin: Tensor,
        cache: KVCache,
        slot_mapping: Tensor,
        kv_scales: KVScales = UNSCALED,
    ) -> Tensor:
        """Applies RoPE, writes the keys and values to their slots, and returns the queries.

        `qkv` is [tokens, heads + 2 * kv_heads, head_dim]. `cos` and `sin` are [tokens, n]. They
        rotate dimension i with dimension n + i, and leave those past 2 * n unchanged.
        """
        num_kv_heads = cache.keys.shape[1]
        rotated = _rotate(qkv[:, :-num_kv_heads], cos, sin)
        real = slot_mapping >= 0
        for stored, heads, scale in zip(cache, (rotated, qkv), kv_scales, strict=True):
            new = heads[real, -num_kv_heads:].float() / scale
            if stored.dtype == torch.float8_e4m3fn:
                new = new.clamp(-448, 448)
            stored[slot_mapping[real]] = new.to(stored.dtype)
        return rotated[:, :-num_kv_heads].contiguous()

    def rotate(self, x: Tensor, cos: Tensor, sin: Tensor, num_heads: int) -> None:
        """Applies RoPE in place to the first `num_heads` heads of [tokens, heads, dim]."""
        x[:, :num_heads] = _rotate(x[:, :num_heads], cos, sin)

    def paged_attention(
        self,
        queries: Tensor,
        cache: KVCache,
        metadata: AttentionMetadata,
        scale: float,
        kv_scales: KVScales = UNSCALED,
    ) -> Tensor:
        """Attends [tokens, heads, head_dim] over the cache, giving [tokens, heads * head_dim]."""
        out = torch.empty_like(queries)
        for table, (start, stop) in zip(
            metadata.block_tables, metadata.queries.spans(), strict=True
        ):
            starts = metadata.key_starts[start:stop, None]
            ends = metadata.key_ends[start:stop, None]
            index = torch.arange(int(starts.min()), int(ends.max()), device=self.device)
            slots = table[index // BLOCK_SIZE] * BLOCK_SIZE + index % BLOCK_SIZE
            keys = cache.keys[slots].float() * kv_scales.keys
            values = cache.values[slots].float() * kv_scales.values
            q = _batch_heads(queries[start:stop], 1)
            k = _batch_heads(keys.to(queries.dtype), 1)
            v = _batch_heads(values.to(queries.dtype), 1)
            mask = (index >= starts) & (index < ends)
            weighted = F.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=True)
            out[start:stop] = weighted[0].transpose(0, 1)
        return out.flatten(1)

    def encoder_attention(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        query_segments: Segments,
        key_segments: Segments,
        scale: float,
    ) -> Tensor:
        """Attends each segment of queries over the whole of its segment of keys.

        Tensors are [tokens, heads, dim], and need not be contiguous. A segment is one of the vision
        encoder's tiles or windows.
        """
        outputs = []
        sizes = zip(query_segments.lengths, key_segments.lengths, strict=True)
        for (num_queries, num_keys), run in groupby(sizes):
            count = len(list(run))  # segments of one size make one batch
            q = _batch_heads(queries[: count * num_queries], count)
            k = _batch_heads(keys[: count * num_keys], count)
            v = _batch_heads(values[: count * num_keys], count)
            weighted = F.scaled_dot_product_attention(q, k, v, scale=scale)
            outputs.append(weighted.transpose(1, 2).flatten(0, 1))
            queries = queries[count * num_queries :]
            keys = keys[count * num_keys :]
            values = values[count * num_keys :]
        return torch.cat(outputs)

    def allocate_states(self, spec: RecurrentSpec, num_states: int) -> tuple[Tensor, ...]:
        """Returns one tensor of [num_states, *shape] for each that the spec lists."""
        tensors = []
        for state in spec.tensors:
            dtype = torch.float32 if state.is_float32 else self.activation_dtype
            tensors.append(torch.empty(num_states, *state.shape, dtype=dtype, device=self.device))
        return tuple(tensors)

    def causal_conv1d(
        self, x: Tensor, conv_weight: Tensor, conv_state: Tensor, metadata: AttentionMetadata
    ) -> Tensor:
        """Convolves each channel over time with `conv_weight` [taps, channels], and applies SiLU.

        `conv_state` [states, taps - 1, channels] holds each sequence's previous inputs.
        """
        out = torch.empty_like(x)
        for start, stop, source, target in metadata.recurrences():
            before = conv_state[source] if source >= 0 else torch.zeros_like(conv_state[0])
            values = torch.cat([before, x[start:stop]])
            windows = values.unfold(0, len(conv_weight), 1)
            out[start:stop] = F.silu((windows * conv_weight.T).sum(-1))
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
        """Applies the gated delta rule to each token, and returns [tokens, heads, value_dim].

        For each head's state S: `S = decay * S`, then `S += outer(k, beta * (v - S.T @ k))`, and
        the output is `S.T @ q`. `gates` [tokens, 2 * heads] holds b and then a, and `rates` [2,
        heads] holds exp(A_log) and dt_bias. `beta` is sigmoid(b), and `decay` is exp(-exp(A_log) *
        softplus(a + dt_bias)).
        """
        num_heads, key_dim, value_dim = recurrent_state.shape[1:]
        qk, v = qkv.float().tensor_split([-num_heads * value_dim], 1)
        qk = qk.unflatten(1, (2, -1, key_dim))
        v = v.unflatten(1, (num_heads, value_dim))
        qk = qk * torch.rsqrt(qk.pow(2).sum(-1, keepdim=True) + 1e-6)
        q, k = qk.repeat_interleave(num_heads // qk.shape[2], 2)[..., None].unbind(1)
        b, a = gates.float().chunk(2, 1)
        beta = b.sigmoid()
        decay = (-rates[0] * F.softplus(a + rates[1])).exp()
        out = torch.empty_like(v)
        for start, stop, source, target in metadata.recurrences():
            state = recurrent_state[source] if source >= 0 else torch.zeros_like(recurrent_state[0])
            for t in range(start, stop):
                state = state * decay[t, :, None, None]
                state += k[t] * ((v[t] - (state * k[t]).sum(1)) * beta[t, :, None])[:, None]
                out[t] = (state * q[t]).sum(1) * key_dim**-0.5
            if target >= 0:
                recurrent_state[target] = state
        return out.to(qkv.dtype).contiguous()

    def find_largest(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Returns each row's largest value, which is NaN if any is, and its index."""
        return logits.max(-1)

    def apply_token_bitmask(self, logits: Tensor, rows: Tensor, bitmask: Tensor) -> None:
        """Sets to -inf the logits in `rows` whose bits are 0 in `bitmask` [rows, bytes]."""
        shifts = torch.arange(8, dtype=torch.uint8, device=self.device)
        bits = ((bitmask[..., None] >> shifts) & 1).flatten(1)[:, : logits.shape[1]]
        logits[rows] = logits[rows].masked_fill_(bits == 0, -math.inf)

    def graph_sizes(self, max_num_rows: int) -> list[int]:
        """Returns the sizes of decode batch that are worth capturing, in ascending order."""
        return []

    def capture(self, step: Step) -> Step:
        """Returns a function that replays `step` on whatever its buffers then hold."""
        return step

    def run_captured(self, work: Callable[[], object]) -> None:
        """Runs torch's work on a step's tensors, such as an all-reduce, so that replays do too."""
        work()


def _batch_heads(x: Tensor, batch_size: int) -> Tensor:
    """Views [batch * tokens, heads, dim] as [batch, heads, tokens, dim], for torch's attention."""
    batched: Tensor = x.unflatten(0, (batch_size, len(x) // batch_size))
    return batched.transpose(1, 2)


def _activate(x: Tensor, activation: Activation) -> Tensor:
    return F.silu(x) if activation == "silu" else F.gelu(x, approximate="tanh")


def _rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second, rest = heads.tensor_split([cos.shape[1], 2 * cos.shape[1]], dim=-1)
    cos = cos[:, None]
    sin = sin[:, None]
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=-1)


def _rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    wide = x.float()
    normed = wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + eps)
    return (weight * normed.to(x.dtype)).to(x.dtype)
