"""The native LanguageModel: one decoder for every family, built from transformers' modules."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from foveal.config.cache import CacheSpec
from foveal.config.model import LayerType, ModelConfig
from foveal.kernels.reference import AttentionMetadata
from foveal.models.interfaces import AllReduce, InputBatch, LayerCache, ModelInputs
from foveal.models.layers.attention import Attention, LayerInputs
from foveal.models.layers.gated_delta_net import GatedDeltaNet
from foveal.models.layers.linear import LinearFactory
from foveal.models.layers.mlp import MLP
from foveal.models.layers.norm import RMSNorm
from foveal.models.layers.rotary import RotaryEmbedding


class DecoderLayer:
    def __init__(
        self,
        module: Any,
        layer_type: LayerType,
        config: ModelConfig,
        linears: LinearFactory,
        all_reduce: AllReduce,
    ) -> None:
        self.layer_type, self._all_reduce = layer_type, all_reduce
        self._self_attn: Attention | GatedDeltaNet
        if layer_type == "linear_attention":
            self._self_attn = GatedDeltaNet(module.linear_attn, config, linears)
        else:
            self._self_attn = Attention(module.self_attn, config, linears)
        self._mlp = MLP(module.mlp, config, linears)

        def norm(name: str) -> RMSNorm:
            return RMSNorm(getattr(module, name), config, linears.kernels)

        pre_attn, post_attn, pre_mlp, post_mlp = config.architecture.norms
        self._pre_attn_norm, self._pre_mlp_norm = norm(pre_attn), norm(pre_mlp)
        self._post_attn_norm = norm(post_attn) if post_attn else None
        self._post_mlp_norm = norm(post_mlp) if post_mlp else None

    def __call__(
        self, residual: Tensor, hidden_states: Tensor | None, inputs: LayerInputs, cache: LayerCache
    ) -> Tensor:
        """Updates `residual` in place. Returns the MLP's output, which the next norm adds to it."""
        x = self._pre_attn_norm(residual, hidden_states)
        hidden_states = self._all_reduce(self._self_attn(x, inputs, cache))
        if self._post_attn_norm:
            hidden_states = self._post_attn_norm(hidden_states)
        x = self._pre_mlp_norm(residual, hidden_states)
        hidden_states = self._all_reduce(self._mlp(x))
        return self._post_mlp_norm(hidden_states) if self._post_mlp_norm else hidden_states


class Decoder:
    """Removes the language model from `hf_model` one layer at a time, as it builds its own.

    So two whole copies never exist. It calls `release_pages` whenever it has let some weights go.
    """

    def __init__(
        self,
        hf_model: Any,
        config: ModelConfig,
        linears: LinearFactory,
        all_reduce: AllReduce,
        release_pages: Callable[[], None],
    ) -> None:
        source, kernels = hf_model.get_decoder(), linears.kernels
        self.config, self._kernels = config, kernels
        self.cache_specs: Sequence[CacheSpec] = config.cache_specs

        table, head = source.embed_tokens.weight, hf_model.get_output_embeddings()
        # In float32 the table keeps its stored type, and rows are widened as they are looked up.
        table_dtype = None if kernels.dtype == torch.float32 else kernels.dtype
        self.embed_tokens: Tensor = table.to(kernels.device, table_dtype)
        head_weight = self.embed_tokens if head.weight is table else head.weight
        self._lm_head = linears.build(linears.from_tensors(head_weight, head.bias))
        hf_model.set_output_embeddings(None)
        del source.embed_tokens, table, head, head_weight
        scale = config.hidden_size**0.5 if config.architecture.scale_embeddings else 1
        self._embed_scale = torch.tensor(scale, dtype=kernels.activation_dtype).item()

        rotary, per_type = (
            source.rotary_emb.to(kernels.device),
            config.architecture.rope_per_layer_type,
        )
        self._rope_keys = {kind: kind if per_type else None for kind in config.layer_types}
        self._ropes = {
            key: RotaryEmbedding(rotary, config.max_positions, key)
            for key in self._rope_keys.values()
        }
        self._norm = RMSNorm(source.norm, config, kernels)
        self._layers = []
        for layer_type in config.layer_types:
            release_pages()
            self._layers.append(
                DecoderLayer(source.layers.pop(0), layer_type, config, linears, all_reduce)
            )

    def prepare_inputs(self, batch: InputBatch) -> ModelInputs:
        embeds = self.embed_tokens.index_select(0, batch.token_ids)
        embeds = embeds.to(self._kernels.activation_dtype)
        inputs = {"embeds": embeds if self._embed_scale == 1 else embeds * self._embed_scale}
        for key, rope in self._ropes.items():
            inputs[f"cos {key}"], inputs[f"sin {key}"] = rope(embeds, batch)
        if window := self.config.sliding_window:
            inputs["window_starts"] = (batch.token_indices + 1 - window).clamp_min(0)
        if batch.image_rows is not None and batch.image_embeds is not None:
            inputs["embeds"][batch.image_rows] = batch.image_embeds[:, 0].to(embeds.dtype)
            if batch.image_embeds.shape[1] > 1:
                inputs["image_rows"] = batch.image_rows
                inputs["deepstack_embeds"] = batch.image_embeds[:, 1:]
        return inputs

    def forward(
        self, inputs: ModelInputs, metadata: AttentionMetadata, caches: Sequence[LayerCache]
    ) -> Tensor:
        by_type = {kind: self._layer_inputs(kind, inputs, metadata) for kind in self._rope_keys}
        residual, hidden_states, deepstack = inputs["embeds"], None, inputs.get("deepstack_embeds")
        for i, (layer, cache) in enumerate(zip(self._layers, caches, strict=True)):
            hidden_states = layer(residual, hidden_states, by_type[layer.layer_type], cache)
            if deepstack is not None and i < deepstack.shape[1]:
                residual[inputs["image_rows"]] += deepstack[:, i]
        return self._norm(residual, hidden_states)

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        return self._lm_head(hidden_states)

    def _layer_inputs(
        self, layer_type: LayerType, inputs: ModelInputs, metadata: AttentionMetadata
    ) -> LayerInputs:
        if layer_type == "sliding_attention" and self.config.sliding_window:
            metadata = replace(metadata, key_starts=inputs["window_starts"])
        key = self._rope_keys[layer_type]
        return LayerInputs(inputs[f"cos {key}"], inputs[f"sin {key}"], metadata)
