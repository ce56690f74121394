"""Chooses a rank's heads and MLP columns, and cuts transformers' modules down to them."""

from dataclasses import dataclass, replace
from math import gcd
from typing import Any

import torch
from torch import Tensor, nn

from foveal.config.model import ModelConfig
from foveal.errors import ConfigError
from foveal.models.loading import lazy
from foveal.models.loading.weights import WeightSource

_COLUMNS_AT_ONCE = 16  # so that a shard of the MLP still fills the kernels' vectors


def _part(count: int, index: int, num_parts: int) -> range:
    """Divides `count` items. Later parts get the remainder, as rank 0 also has the output head."""
    return range(count * index // num_parts, count * (index + 1) // num_parts)


def _heads(num_keys: int, num_heads: int, rank: int, size: int) -> tuple[range, range]:
    """Returns a rank's key heads, and the query or value heads that go with them."""
    group = num_heads // num_keys
    if size <= num_keys:
        keys = _part(num_keys, rank, size)
        return keys, _expand(keys, group)
    # With more ranks than key heads, several keep the same one and divide its group.
    key = next(key for key in range(num_keys) if rank in _part(size, key, num_keys))
    peers = _part(size, key, num_keys)
    return range(key, key + 1), _expand(_part(group, peers.index(rank), len(peers)), 1, key * group)


def _expand(items: range, width: int, offset: int = 0) -> range:
    return range(offset + items.start * width, offset + items.stop * width)


def _count_runs(width: int) -> int:
    return width // gcd(width, _COLUMNS_AT_ONCE)


@dataclass(frozen=True)
class Shard:
    whole: ModelConfig
    rank: int
    size: int

    def __post_init__(self) -> None:
        whole = self.whole
        widths = [
            whole.intermediate_size,
            *([whole.experts.intermediate_size] if whole.experts else []),
        ]
        counts = {
            "attention heads": whole.num_heads,
            "runs of MLP columns": min(map(_count_runs, widths)),
        }
        counts |= (
            {"recurrent heads": whole.linear_attention.num_heads} if whole.linear_attention else {}
        )
        fewest = min(counts, key=counts.__getitem__)
        if self.size > (most := counts[fewest]):
            raise ConfigError(
                f"--tensor-parallel-size {self.size} is more than the model's {most} {fewest}; use "
                f"a size from 1 to {most}."
            )
        # A rank's two kinds of layer need the same number of query heads.
        if (spec := whole.full_attention) and any(
            count % self.size and self.size % count
            for count in (spec.num_kv_heads, whole.num_kv_heads)
        ):
            raise ConfigError(
                f"--tensor-parallel-size {self.size} does not divide this model's layers of "
                f"{whole.num_kv_heads} and {spec.num_kv_heads} KV heads alike; use a power of two."
            )

    @property
    def config(self) -> ModelConfig:
        """Describes this rank's decoder, an ordinary one with fewer heads and columns."""
        whole, (keys, heads) = self.whole, self._attention_heads(self.whole)
        sizes = replace(whole, num_heads=len(heads), num_kv_heads=len(keys))
        if spec := whole.full_attention:
            keys, _ = self._attention_heads(whole.for_layer("full_attention"))
            sizes = replace(sizes, full_attention=replace(spec, num_kv_heads=len(keys)))
        if experts := whole.experts:
            width = len(self._columns(experts.intermediate_size))
            sizes = replace(sizes, experts=replace(experts, intermediate_size=width))
        if whole.linear_attention:
            keys, heads = self._linear_heads
            linear = replace(whole.linear_attention, num_key_heads=len(keys), num_heads=len(heads))
            sizes = replace(sizes, linear_attention=linear)
        return replace(sizes, intermediate_size=len(self._columns(whole.intermediate_size)))

    def apply(self, model: Any) -> Any:
        """Cuts the model in place, mostly to views, so that the rest of a weight is never read."""
        decoder = model.get_decoder()
        for layer, kind in zip(decoder.layers, self.whole.layer_types, strict=False):
            if kind == "linear_attention":
                self._shard_gated_delta_net(layer.linear_attn)
            else:
                self._shard_attention(layer.self_attn, self.whole.for_layer(kind))
            for module in layer.modules():
                if isinstance(down_proj := getattr(module, "down_proj", None), Tensor):
                    self._shard_experts(module)
                elif down_proj is not None:
                    self._shard_mlp(module)
        if self.rank:  # only rank 0's logits are used
            _keep_outputs(model.get_output_embeddings(), range(_COLUMNS_AT_ONCE))
        return model

    def _columns(self, width: int) -> range:
        return _expand(_part(_count_runs(width), self.rank, self.size), width // _count_runs(width))

    def _attention_heads(self, config: ModelConfig) -> tuple[range, range]:
        return _heads(config.num_kv_heads, config.num_heads, self.rank, self.size)

    @property
    def _linear_heads(self) -> tuple[range, range]:
        linear = self.whole.linear_attention
        assert linear
        return _heads(linear.num_key_heads, linear.num_heads, self.rank, self.size)

    def _shard_attention(self, module: Any, config: ModelConfig) -> None:
        (keys, heads), dim = self._attention_heads(config), config.head_dim
        _keep_outputs(
            module.q_proj, _expand(heads, dim * (1 + self.whole.architecture.attn_output_gate))
        )
        for name in ("k_proj", "v_proj"):
            if projection := getattr(module, name, None):
                _keep_outputs(projection, _expand(keys, dim))
        self._keep_inputs(module.o_proj, _expand(heads, dim))

    def _shard_gated_delta_net(self, module: Any) -> None:
        linear, (keys, heads) = self.whole.linear_attention, self._linear_heads
        assert linear
        key_dim, value_dim, width = (
            linear.key_dim,
            linear.value_dim,
            linear.num_key_heads * linear.key_dim,
        )
        q, k = _expand(keys, key_dim), _expand(keys, key_dim, width)
        for projection in (module.in_proj_qkv, module.conv1d):
            _keep_outputs(projection, q, k, _expand(heads, value_dim, 2 * width))
        for projection in (module.in_proj_a, module.in_proj_b):
            _keep_outputs(projection, heads)
        _keep_outputs(module.in_proj_z, _expand(heads, value_dim))
        module.A_log, module.dt_bias = (_rows(v, heads) for v in (module.A_log, module.dt_bias))
        self._keep_inputs(module.out_proj, _expand(heads, value_dim))

    def _shard_mlp(self, module: Any) -> None:
        columns = self._columns(width := module.down_proj.weight.shape[1])
        if hasattr(module, "gate_up_proj"):
            ups = _expand(columns, 1, width)
            _keep_outputs(module.gate_up_proj, columns, ups)
        else:
            _keep_outputs(module.gate_proj, columns)
            _keep_outputs(module.up_proj, columns)
        self._keep_inputs(module.down_proj, columns)

    def _shard_experts(self, module: Any) -> None:
        """Keeps some columns of every expert, so the ranks' work is equal under any routing."""
        columns = self._columns(module.down_proj.shape[2])
        span = slice(columns.start, columns.stop)
        lazy.cut(module, "gate_up_proj", lambda weight: weight.select_outputs(columns))
        lazy.cut(module, "down_proj", lambda weight: weight.select_inputs(columns))
        # This is still a view, with the gates' rows and the ups' on an axis of their own.
        module.gate_up_proj = nn.Parameter(
            module.gate_up_proj.unflatten(1, (2, -1))[:, :, span], False
        )
        module.down_proj = nn.Parameter(module.down_proj[:, :, span], False)

    def _keep_inputs(self, module: Any, columns: range) -> None:
        """Cuts a layer's inputs. The ranks' results are summed, so only rank 0 keeps the bias."""
        lazy.cut(module, "weight", lambda weight: weight.select_inputs(columns))
        module.weight = nn.Parameter(module.weight[:, columns.start : columns.stop], False)
        module.bias = None if self.rank else module.bias


def _rows(values: Tensor, *spans: range) -> nn.Parameter:
    parts = [values[span.start : span.stop] for span in spans]
    return nn.Parameter(torch.cat(parts) if parts[1:] else parts[0], False)


def _keep_outputs(module: Any, *spans: range) -> None:
    lazy.cut(module, "weight", lambda weight: weight.select_outputs(*spans))
    module.weight = _rows(module.weight, *spans)
    if getattr(module, "bias", None) is not None:
        module.bias = _rows(module.bias, *spans)


class ShardedWeights:
    """One rank's weights."""

    def __init__(self, whole: WeightSource, shard: Shard) -> None:
        self._whole, self._shard = whole, shard
        self.dtype, self.meta_model = whole.dtype, shard.apply(whole.meta_model)

    def load(self) -> Any:
        return self._shard.apply(self._whole.load())

    def release_pages(self) -> None:
        self._whole.release_pages()
