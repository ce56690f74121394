"""One decoder for every checkpoint, on our kernels, built from transformers' loaded modules."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from foveal.config.model import LayerType, ModelConfig
from foveal.engine.messages import Capacity
from foveal.engine.runner.input_batch import Batch
from foveal.kernels.reference import Kernels
from foveal.models.layers.attention import Attention, GatedDeltaNet, View, fuse, norm_weight

Views = Mapping[LayerType, View]


class DeepFeatures(NamedTuple):
    """What an image adds to its tokens after each of the first layers."""

    rows: Tensor
    levels: Tensor  # [rows, layers, hidden]


class Layer:
    def __init__(
        self, module: Any, kind: LayerType, shape: ModelConfig, kernels: Kernels, capacity: Capacity
    ) -> None:
        self.kind, self.shape, self.kernels = kind, shape, kernels
        self.mix: Callable[[Tensor, View], Tensor]
        if kind == "linear_attention":
            self.mix = GatedDeltaNet(module.linear_attn, shape, kernels, capacity.num_states)
        else:
            self.mix = Attention(module.self_attn, shape, kernels, capacity.num_blocks)
        mlp = module.mlp
        halves = (
            [mlp.gate_up_proj] if hasattr(mlp, "gate_up_proj") else [mlp.gate_proj, mlp.up_proj]
        )
        self.gate_and_up, self.down = fuse(kernels, *halves), fuse(kernels, mlp.down_proj)
        self.norms: list[Any] = [
            name and norm_weight(getattr(module, name), shape, kernels)
            for name in shape.architecture.norms
        ]

    def __call__(self, stream: Tensor, update: Tensor | None, view: View) -> Tensor:
        """Returns this layer's last update, which the next norm adds to `stream`."""
        kernels, eps = self.kernels, self.shape.rms_norm_eps
        before_mixer, after_mixer, before_mlp, after_mlp = self.norms
        update = self.mix(kernels.fused_add_rms_norm(stream, update, before_mixer, eps), view)
        if after_mixer is not None:
            update = kernels.fused_add_rms_norm(update, None, after_mixer, eps)
        x = kernels.fused_add_rms_norm(stream, update, before_mlp, eps)
        update = self.down(kernels.act_and_mul(self.gate_and_up(x), self.shape.activation))
        return (
            update
            if after_mlp is None
            else kernels.fused_add_rms_norm(update, None, after_mlp, eps)
        )


class Decoder:
    """Takes the language model out of `model`, a layer at a time, so both never exist whole.

    `tidy` is called each time that some of the model's weights have been let go.
    """

    def __init__(
        self,
        model: Any,
        shape: ModelConfig,
        kernels: Kernels,
        capacity: Capacity,
        tidy: Callable[[], None],
    ) -> None:
        source = model.get_decoder()
        self.shape, self.kernels = shape, kernels
        table, head = source.embed_tokens.weight, model.get_output_embeddings().weight
        is_widened = kernels.dtype == torch.float32  # which can wait until a row is looked up
        self.embeddings: Tensor = table.to(kernels.device, None if is_widened else kernels.dtype)
        self.head = kernels.linear(self.embeddings if head is table else head)
        scale = shape.hidden_size**0.5 if shape.architecture.scale_embeddings else 1
        self.embedding_scale = torch.tensor(scale, dtype=kernels.activation_dtype).item()
        model.set_output_embeddings(None)
        del source.embed_tokens, table, head
        self.rotary = source.rotary_emb.to(kernels.device)
        self._tables: dict[tuple[LayerType, ...], Tensor] = {}  # [2, positions, pairs]
        self.norm = norm_weight(source.norm, shape, kernels)
        self.layers = []
        for kind in shape.layer_types:
            tidy()
            self.layers.append(Layer(source.layers.pop(0), kind, shape, kernels, capacity))

    def embed(self, token_ids: Tensor) -> Tensor:
        rows = self.embeddings.index_select(0, token_ids).to(self.kernels.activation_dtype)
        return rows if self.embedding_scale == 1 else rows * self.embedding_scale

    def views(self, stream: Tensor, batch: Batch) -> Views:
        views: dict[LayerType, View] = {}
        for kind in dict.fromkeys(self.shape.layer_types):
            if self.shape.architecture.rope_per_layer_type:
                cos, sin = self._angles(stream, batch, kind)
            elif not views:
                cos, sin = self._angles(stream, batch)
            metadata = batch.metadata
            if kind == "sliding_attention" and (window := self.shape.sliding_window):
                metadata = replace(metadata, key_starts=(batch.indices + 1 - window).clamp_min(0))
            views[kind] = View(cos, sin, metadata)
        return views

    def __call__(self, stream: Tensor, views: Views, deep: DeepFeatures | None = None) -> Tensor:
        """Embeddings [tokens, hidden], which are overwritten, to final hidden states."""
        update = None
        for i, layer in enumerate(self.layers):
            update = layer(stream, update, views[layer.kind])
            if deep and i < deep.levels.shape[1]:
                stream[deep.rows] += deep.levels[:, i]
        return self.kernels.fused_add_rms_norm(stream, update, self.norm, self.shape.rms_norm_eps)

    def _angles(self, stream: Tensor, batch: Batch, *kind: LayerType) -> Tensor:
        """RoPE's cosines and sines, [2, tokens, pairs]. Those of text are looked up."""
        if len(batch.positions) > 1:
            return self._compute_angles(stream, batch.positions[:, None], kind)
        if kind not in self._tables or self._tables[kind].shape[1] <= batch.last_position:
            # Never past the model's own length, where dynamic RoPE would change its rates.
            length = min(2 * batch.last_position + 1, self.shape.max_positions)
            positions = torch.arange(length, device=stream.device)
            self._tables[kind] = self._compute_angles(stream, positions[None], kind)
        return self._tables[kind].index_select(1, batch.positions[0])

    def _compute_angles(
        self, stream: Tensor, positions: Tensor, kind: tuple[LayerType, ...]
    ) -> Tensor:
        # transformers repeats them for each half of a head.
        return torch.cat(self.rotary(stream, positions, *kind)).chunk(2, -1)[0].contiguous()
