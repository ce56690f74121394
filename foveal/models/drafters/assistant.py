"""Gemma 4's assistant: a few narrow layers that attend over the decoder's own KV cache."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from foveal.config.assistant import read_assistant_config
from foveal.config.cache import CacheSpec
from foveal.config.checkpoint import Checkpoint
from foveal.config.model import ModelConfig
from foveal.config.pretrained import load_hf_config
from foveal.config.quantization import AT_LOAD, read_quantization
from foveal.config.settings import Settings
from foveal.kernels import checks
from foveal.kernels.reference import AttentionMetadata, Kernels
from foveal.models.decoder import Decoder
from foveal.models.interfaces import (
    Drafter,
    InputBatch,
    LanguageModel,
    LayerCache,
    ModelInputs,
    on_one_rank,
)
from foveal.models.layers.attention import LayerInputs, share_kv_scales
from foveal.models.layers.decoder_layer import DecoderLayer
from foveal.models.layers.embedding import Embedding
from foveal.models.layers.linear import LinearFactory
from foveal.models.layers.norm import RMSNorm
from foveal.models.layers.rotary import RotaryEmbedding
from foveal.models.loading.store import WeightStore
from foveal.models.loading.weights import open_weights
from foveal.models.sizes import count_step_bytes, count_weight_bytes, list_schemes


class ClusteredHead:
    """Finds the best token in the clusters of the best centroids, and reads no other weights."""

    def __init__(self, model: Any, linears: LinearFactory) -> None:
        module = model.masked_embedding
        kernels = linears.kernels
        self._top_k = module.centroid_intermediate_top_k
        self._centroids = linears.exact.fuse(module.centroids)
        token_ids = module.token_ordering.long().view(module.num_centroids, -1)
        self._token_ids: Tensor = token_ids.to(kernels.device)
        self._weights = Embedding(model.get_input_embeddings().weight[token_ids], 1, kernels)

    def __call__(self, hidden_states: Tensor) -> Tensor:
        clusters = self._centroids(hidden_states).topk(self._top_k).indices
        weights = self._weights(clusters.flatten()).view(len(clusters), -1, hidden_states.shape[1])
        best = torch.bmm(weights, hidden_states[:, :, None]).argmax(1)
        return self._token_ids[clusters].flatten(1).gather(1, best)[:, 0]


class Assistant:
    """The Drafter of an assistant checkpoint. Every draft has the position of the last token."""

    has_own_cache = False

    def __init__(self, config: ModelConfig, linears: LinearFactory, decoder: Decoder) -> None:
        model = linears.store.model
        source = model.get_decoder()
        kernels = linears.kernels
        self._kernels = kernels
        self._embed_tokens = decoder.embed_tokens
        self._window = decoder.config.sliding_window or decoder.config.max_positions
        self._cache_indices = decoder.config.last_cache_indices
        rotary = source.rotary_emb.to(kernels.device)
        self._ropes = {kind: RotaryEmbedding(rotary, config, kind) for kind in config.layer_types}
        self._pre_projection = linears.high_precision.fuse(model.pre_projection)
        self._post_projection = linears.high_precision.fuse(model.post_projection)
        self._layers = [
            DecoderLayer(module, layer_type, config, linears, on_one_rank)
            for module, layer_type in zip(source.layers, config.layer_types, strict=True)
        ]
        self._norm = RMSNorm(source.norm.weight, config, kernels)
        self._choose_tokens: Callable[[Tensor], Tensor]
        if model.masked_embedding:
            self._choose_tokens = ClusteredHead(model, linears)
        else:
            lm_head = linears.high_precision.fuse(model.lm_head)
            self._choose_tokens = lambda output: kernels.find_largest(lm_head(output))[1]

    def prepare_inputs(self, batch: InputBatch) -> ModelInputs:
        embeds = self._embed_tokens(batch.token_ids)
        inputs = {
            "embeds": embeds,
            "hidden_states": batch.hidden_states_or_zeros(embeds),
            "window_starts": (batch.token_indices + 1 - self._window).clamp_min(0),
            "last_keys": batch.token_indices.clamp_min(1),  # its own token has no key yet
        }
        for kind, rope in self._ropes.items():
            inputs[f"cos {kind}"], inputs[f"sin {kind}"] = rope(embeds, batch)
        return inputs

    def forward(
        self, inputs: ModelInputs, metadata: AttentionMetadata, caches: Sequence[LayerCache]
    ) -> Tensor:
        metadata = replace(metadata, key_ends=inputs["last_keys"])
        joined = self._kernels.join([inputs["embeds"], inputs["hidden_states"]])
        residual = self._pre_projection(joined)
        hidden_states = None
        for layer in self._layers:
            kind = layer.layer_type
            keys = metadata
            if kind == "sliding_attention":
                keys = metadata.for_window(inputs["window_starts"])
            layer_inputs = LayerInputs(inputs[f"cos {kind}"], inputs[f"sin {kind}"], keys)
            cache = caches[self._cache_indices[kind]]
            attended = layer.attend(residual, hidden_states, layer_inputs, cache)
            hidden_states = layer.feed_forward(residual, attended, None)
        return self._norm(residual, hidden_states)

    def choose(self, output: Tensor) -> tuple[Tensor, Tensor]:
        return self._choose_tokens(output), self._post_projection(output)


class AssistantLoader:
    """The DrafterLoader of a checkpoint's `assistant`."""

    cache_specs: Sequence[CacheSpec] = ()

    def __init__(self, settings: Settings, checkpoint: Checkpoint) -> None:
        assistant = checkpoint.assistant
        assert assistant
        self.title = assistant.name
        self._config = read_assistant_config(checkpoint)
        self._target = ModelConfig.from_hf_config(load_hf_config(checkpoint))
        if settings.quantization not in AT_LOAD or read_quantization(assistant):
            settings = replace(settings, quantization=None)  # which names the decoder's format
        self._weights, self._at_load = open_weights(assistant, load_hf_config(assistant), settings)

    def estimate_weight_bytes(self, kernels: Kernels) -> int:
        return count_weight_bytes(self._weights, self._at_load, kernels)

    def count_draft_bytes(self, kernels: Kernels) -> float:
        reads_head = not self._weights.meta_store.model.masked_embedding
        return count_step_bytes(self._weights, self._at_load, kernels, reads_head=reads_head)

    def check_kernels(self, kernels: Kernels) -> None:
        checks.check_decoder(kernels, self._config, list_schemes(self._weights, self._at_load))

    def load(
        self, store: WeightStore, kernels: Kernels, build_decoder: Callable[[], Decoder]
    ) -> tuple[LanguageModel, Drafter]:
        drafter_store = self._weights.open_store()
        layers = drafter_store.model.get_decoder().layers
        for layer, layer_type in zip(layers, self._config.layer_types, strict=True):
            index = self._target.last_cache_indices[layer_type]
            share_kv_scales(store.model.get_decoder().layers[index], layer)
        decoder = build_decoder()
        linears = LinearFactory(drafter_store, kernels, self._at_load).for_decoder()
        assistant = Assistant(self._config, linears, decoder)
        drafter_store.release_pages()
        return decoder, assistant
