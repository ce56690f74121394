"""The native LanguageModel: one decoder for every family, built from transformers' modules."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from foveal.config.cache import CacheSpec
from foveal.config.model import LayerType, ModelConfig
from foveal.config.pooling import PoolingConfig
from foveal.kernels.reference import AttentionMetadata
from foveal.models.interfaces import AllReduce, InputBatch, LayerCache, ModelInputs
from foveal.models.layers.attention import LayerInputs, share_kv_scales
from foveal.models.layers.decoder_layer import DecoderLayer
from foveal.models.layers.embedding import Embedding
from foveal.models.layers.head import build_embedding_head, build_lm_head
from foveal.models.layers.linear import LinearFactory
from foveal.models.layers.norm import RMSNorm
from foveal.models.layers.per_layer_inputs import build_per_layer_inputs
from foveal.models.layers.rotary import RotaryEmbedding


class Decoder:
    """Runs any native family's decoder on the kernels.

    It takes the language model out of the store one layer at a time, so two copies never exist.
    """

    def __init__(
        self,
        config: ModelConfig,
        linears: LinearFactory,
        all_reduce: AllReduce,
        pooling: PoolingConfig | None = None,
        score_token_ids: tuple[int, ...] = (),
    ) -> None:
        store = linears.store
        kernels = linears.kernels
        source = store.model.get_decoder()
        self.config = config
        self.cache_specs: Sequence[CacheSpec] = config.cache_specs
        self._cache_indices = config.cache_indices
        self._pools_by_mean = pooling is not None and pooling.pooling_type == "mean"

        table = source.embed_tokens.weight
        head = store.model.get_output_embeddings()
        scale = config.hidden_size**0.5 if config.architecture.scale_embeddings else 1
        self.embed_tokens = Embedding(table, scale, kernels)
        self._loras = linears.loras
        table_name = store.name_of(source.embed_tokens)
        self._embed = self._loras.adapt_embedding(self.embed_tokens, table_name, kernels)
        if head and head.weight is table:  # a GPU then holds it once
            store.assign(head, "weight", self.embed_tokens.weight)
        if pooling and not pooling.is_reranker:
            self._head = build_embedding_head(linears)
        else:
            self._head = build_lm_head(config, linears, score_token_ids)
        del source.embed_tokens, table, head
        self._per_layer = None
        if config.per_layer_input_size:
            self._per_layer = build_per_layer_inputs(source, config, linears)

        rotary = source.rotary_emb.to(kernels.device)
        per_type = config.architecture.rope_per_layer_type
        self._rope_keys = {kind: kind if per_type else None for kind in config.layer_types}
        self._ropes = {
            key: RotaryEmbedding(rotary, config, key) for key in self._rope_keys.values()
        }
        self._norm = RMSNorm(source.norm.weight, config, kernels)
        first_borrower = len(config.layer_types) - config.num_kv_shared_layers
        for index in range(first_borrower, len(config.layer_types)):
            share_kv_scales(source.layers[self._cache_indices[index]], source.layers[index])
        self._layers = []
        for layer_type in config.layer_types:
            store.release_pages()
            layer = DecoderLayer(source.layers.pop(0), layer_type, config, linears, all_reduce)
            self._layers.append(layer)

    def prepare_inputs(self, batch: InputBatch) -> ModelInputs:
        # The head reads these too, if it runs after a graph that has replayed `forward`.
        self._loras.slots = batch.lora_slots
        embeds = self._embed(batch.token_ids)
        inputs = {"embeds": embeds}
        if batch.lora_slots is not None:
            inputs["lora_slots"] = batch.lora_slots
        for key, rope in self._ropes.items():
            inputs[f"cos {key}"], inputs[f"sin {key}"] = rope(embeds, batch)
        window = self.config.sliding_window
        if self.config.architecture.is_bidirectional:
            inputs |= _find_bidirectional_ranges(batch, window)
        elif window:
            inputs["window_starts"] = (batch.token_indices + 1 - window).clamp_min(0)
        if batch.image_rows is not None and batch.image_embeds is not None:
            embeds[batch.image_rows] = batch.image_embeds[:, 0].to(embeds.dtype)
            if batch.image_embeds.shape[1] > 1:
                inputs["image_rows"] = batch.image_rows
                inputs["deepstack_embeds"] = batch.image_embeds[:, 1:]
            if self.config.architecture.full_layers_are_causal:
                inputs["causal_ends"] = batch.token_indices + 1
        if self._per_layer:
            for i, layer_input in enumerate(self._per_layer(embeds, batch)):
                inputs[f"layer {i}"] = layer_input
        return inputs

    def forward(
        self, inputs: ModelInputs, metadata: AttentionMetadata, caches: Sequence[LayerCache]
    ) -> Tensor:
        hidden_states = self.run_layers(
            inputs, metadata, caches, keeps_all_rows=self._pools_by_mean
        )
        return metadata.queries.take_mean(hidden_states) if self._pools_by_mean else hidden_states

    def run_layers(
        self,
        inputs: ModelInputs,
        metadata: AttentionMetadata,
        caches: Sequence[LayerCache],
        keeps_all_rows: bool,
    ) -> Tensor:
        """Returns the final hidden state of every token, or of each sequence's last."""
        by_type = {kind: self.find_layer_inputs(kind, inputs, metadata) for kind in self._rope_keys}
        self._loras.slots = inputs.get("lora_slots")
        residual = inputs["embeds"]
        deepstack = inputs.get("deepstack_embeds")
        take_last = metadata.queries.take_last
        hidden_states = None
        for i, layer in enumerate(self._layers):
            cache = caches[self._cache_indices[i]]
            hidden_states = layer.attend(residual, hidden_states, by_type[layer.layer_type], cache)
            layer_input = inputs.get(f"layer {i}")
            added = deepstack[:, i] if deepstack is not None and i < deepstack.shape[1] else None
            if layer is self._layers[-1] and added is None and not keeps_all_rows:
                # No cache or logit depends on the other rows any more.
                self._loras.keep_rows(take_last)
                residual = take_last(residual)
                layer_input = None if layer_input is None else take_last(layer_input)
                output = layer.feed_forward(residual, take_last(hidden_states), layer_input)
                return self._norm(residual, output)
            hidden_states = layer.feed_forward(residual, hidden_states, layer_input)
            if added is not None:
                residual[inputs["image_rows"]] += added
        self._loras.keep_rows(take_last)
        hidden_states = self._norm(residual, hidden_states)
        return hidden_states if keeps_all_rows else take_last(hidden_states)

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        return self._head(hidden_states)

    def find_layer_inputs(
        self, layer_type: LayerType, inputs: ModelInputs, metadata: AttentionMetadata
    ) -> LayerInputs:
        slides = layer_type == "sliding_attention" and self.config.sliding_window
        if self.config.architecture.is_bidirectional:
            starts = inputs["window_starts"] if slides else metadata.key_starts
            ends = inputs["window_ends"] if slides else inputs["prompt_ends"]
            metadata = replace(metadata, key_starts=starts, key_ends=ends)
        elif slides:
            metadata = metadata.for_window(inputs["window_starts"])
        elif "causal_ends" in inputs:
            metadata = replace(metadata, key_ends=inputs["causal_ends"])
        key = self._rope_keys[layer_type]
        return LayerInputs(inputs[f"cos {key}"], inputs[f"sin {key}"], metadata)


def _find_bidirectional_ranges(batch: InputBatch, window: int | None) -> ModelInputs:
    """Returns the keys that each token attends to, when every chunk is a whole prompt."""
    queries = batch.metadata.queries
    ends = queries.repeat(queries.take_last(batch.metadata.key_ends))
    ranges = {"prompt_ends": ends}
    if window:  # it reaches this far on each side
        ranges["window_starts"] = (batch.token_indices - window).clamp_min(0)
        ranges["window_ends"] = torch.minimum(batch.token_indices + window + 1, ends)
    return ranges
