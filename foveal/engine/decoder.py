"""One decoder for every checkpoint, on our kernels, built from transformers' loaded modules."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from foveal.errors import ConfigError
from foveal.kernels.reference import Activation, Kernels, Linear, Paging

_ACTIVATIONS: dict[str, Activation] = {"silu": "silu", "gelu_pytorch_tanh": "gelu_tanh"}


@dataclass(frozen=True)
class Shape:
    num_layers: int
    hidden_size: int
    intermediate_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    vocab_size: int
    max_positions: int
    eps: float
    activation: Activation

    @classmethod
    def of(cls, model_config: Any) -> "Shape":
        config = model_config.get_text_config()
        if config.model_type != "llama" or config.hidden_act not in _ACTIVATIONS:
            raise ConfigError(
                f"A {config.model_type} decoder with {config.hidden_act} is not supported; use a "
                "checkpoint with a llama decoder."
            )
        return cls(
            num_layers=config.num_hidden_layers,
            hidden_size=config.hidden_size,
            intermediate_size=config.intermediate_size,
            num_heads=config.num_attention_heads,
            num_kv_heads=config.num_key_value_heads,
            head_dim=config.head_dim,
            vocab_size=config.vocab_size,
            max_positions=config.max_position_embeddings,
            eps=config.rms_norm_eps,
            activation=_ACTIVATIONS[config.hidden_act],
        )


def _fuse(kernels: Kernels, *modules: Any) -> Linear:
    """Linear layers with the same input, as one product."""
    weight = torch.cat([m.weight for m in modules]) if modules[1:] else modules[0].weight
    bias = None if modules[0].bias is None else torch.cat([m.bias for m in modules])
    return kernels.linear(weight, bias)


class Layer:
    def __init__(self, module: Any, shape: Shape, kernels: Kernels, num_blocks: int) -> None:
        attention, mlp = module.self_attn, module.mlp
        self.shape, self.kernels = shape, kernels
        self.scale = float(attention.scaling)
        self.attention_norm = kernels.place(module.input_layernorm.weight)
        self.qkv = _fuse(kernels, attention.q_proj, attention.k_proj, attention.v_proj)
        self.output = _fuse(kernels, attention.o_proj)
        self.mlp_norm = kernels.place(module.post_attention_layernorm.weight)
        self.gate_and_up = _fuse(kernels, mlp.gate_proj, mlp.up_proj)
        self.down = _fuse(kernels, mlp.down_proj)
        self.cache = kernels.allocate_cache(num_blocks, shape.num_kv_heads, shape.head_dim)

    def __call__(
        self, stream: Tensor, update: Tensor | None, cos: Tensor, sin: Tensor, paging: Paging
    ) -> Tensor:
        """Returns this layer's last update, which the next norm adds to `stream`."""
        kernels, shape = self.kernels, self.shape
        x = kernels.add_norm(stream, update, self.attention_norm, shape.eps)
        qkv = self.qkv(x).view(x.shape[0], -1, shape.head_dim)
        queries = kernels.rotate_and_cache(qkv, cos, sin, self.cache, paging.slots)
        update = self.output(kernels.attend(queries, self.cache, paging, self.scale))
        x = kernels.add_norm(stream, update, self.mlp_norm, shape.eps)
        return self.down(kernels.gate(self.gate_and_up(x), shape.activation))


class Decoder:
    """Takes the language model out of `model`, a layer at a time, so both never exist whole."""

    def __init__(self, model: Any, shape: Shape, kernels: Kernels, num_blocks: int) -> None:
        source = model.get_decoder()
        self.shape, self.kernels = shape, kernels
        self.head = _fuse(kernels, model.get_output_embeddings())
        model.set_output_embeddings(None)
        table = source.embed_tokens.weight.detach()
        is_widened = kernels.dtype == torch.float32  # which can wait until a row is looked up
        self.embeddings: Tensor = table.to(kernels.device, None if is_widened else kernels.dtype)
        self.rotary = source.rotary_emb.to(kernels.device)
        self.norm = kernels.place(source.norm.weight)
        self.layers = []
        while source.layers:
            self.layers.append(Layer(source.layers.pop(0), shape, kernels, num_blocks))
        del source.embed_tokens

    def embed(self, token_ids: Tensor) -> Tensor:
        return self.embeddings[token_ids].to(self.kernels.activation_dtype)

    def angles(self, stream: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """RoPE's cosines and sines, [tokens, pairs]. transformers repeats them for each half."""
        cos, sin = (t[0].chunk(2, -1)[0].contiguous() for t in self.rotary(stream, positions[None]))
        return cos, sin

    def __call__(self, stream: Tensor, cos: Tensor, sin: Tensor, paging: Paging) -> Tensor:
        """Embeddings [tokens, hidden], which are overwritten, to final hidden states."""
        update = None
        for layer in self.layers:
            update = layer(stream, update, cos, sin, paging)
        return self.kernels.add_norm(stream, update, self.norm, self.shape.eps)
