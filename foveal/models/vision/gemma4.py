"""A layer of Gemma 4's vision tower, fused on the kernels.

transformers' own makes some forty passes over the patches, for its seven norms and its RoPE.
"""

from typing import Any

import torch
from torch import Tensor

from foveal.kernels.segments import Segments
from foveal.models.layers.linear import LinearFactory
from foveal.models.vision.splitter import Splitter


class Gemma4VisionLayer:
    """Stands in for the `forward` of a layer whose products are not clipped."""

    def __init__(self, layer: Any, linears: LinearFactory, splitter: Splitter) -> None:
        config = layer.config
        attention = layer.self_attn
        mlp = layer.mlp
        kernels = linears.kernels
        self._kernels = kernels
        self._splitter = splitter
        self._eps = config.rms_norm_eps
        self._num_heads = config.num_attention_heads
        self._head_dim = config.head_dim
        self._scale = float(attention.scaling)

        order = _neox_order(config.head_dim)
        outputs = torch.arange(self._num_heads * config.head_dim).view(self._num_heads, -1)
        outputs = outputs[:, order].flatten()
        self._qkv_proj = linears.fuse_for_encoder(
            linears.read(attention.q_proj.linear).select(outputs),
            linears.read(attention.k_proj.linear).select(outputs),
            linears.read(attention.v_proj.linear),
        )
        self._o_proj = linears.fuse_for_encoder(linears.read(attention.o_proj.linear))
        self._gate_up_proj = linears.fuse_for_encoder(
            linears.read(mlp.gate_proj.linear), linears.read(mlp.up_proj.linear)
        )
        self._down_proj = linears.fuse_for_encoder(linears.read(mlp.down_proj.linear))
        self._mlp_flops = 6 * config.hidden_size * config.intermediate_size

        q_norm = attention.q_norm.weight[order]
        k_norm = attention.k_norm.weight[order]
        head_norms = torch.stack([q_norm, k_norm, torch.ones_like(k_norm)])
        self._head_norms = kernels.place_float32(head_norms.repeat_interleave(self._num_heads, 0))
        self._pre_attn_norm = kernels.place_float32(layer.input_layernorm.weight)
        self._post_attn_norm = kernels.place_float32(layer.post_attention_layernorm.weight)
        self._pre_mlp_norm = kernels.place_float32(layer.pre_feedforward_layernorm.weight)
        self._post_mlp_norm = kernels.place_float32(layer.post_feedforward_layernorm.weight)

    def __call__(
        self, hidden_states: Tensor, position_embeddings: tuple[Tensor, Tensor], **_: Any
    ) -> Tensor:
        """Takes and returns [tiles, patches, hidden], which it overwrites."""
        num_tiles, num_patches, width = hidden_states.shape
        residual = hidden_states.contiguous().view(-1, width)
        segments = Segments.of([num_patches] * num_tiles, residual.device)
        attended = self._attend(
            self._norm(residual, self._pre_attn_norm), position_embeddings, segments
        )
        attended = self._splitter.linear(self._o_proj, width, attended)
        for rows in self._splitter.split_rows(len(residual), self._mlp_flops):
            self._feed_forward(residual[rows], attended[rows])
        return residual.view(hidden_states.shape)

    def _attend(self, x: Tensor, angles: tuple[Tensor, Tensor], segments: Segments) -> Tensor:
        qkv = self._splitter.linear(self._qkv_proj, 3 * self._num_heads * self._head_dim, x)
        qkv = qkv.view(len(x), -1, self._head_dim)
        self._kernels.rms_norm_heads(qkv, self._head_norms, self._eps)
        # transformers has each axis's angles twice.
        cos, sin = (table.view(len(x), 2, 2, -1)[:, :, 0].flatten(1) for table in angles)
        self._kernels.rotate(qkv, cos, sin, 2 * self._num_heads)
        q, k, v = qkv.chunk(3, dim=1)
        return self._splitter.attention(q, k, v, segments, self._scale).flatten(1)

    def _feed_forward(self, residual: Tensor, attended: Tensor) -> None:
        """Adds the attention's output to `residual`, and then the MLP's."""
        attended = self._norm(attended, self._post_attn_norm)
        x = self._kernels.fused_add_rms_norm(residual, attended, self._pre_mlp_norm, self._eps)
        x = self._down_proj(self._kernels.act_and_mul(self._gate_up_proj(x), "gelu_tanh"))
        residual += self._norm(x, self._post_mlp_norm)

    def _norm(self, x: Tensor, weight: Tensor) -> Tensor:
        return self._kernels.fused_add_rms_norm(x, None, weight, self._eps)


def can_fuse(config: Any) -> bool:
    """Says whether a tower's layers are the plain ones. Clipping has bounds for each product."""
    return (
        not config.use_clipped_linears
        and config.hidden_activation == "gelu_pytorch_tanh"
        and config.num_key_value_heads == config.num_attention_heads
    )


def _neox_order(head_dim: int) -> Tensor:
    """Returns an order of a head's dimensions in which the kernels' RoPE turns both axes at once.

    The tower pairs the quarters 0 with 1 and 2 with 3, and the kernels pair the two halves.
    """
    return torch.arange(head_dim).view(2, 2, -1).transpose(0, 1).flatten()
