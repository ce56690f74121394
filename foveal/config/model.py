"""Reads a decoder's sizes and architecture from its config.

The rest of foveal branches on these fields, and never on a model's name.
"""

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Literal, NamedTuple, get_args

from foveal.config.cache import AttentionSpec, CacheSpec, RecurrentSpec, StateSpec
from foveal.config.families import FAMILIES, Architecture

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

Activation = Literal["silu", "gelu_tanh"]
LayerType = Literal["full_attention", "sliding_attention", "linear_attention"]

_ACTIVATIONS: dict[str, Activation] = {"silu": "silu", "gelu_pytorch_tanh": "gelu_tanh"}
# The config fields that are refused, unless an Architecture lists them in its `options`.
_UNSUPPORTED_OPTIONS = (
    "attn_logit_softcapping",
    "final_logit_softcapping",
    "use_bidirectional_attention",
)

ARCHITECTURES = {
    model_type: architecture
    for family in FAMILIES
    for model_type, architecture in family.decoders.items()
}


class UnsupportedError(Exception):
    """Refuses a model. Its text completes the sentence "The model is not supported, as..."."""


class TokenLimits(NamedTuple):
    """What the server checks a prompt's tokens against."""

    vocab_size: int
    max_positions: int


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


@dataclass(frozen=True)
class MoeConfig:
    """The sizes of a mixture of experts. `ModelConfig.intermediate_size` is any dense MLP's."""

    num_experts: int
    top_k: int
    intermediate_size: int
    has_shared_expert: bool = False


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """The sizes of a native decoder, from which its layers are built and its kernels checked."""

    hidden_size: int
    intermediate_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    num_rotary_pairs: int
    layer_types: tuple[LayerType, ...] = ("full_attention",)
    sliding_window: int | None = None  # of the sliding layers
    linear_attention: GatedDeltaNetConfig | None = None
    full_attention: AttentionSpec | None = None  # if those layers' heads differ from the others'
    num_kv_shared_layers: int = 0  # the last ones, which read earlier layers' keys and values
    experts: MoeConfig | None = None
    per_layer_input_size: int = 0  # of the embedding that each layer has for each token
    final_logit_softcapping: float | None = None
    vocab_size: int = 0
    max_positions: int = 0
    rms_norm_eps: float = 1e-6
    activation: Activation = "silu"
    architecture: Architecture = field(default_factory=Architecture)

    @property
    def attention_spec(self) -> AttentionSpec:
        return AttentionSpec(self.num_kv_heads, self.head_dim)

    def for_layer(self, layer_type: LayerType) -> "ModelConfig":
        """Returns this config with the heads of one kind of layer."""
        spec = self.full_attention
        if layer_type != "full_attention" or not spec:
            return self
        return replace(
            self,
            num_kv_heads=spec.num_kv_heads,
            head_dim=spec.head_dim,
            num_rotary_pairs=spec.head_dim // 2,
        )

    @property
    def cache_specs(self) -> list[CacheSpec]:
        """What each layer keeps between steps, up to those that share another's cache.

        A bidirectional model keeps nothing, so each kind of layer has one cache to work in.
        """
        if self.architecture.is_bidirectional:
            return [self.for_layer(kind).attention_spec for kind in self._kinds_of_layer]
        specs: dict[LayerType, CacheSpec] = {
            "full_attention": self.full_attention or self.attention_spec,
            "sliding_attention": replace(self.attention_spec, window=self.sliding_window),
        }
        if self.linear_attention:
            specs["linear_attention"] = self.linear_attention.cache_spec
        num_owners = len(self.layer_types) - self.num_kv_shared_layers
        return [specs[layer_type] for layer_type in self.layer_types[:num_owners]]

    @property
    def cache_indices(self) -> list[int]:
        """Which cache each layer reads. One that has none reads the last of its own kind."""
        if self.architecture.is_bidirectional:
            return [self._kinds_of_layer.index(kind) for kind in self.layer_types]
        num_owners = len(self.cache_specs)
        last = self.last_cache_indices
        borrowed = [last[kind] for kind in self.layer_types[num_owners:]]
        return [*range(num_owners), *borrowed]

    @property
    def last_cache_indices(self) -> dict[LayerType, int]:
        """The last cache of each kind of layer."""
        owners = self.layer_types[: len(self.cache_specs)]
        return {layer_type: index for index, layer_type in enumerate(owners)}

    @property
    def _kinds_of_layer(self) -> list[LayerType]:
        return list(dict.fromkeys(self.layer_types))

    @classmethod
    def from_hf_config(cls, hf_config: "PreTrainedConfig") -> "ModelConfig":
        """Reads a model's config. Raises UnsupportedError if the native decoder cannot run it."""
        config = hf_config.get_text_config()
        if config.model_type not in ARCHITECTURES:
            raise UnsupportedError(f"its decoder is of type {config.model_type}")
        activation = getattr(config, "hidden_activation", None) or config.hidden_act
        if activation not in _ACTIVATIONS:
            raise UnsupportedError(f"its activation is {activation}")
        architecture = ARCHITECTURES[config.model_type]
        _check_options(config, architecture)

        layer_types = _read_layer_types(config)
        sliding_window = None
        if "sliding_attention" in layer_types:
            sliding_window = getattr(config, "sliding_window", None)
        linear_attention = None
        if "linear_attention" in layer_types:
            linear_attention = _gated_delta_net_config(config)
        specs = _attention_specs(config, layer_types)
        spec = specs.get("sliding_attention") or specs[layer_types[-1]]
        full = specs.get("full_attention")
        experts = _moe_config(config)
        shared_size = getattr(config, "shared_expert_intermediate_size", None)
        rotary_fraction = config.rope_parameters.get("partial_rotary_factor", 1)
        return cls(
            hidden_size=config.hidden_size,
            intermediate_size=shared_size or config.intermediate_size,
            num_heads=config.num_attention_heads,
            num_kv_heads=spec.num_kv_heads,
            head_dim=spec.head_dim,
            num_rotary_pairs=int(spec.head_dim * rotary_fraction) // 2,
            layer_types=layer_types,
            sliding_window=sliding_window,
            linear_attention=linear_attention,
            full_attention=None if full == spec else full,
            num_kv_shared_layers=getattr(config, "num_kv_shared_layers", 0),
            experts=experts,
            per_layer_input_size=getattr(config, "hidden_size_per_layer_input", 0) or 0,
            final_logit_softcapping=getattr(config, "final_logit_softcapping", None),
            vocab_size=config.vocab_size,
            max_positions=read_max_positions(config),
            rms_norm_eps=config.rms_norm_eps,
            activation=_ACTIVATIONS[activation],
            architecture=architecture,
        )


def read_max_positions(config: "PreTrainedConfig") -> int:
    """Returns a decoder's context, which YaRN may stretch beyond what the config first stated."""
    rope = getattr(config, "rope_parameters", None) or {}
    length = config.max_position_embeddings
    if rope.get("rope_type") == "yarn" and rope.get("factor"):
        length = max(length, rope.get("original_max_position_embeddings", 0) * rope["factor"])
    return int(length)


def _check_options(config: "PreTrainedConfig", architecture: Architecture) -> None:
    for name in _UNSUPPORTED_OPTIONS:
        if getattr(config, name, None) and name not in architecture.options:
            raise UnsupportedError(f"it sets {name}")
    attends_both_ways = getattr(config, "use_bidirectional_attention", None) == "all"
    if attends_both_ways or not getattr(config, "is_causal", True):
        raise UnsupportedError("its attention is not causal")
    # longrope's angles change with a sequence's length, so no prefix could be cached.
    if config.rope_parameters.get("rope_type") == "longrope":
        raise UnsupportedError("its RoPE is of type longrope")


def _read_layer_types(config: "PreTrainedConfig") -> tuple[LayerType, ...]:
    layer_types = getattr(config, "layer_types", None)
    if not layer_types:  # as in Mistral. If it has a window, every layer uses it.
        slides = hasattr(type(config), "sliding_window") and config.sliding_window
        layer_type = "sliding_attention" if slides else "full_attention"
        layer_types = [layer_type] * config.num_hidden_layers
    unknown = set(layer_types) - set(get_args(LayerType))
    if unknown:
        raise UnsupportedError(f"it has layers of type {unknown.pop()}")
    return tuple(layer_types)


def _attention_specs(
    config: "PreTrainedConfig", layer_types: tuple[str, ...]
) -> dict[str, AttentionSpec]:
    """Returns the heads of each kind of layer, which transformers may state layer by layer."""
    specs: dict[str, AttentionSpec] = {}
    for index, layer_type in enumerate(layer_types):
        layer = config
        if getattr(config, "is_heterogeneous", False):
            layer = config.per_layer_config[index]
        head_dim = getattr(layer, "head_dim", None)
        head_dim = head_dim or layer.hidden_size // layer.num_attention_heads
        spec = AttentionSpec(layer.num_key_value_heads, head_dim)
        if specs.setdefault(layer_type, spec) != spec:
            raise UnsupportedError(f"its layers of type {layer_type} differ in their heads")
    return specs


def _moe_config(config: "PreTrainedConfig") -> MoeConfig | None:
    if not (getattr(config, "num_experts", None) and getattr(config, "enable_moe_block", True)):
        return None
    top_k = getattr(config, "top_k_experts", None) or getattr(config, "num_experts_per_tok", None)
    if not top_k:
        raise UnsupportedError(f"its decoder, of type {config.model_type}, has no experts")
    has_shared_expert = hasattr(config, "shared_expert_intermediate_size")
    return MoeConfig(config.num_experts, top_k, config.moe_intermediate_size, has_shared_expert)


def _gated_delta_net_config(config: "PreTrainedConfig") -> GatedDeltaNetConfig:
    return GatedDeltaNetConfig(
        num_key_heads=config.linear_num_key_heads,
        num_heads=config.linear_num_value_heads,
        key_dim=config.linear_key_head_dim,
        value_dim=config.linear_value_head_dim,
        conv_kernel_size=config.linear_conv_kernel_dim,
    )
