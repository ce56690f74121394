"""Gemma's per-layer inputs: a small embedding of each token for each layer."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from foveal.config.model import ModelConfig
from foveal.models.interfaces import InputBatch
from foveal.models.layers.embedding import Embedding
from foveal.models.layers.linear import LinearFactory
from foveal.models.layers.norm import RMSNorm


class PerLayerEmbedding:
    """Mixes a table's row for the token with a projection of its main embedding."""

    def __init__(self, source: Any, config: ModelConfig, linears: LinearFactory) -> None:
        kernels = linears.kernels
        self._size = config.per_layer_input_size
        self._table = Embedding(source.embed_tokens_per_layer.weight, self._size**0.5, kernels)
        self._projection = linears.fuse(source.per_layer_model_projection)
        self._norm = RMSNorm(source.per_layer_projection_norm.weight, config, kernels)
        self._scale = config.hidden_size**-0.5
        self._pad_token_id = source.padding_idx
        del source.embed_tokens_per_layer, source.per_layer_model_projection

    def __call__(self, embeds: Tensor, batch: InputBatch) -> tuple[Tensor, ...]:
        """Returns [tokens, size] for each layer. `embeds` already holds the images."""
        token_ids = batch.token_ids
        if batch.image_rows is not None:
            token_ids = token_ids.index_fill(0, batch.image_rows, self._pad_token_id)
        projected = self._norm((self._projection(embeds) * self._scale).view(-1, self._size))
        mixed: Tensor = (projected.view(len(embeds), -1) + self._table(token_ids)) * 0.5**0.5
        return mixed.view(len(embeds), -1, self._size).transpose(0, 1).contiguous().unbind()


class PerLayerProjection:
    """Projects each token's embedding for each layer. Unlike Gemma, EmbeddingGemma has no table."""

    def __init__(self, source: Any, config: ModelConfig, linears: LinearFactory) -> None:
        whole = linears.read(source.ple.per_layer_model_projection)
        outputs = torch.arange(whole.weight.shape[0]).split(config.per_layer_input_size)
        self._projections = [linears.build(whole.select(part)) for part in outputs]
        # transformers divides by the root of the hidden size first, which only this eps can feel.
        unscaled = replace(config, rms_norm_eps=config.rms_norm_eps * config.hidden_size)
        self._norm = RMSNorm(source.ple.per_layer_projection_norm.weight, unscaled, linears.kernels)
        del source.ple

    def __call__(self, embeds: Tensor, batch: InputBatch) -> tuple[Tensor, ...]:
        return tuple(self._norm(projection(embeds)) for projection in self._projections)


def build_per_layer_inputs(
    source: Any, config: ModelConfig, linears: LinearFactory
) -> PerLayerEmbedding | PerLayerProjection:
    kind = PerLayerProjection if hasattr(source, "ple") else PerLayerEmbedding
    return kind(source, config, linears)


class PerLayerInput:
    """Gates one layer's input by the residual, and projects it to the residual's width."""

    def __init__(self, layer: Any, config: ModelConfig, linears: LinearFactory) -> None:
        self._kernels = linears.kernels
        self._activation = config.activation
        module = getattr(layer, "ple_block", layer)
        self._gate = linears.fuse(module.per_layer_input_gate)
        self._projection = linears.fuse(module.per_layer_projection)
        self._norm = RMSNorm(module.post_per_layer_input_norm.weight, config, self._kernels)

    def __call__(self, residual: Tensor, layer_input: Tensor) -> Tensor:
        self._kernels.apply_gates(layer_input, self._gate(residual), self._activation)
        return self._norm(self._projection(layer_input))
