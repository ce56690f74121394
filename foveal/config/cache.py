"""What each layer keeps between steps, and how much of it the engine allocates."""

from dataclasses import dataclass

BLOCK_SIZE = 16  # tokens in a KV block, and lanes in the CPU kernels' vector


@dataclass(frozen=True)
class AttentionSpec:
    """An attention layer keeps a key and a value for each token, in blocks."""

    num_kv_heads: int
    head_dim: int
    window: int | None = None  # the layer reads only this many tokens, so earlier blocks are freed


@dataclass(frozen=True)
class StateSpec:
    shape: tuple[int, ...]
    is_float32: bool = False  # otherwise it has the activations' type


@dataclass(frozen=True)
class RecurrentSpec:
    """A recurrent layer keeps a few tensors of fixed size for each sequence."""

    tensors: tuple[StateSpec, ...]


CacheSpec = AttentionSpec | RecurrentSpec


@dataclass(frozen=True)
class CacheConfig:
    """The sizes of the caches, and the longest sequence that they allow."""

    max_model_len: int
    num_blocks: int
    num_states: int = 0  # for a model with recurrent layers
    num_usual_blocks: int | None = None  # further blocks serve running sequences, not old prefixes
    window: int | None = None  # of the layers that have one, whose blocks are in a second pool
    num_window_blocks: int = 0
    num_usual_window_blocks: int | None = None
