"""Chooses a rank's heads and MLP columns, and cuts a model's weights down to them."""

from dataclasses import dataclass, replace
from math import gcd
from typing import Any

import torch
from torch import Tensor, nn

from foveal.config.model import ModelConfig
from foveal.errors import ConfigError
from foveal.models.loading.store import WeightStore, has_standard_experts

_COLUMNS_AT_ONCE = 16  # so that a shard of the MLP still fills the kernels' vectors


@dataclass(frozen=True)
class Shard:
    """One rank's part of a decoder. Making one raises ConfigError if it cannot be divided so."""

    whole: ModelConfig
    rank: int
    size: int

    def __post_init__(self) -> None:
        whole = self.whole
        num_runs = _count_runs(whole.intermediate_size)
        if whole.experts:
            num_runs = min(num_runs, _count_runs(whole.experts.intermediate_size))
        counts = {"attention heads": whole.num_heads, "runs of MLP columns": num_runs}
        if whole.linear_attention:
            counts["recurrent heads"] = whole.linear_attention.num_heads
        fewest = min(counts, key=counts.__getitem__)
        max_size = counts[fewest]
        if self.size > max_size:
            raise ConfigError(
                f"--tensor-parallel-size {self.size} is more than the model's {max_size} {fewest}; "
                f"use a size from 1 to {max_size}."
            )
        # A rank's two kinds of layer need the same number of query heads.
        full = whole.full_attention
        if full and not (self._divides(full.num_kv_heads) and self._divides(whole.num_kv_heads)):
            raise ConfigError(
                f"--tensor-parallel-size {self.size} does not divide this model's layers of "
                f"{whole.num_kv_heads} and {full.num_kv_heads} KV heads alike; use a power of two."
            )

    @property
    def config(self) -> ModelConfig:
        """This rank's decoder, an ordinary one with fewer heads and columns."""
        whole = self.whole
        keys, heads = self._heads(whole.num_kv_heads, whole.num_heads)
        config = replace(
            whole,
            num_heads=len(heads),
            num_kv_heads=len(keys),
            intermediate_size=len(self._columns(whole.intermediate_size)),
        )
        if whole.full_attention:
            keys, _ = self._heads(whole.full_attention.num_kv_heads, whole.num_heads)
            full = replace(whole.full_attention, num_kv_heads=len(keys))
            config = replace(config, full_attention=full)
        if whole.experts:
            width = len(self._columns(whole.experts.intermediate_size))
            config = replace(config, experts=replace(whole.experts, intermediate_size=width))
        linear = whole.linear_attention
        if linear:
            keys, heads = self._heads(linear.num_key_heads, linear.num_heads)
            linear = replace(linear, num_key_heads=len(keys), num_heads=len(heads))
            config = replace(config, linear_attention=linear)
        return config

    def apply(self, store: WeightStore) -> None:
        """Cuts the weights in place. The other ranks' parts of a matrix are then never copied."""
        layers = store.model.get_decoder().layers
        for layer, layer_type in zip(layers, self.whole.layer_types, strict=False):
            if layer_type == "linear_attention":
                self._shard_gated_delta_net(store, layer.linear_attn)
            else:
                self._shard_attention(store, layer.self_attn, self.whole.for_layer(layer_type))
            for module in layer.modules():
                if has_standard_experts(module):
                    self._shard_experts(store, module)
                elif hasattr(module, "down_proj"):
                    self._shard_mlp(store, module)

    def shrink_head(self, store: WeightStore) -> None:
        """Leaves the other ranks a few outputs of the head, since only rank 0's logits are used."""
        if self.rank:
            _keep_outputs(store, store.model.get_output_embeddings(), range(_COLUMNS_AT_ONCE))

    def _divides(self, num_heads: int) -> bool:
        return num_heads % self.size == 0 or self.size % num_heads == 0

    def _columns(self, width: int) -> range:
        num_runs = _count_runs(width)
        return _expand(_part(num_runs, self.rank, self.size), width // num_runs)

    def _heads(self, num_keys: int, num_heads: int) -> tuple[range, range]:
        """Returns this rank's key heads, and the query or value heads that go with them."""
        group = num_heads // num_keys
        if self.size <= num_keys:
            keys = _part(num_keys, self.rank, self.size)
            return keys, _expand(keys, group)
        # With more ranks than key heads, several keep the same one and divide its group.
        key = next(key for key in range(num_keys) if self.rank in _part(self.size, key, num_keys))
        peers = _part(self.size, key, num_keys)
        in_group = _part(group, peers.index(self.rank), len(peers))
        return range(key, key + 1), _expand(in_group, 1, offset=key * group)

    def _shard_attention(self, store: WeightStore, module: Any, config: ModelConfig) -> None:
        keys, heads = self._heads(config.num_kv_heads, config.num_heads)
        dim = config.head_dim
        query_dim = 2 * dim if config.architecture.attn_output_gate else dim
        _keep_outputs(store, module.q_proj, _expand(heads, query_dim))
        for name in ("k_proj", "v_proj"):
            projection = getattr(module, name, None)
            if projection:
                _keep_outputs(store, projection, _expand(keys, dim))
        self._keep_inputs(store, module.o_proj, _expand(heads, dim))

    def _shard_gated_delta_net(self, store: WeightStore, module: Any) -> None:
        config = self.whole.linear_attention
        assert config
        keys, heads = self._heads(config.num_key_heads, config.num_heads)
        key_width = config.num_key_heads * config.key_dim
        q = _expand(keys, config.key_dim)
        k = _expand(keys, config.key_dim, offset=key_width)
        v = _expand(heads, config.value_dim, offset=2 * key_width)
        _keep_outputs(store, module.in_proj_qkv, q, k, v)
        _keep_outputs(store, module.conv1d, q, k, v)
        _keep_outputs(store, module.in_proj_a, heads)
        _keep_outputs(store, module.in_proj_b, heads)
        _keep_outputs(store, module.in_proj_z, _expand(heads, config.value_dim))
        module.A_log = _rows(module.A_log, heads)
        module.dt_bias = _rows(module.dt_bias, heads)
        self._keep_inputs(store, module.out_proj, _expand(heads, config.value_dim))

    def _shard_mlp(self, store: WeightStore, module: Any) -> None:
        width = module.down_proj.weight.shape[1]
        columns = self._columns(width)
        if hasattr(module, "gate_up_proj"):
            _keep_outputs(store, module.gate_up_proj, columns, _expand(columns, 1, offset=width))
        else:
            _keep_outputs(store, module.gate_proj, columns)
            _keep_outputs(store, module.up_proj, columns)
        self._keep_inputs(store, module.down_proj, columns)

    def _shard_experts(self, store: WeightStore, module: Any) -> None:
        """Keeps some columns of every expert, so the ranks' work is equal under any routing."""
        columns = self._columns(module.down_proj.shape[2])
        store.update(module, "gate_up_proj", lambda weight: weight.select_outputs(columns))
        store.update(module, "down_proj", lambda weight: weight.select_inputs(columns))

    def _keep_inputs(self, store: WeightStore, module: Any, columns: range) -> None:
        """Cuts a layer's inputs. The ranks' results are summed, so only rank 0 keeps the bias."""
        store.keep_inputs(module, columns)
        if self.rank:
            module.bias = None


def _keep_outputs(store: WeightStore, module: Any, *spans: range) -> None:
    if store.has(module):
        store.keep_outputs(module, *spans)
    else:  # a convolution
        module.weight = _rows(module.weight, *spans)
    if module.bias is not None:
        module.bias = _rows(module.bias, *spans)


def _rows(values: Tensor, *spans: range) -> nn.Parameter:
    rows = torch.cat([values[span.start : span.stop] for span in spans])
    return nn.Parameter(rows, requires_grad=False)


def _part(count: int, index: int, num_parts: int) -> range:
    """Divides `count` items. Later parts get the remainder, as rank 0 also has the output head."""
    return range(count * index // num_parts, count * (index + 1) // num_parts)


def _expand(items: range, width: int, offset: int = 0) -> range:
    """Returns the columns of some items that are each `width` wide."""
    return range(offset + items.start * width, offset + items.stop * width)


def _count_runs(width: int) -> int:
    return width // gcd(width, _COLUMNS_AT_ONCE)
