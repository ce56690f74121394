"""Reads a decoder's sizes and architecture from its config.

The rest of foveal branches on these fields, and never on a model's name.
"""

from dataclasses import dataclass
from typing import Any, Literal

from foveal.config.cache import AttentionSpec, CacheSpec, RecurrentSpec, StateSpec

Activation = Literal["silu", "gelu_tanh"]
LayerType = Literal["full_attention", "sliding_attention", "linear_attention"]

_ACTIVATIONS: dict[str, Activation] = {"silu": "silu", "gelu_pytorch_tanh": "gelu_tanh"}
_UNSUPPORTED_OPTIONS = (
    *("attn_logit_softcapping", "final_logit_softcapping", "use_bidirectional_attention"),
)


@dataclass(frozen=True)
class Architecture:
    """The ways in which a decoder differs from Llama's."""

    # transformers' names for the norms before and after attention, then before and after the MLP.
    norms: tuple[str, str | None, str, str | None] = (
        *("input_layernorm", None, "post_attention_layernorm", None),
    )
    norm_offset: float = 0  # added to each stored norm weight
    use_qk_norm: bool = False  # queries and keys are normalised before RoPE
    attn_output_gate: bool = False  # the second half of each head of q_proj gates the output
    is_neox_style: bool = True  # RoPE pairs the two halves of a head, not adjacent dimensions
    rope_per_layer_type: bool = False  # sliding and full layers have different frequencies
    scale_embeddings: bool = False  # by the square root of the hidden size
    overflows_float16: bool = False


_QWEN3 = Architecture(use_qk_norm=True)
ARCHITECTURES = {
    **dict.fromkeys(
        ["llama", "mistral", "qwen2", "qwen2_vl_text", "qwen2_5_vl_text"], Architecture()
    ),
    "qwen3": _QWEN3,
    "qwen3_vl_text": _QWEN3,
    "qwen3_5_text": Architecture(norm_offset=1, use_qk_norm=True, attn_output_gate=True),
    "glm": Architecture(is_neox_style=False),
    "glm4": Architecture(
        (
            *("input_layernorm", "post_self_attn_layernorm"),
            *("post_attention_layernorm", "post_mlp_layernorm"),
        ),
        is_neox_style=False,
        overflows_float16=True,
    ),
    "gemma3_text": Architecture(
        (
            *("input_layernorm", "post_attention_layernorm"),
            *("pre_feedforward_layernorm", "post_feedforward_layernorm"),
        ),
        norm_offset=1,
        use_qk_norm=True,
        rope_per_layer_type=True,
        scale_embeddings=True,
        overflows_float16=True,
    ),
}


class UnsupportedError(Exception):
    """Refuses a model. Its text completes the sentence "The model is not supported, as..."."""


@dataclass(frozen=True)
class GatedDeltaNetConfig:
    """The sizes of a Gated DeltaNet layer, which keeps a matrix for each head in place of keys."""

    num_key_heads: int
    num_heads: int
    key_dim: int
    value_dim: int
    conv_kernel_size: int

    @property
    def conv_dim(self) -> int:
        return 2 * self.num_key_heads * self.key_dim + self.num_heads * self.value_dim

    @property
    def cache_spec(self) -> RecurrentSpec:
        conv_state = StateSpec((self.conv_kernel_size - 1, self.conv_dim))
        recurrent_state = StateSpec((self.num_heads, self.key_dim, self.value_dim), is_float32=True)
        return RecurrentSpec((conv_state, recurrent_state))


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    hidden_size: int
    intermediate_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    num_rotary_pairs: int
    layer_types: tuple[LayerType, ...] = ("full_attention",)
    sliding_window: int | None = None  # of the sliding layers
    linear_attention: GatedDeltaNetConfig | None = None
    vocab_size: int = 0
    max_positions: int = 0
    rms_norm_eps: float = 1e-6
    activation: Activation = "silu"
    architecture: Architecture = Architecture()

    @property
    def attention_spec(self) -> AttentionSpec:
        return AttentionSpec(self.num_kv_heads, self.head_dim)

    @property
    def cache_specs(self) -> list[CacheSpec]:
        """What each layer keeps between steps."""
        specs: dict[LayerType, CacheSpec] = {}
        if self.linear_attention:
            specs["linear_attention"] = self.linear_attention.cache_spec
        return [specs.get(layer_type, self.attention_spec) for layer_type in self.layer_types]

    @classmethod
    def from_hf_config(cls, hf_config: Any) -> "ModelConfig":
        config = hf_config.get_text_config()
        if config.model_type not in ARCHITECTURES:
            raise UnsupportedError(f"its decoder is of type {config.model_type}")
        activation = getattr(config, "hidden_activation", None) or config.hidden_act
        if activation not in _ACTIVATIONS:
            raise UnsupportedError(f"its activation is {activation}")
        for name in _UNSUPPORTED_OPTIONS:
            if getattr(config, name, None):
                raise UnsupportedError(f"it sets {name}")
        # longrope's angles change with a sequence's length, so no prefix could be cached.
        if config.rope_parameters.get("rope_type") == "longrope":
            raise UnsupportedError("its RoPE is of type longrope")

        sliding_window = getattr(config, "sliding_window", None)
        # Mistral has no layer_types. If it has a window, every layer uses it.
        slides = sliding_window and hasattr(type(config), "sliding_window")
        usual = ["sliding_attention" if slides else "full_attention"] * config.num_hidden_layers
        layer_types: Any = tuple(getattr(config, "layer_types", None) or usual)
        heads = config.num_attention_heads
        head_dim = getattr(config, "head_dim", None) or config.hidden_size // heads
        rotary_fraction = config.rope_parameters.get("partial_rotary_factor", 1)
        return cls(
            hidden_size=config.hidden_size,
            intermediate_size=config.intermediate_size,
            num_heads=heads,
            num_kv_heads=config.num_key_value_heads,
            head_dim=head_dim,
            num_rotary_pairs=int(head_dim * rotary_fraction) // 2,
            layer_types=layer_types,
            sliding_window=sliding_window if "sliding_attention" in layer_types else None,
            linear_attention=_gated_delta_net_config(config)
            if "linear_attention" in layer_types
            else None,
            vocab_size=config.vocab_size,
            max_positions=config.max_position_embeddings,
            rms_norm_eps=config.rms_norm_eps,
            activation=_ACTIVATIONS[activation],
            architecture=ARCHITECTURES[config.model_type],
        )


def _gated_delta_net_config(config: Any) -> GatedDeltaNetConfig:
    return GatedDeltaNetConfig(
        config.linear_num_key_heads,
        config.linear_num_value_heads,
        config.linear_key_head_dim,
        config.linear_value_head_dim,
        config.linear_conv_kernel_dim,
    )
