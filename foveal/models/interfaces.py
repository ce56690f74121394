"""The interfaces through which the engine uses a model."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor

from foveal.config.cache import AttentionSpec, CacheSpec
from foveal.config.quantization import Scheme
from foveal.kernels.reference import AttentionMetadata, Kernels
from foveal.protocol.lora import PlacedLora
from foveal.protocol.prompt import Tile

LayerCache = tuple[Tensor, ...]  # a KVCache, or the tensors of a RecurrentSpec
# The model chooses the names. In a batch without images, each tensor has one row for each token.
ModelInputs = dict[str, Tensor]
AllReduce = Callable[[Tensor], Tensor]  # sums a partial result over the tensor-parallel ranks


def on_one_rank(whole_sum: Tensor) -> Tensor:
    """The AllReduce of a model that is never divided."""
    return whole_sum


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    """What the engine knows of a language model before its weights are read."""

    vocab_size: int
    max_positions: int
    cache_specs: Sequence[CacheSpec]
    num_layers: int
    activations_per_token: int  # how many numbers the decoder holds at its peak
    stored_dtype: torch.dtype
    schemes: Sequence[Scheme] = ()  # of the weights that will be packed, the commonest first
    hidden_size: int = 0  # by which a draft's cost is judged. 0 is judged as a narrow model.
    expert_share: float = 0  # of the weights that one token reads
    overflows_float16: bool = False
    is_pooling: bool = False  # it embeds or scores each prompt, and generates nothing
    is_bidirectional: bool = False  # so each of its prompts has to be computed in one step
    eager_reason: str | None = None  # why its steps cannot be captured in graphs
    drafter_title: str | None = None  # if it has a drafter, and so a HasDrafter
    note: str | None = None  # a line for the start-up summary

    @property
    def sliding_window(self) -> int | None:
        """The longest window among the layers that have one."""
        attention = (spec for spec in self.cache_specs if isinstance(spec, AttentionSpec))
        return max((spec.window for spec in attention if spec.window), default=None)


@dataclass(frozen=True)
class InputBatch:
    """One step's tokens from all its sequences, end to end."""

    token_ids: Tensor  # [tokens]
    token_indices: Tensor  # [tokens] each token's index in its own sequence
    positions: Tensor  # [axes, tokens] for RoPE. After an image they may differ from the indices.
    max_position: int  # on the first axis. It is known here so that no tensor is read back.
    metadata: AttentionMetadata
    image_rows: Tensor | None = None  # the rows that hold image placeholders
    image_embeds: Tensor | None = None  # for those rows, as the VisionEncoder made them
    lora_slots: Tensor | None = None  # [tokens] of each one's adapter, or 0. None if all are 0.
    hidden_states: Tensor | None = None  # for a Drafter: those that predicted these tokens

    def hidden_states_or_zeros(self, embeds: Tensor) -> Tensor:
        """Returns zeros for a batch that only stands in for a real one, as in a graph's capture."""
        return torch.zeros_like(embeds) if self.hidden_states is None else self.hidden_states


class PagedModel(Protocol):
    """Layers that run on the engine's caches. A step calls the two methods in this order."""

    def prepare_inputs(self, batch: InputBatch) -> ModelInputs:
        """Does the look-ups, such as embeddings and RoPE angles, that a graph cannot capture."""

    def forward(
        self, inputs: ModelInputs, metadata: AttentionMetadata, caches: Sequence[LayerCache]
    ) -> Tensor:
        """Returns the final hidden state of each sequence's last token. It may overwrite `inputs`.

        A model that pools by the mean returns the mean of them all. The engine captures this call
        in graphs, and runs it on every tensor-parallel rank.
        """


class LanguageModel(PagedModel, Protocol):
    """A model whose caches the engine allocates, one for each of `cache_specs`.

    The head takes the adapters of the last `forward`.
    """

    cache_specs: Sequence[CacheSpec]

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        """Applies the head. An embedding model's gives vectors, and a reranker's a few logits."""


class Drafter(PagedModel, Protocol):
    """Guesses a LanguageModel's next token from its last token and hidden state, on its caches."""

    # If so, each draft token takes the next slot. Otherwise all have the place of the last token.
    has_own_cache: bool

    def choose(self, output: Tensor) -> tuple[Tensor, Tensor]:
        """Turns the result of `forward` into token ids, and hidden states for the next drafts."""


@runtime_checkable
class VerifiableModel(Protocol):
    """A LanguageModel that can also run without the engine, for the parity check at start-up."""

    def compute_reference_logits(self, inputs: Mapping[str, Any], answer: list[int]) -> Tensor:
        """Returns the logits before each token of `answer`, computed without the engine.

        `inputs` are what transformers' processor makes of the prompt.
        """


class VisionEncoder(Protocol):
    """Turns tiles into embeddings, with one row for each of a tile's placeholders."""

    def encode(self, tiles: list[Tile], lora_slot: int = 0) -> list[Tensor]:
        """Returns each tile's embeddings, made with the adapter in that slot if it is not 0."""

    def merge(self, tile: Tile, parts: list[Tensor]) -> Tensor:
        """Returns the embeddings of a tile that has parts, given those of its parts."""

    def encode_blank(self, num_pixels: int) -> None:
        """Encodes this many pixels in the way that takes the most memory, for the profile."""


class EncoderConfig(Protocol):
    """What is known of a vision encoder before its weights are read."""

    @property
    def head_dim(self) -> int: ...

    @property
    def overflows_float16(self) -> bool: ...

    @property
    def max_bidirectional_tokens(self) -> int:
        """The most image tokens that attend to each other, and so need to share one step."""

    def max_tile_pixels(self, max_tokens: int) -> int:
        """Returns the pixels in the largest tile of an image that has `max_tokens` or fewer."""

    def estimate_bytes_per_pixel(self, dtype: torch.dtype) -> float:
        """Returns the peak of the activations."""


class ModelLoader(Protocol):
    """One rank's model before its weights are read, so that one too large is refused early."""

    spec: ModelSpec

    @property
    def encoder_config(self) -> EncoderConfig | None: ...

    def estimate_weight_bytes(self, kernels: Kernels) -> int: ...

    def check_kernels(self, kernels: Kernels) -> None:
        """Raises ArithmeticError unless the kernels that the decoder calls equal the reference."""

    def load(
        self,
        kernels: Kernels,
        encoder_kernels: Kernels,
        all_reduce: AllReduce,
        pause: Callable[[], None],
    ) -> tuple[LanguageModel, VisionEncoder | None]:
        """Reads the weights. The encoder has to call `pause` often, so that decoding can go on."""

    def load_lora(self, placed: PlacedLora) -> None:
        """Reads an adapter into a slot of the decoder and the encoder that `load` has made."""


@runtime_checkable
class HasDrafter(Protocol):
    """A ModelLoader whose model may have a drafter. Its sizes count the drafter's."""

    def estimate_draft_cost(self, kernels: Kernels) -> float:
        """Returns the weights that a draft token reads, as a fraction of a decode step's."""

    def get_drafter(self) -> Drafter:
        """Returns the drafter that `load` has made."""
