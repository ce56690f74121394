"""Loads a checkpoint into foveal's own decoder, with transformers' vision tower beside it."""

from collections.abc import Callable
from functools import partial

from foveal.config.checkpoint import Checkpoint
from foveal.config.families import NATIVE_TYPES
from foveal.config.model import ModelConfig
from foveal.config.pretrained import find_score_token_ids, load_hf_config
from foveal.config.quantization import AT_LOAD
from foveal.config.settings import Settings
from foveal.kernels import checks
from foveal.kernels.reference import Kernels
from foveal.models.decoder import Decoder
from foveal.models.drafters.registry import open_drafter
from foveal.models.interfaces import AllReduce, Drafter, LanguageModel, ModelSpec, VisionEncoder
from foveal.models.layers.linear import FOR_ENCODER, LinearFactory
from foveal.models.loading.store import WeightStore
from foveal.models.loading.weights import open_weights
from foveal.models.lora.slots import LoraSlots
from foveal.models.sharding import Shard
from foveal.models.sizes import (
    count_step_bytes,
    count_weight_bytes,
    find_expert_share,
    list_schemes,
)
from foveal.models.vision import adapters
from foveal.models.vision.encoder import TransformersEncoder
from foveal.protocol.lora import PlacedLora


class NativeLoader:
    """The ModelLoader of the families in `foveal.config.families`."""

    def __init__(self, settings: Settings, checkpoint: Checkpoint, rank: int) -> None:
        hf_config = load_hf_config(checkpoint)
        self._pooling = checkpoint.pooling
        self._embeds = self._pooling is not None and not self._pooling.is_reranker
        if self._embeds:  # its checkpoint may have no head, which is not missed if it is tied
            hf_config.tie_word_embeddings = True
        self.encoder_config: adapters.VisionAdapter | None = None
        adapter_name = NATIVE_TYPES[hf_config.model_type].vision_adapter
        if adapter_name and settings.takes_media:
            self.encoder_config = getattr(adapters, adapter_name)(checkpoint, hf_config)
        self.config = ModelConfig.from_hf_config(hf_config)
        self._score_token_ids = find_score_token_ids(checkpoint, self.config.vocab_size)
        self.weights, self._at_load = open_weights(checkpoint, hf_config, settings)
        if self.config.architecture.is_bidirectional and self._at_load == AT_LOAD["int8"]:
            self._at_load = FOR_ENCODER
        self._shard: Shard | None = None
        if settings.tensor_parallel_size > 1:
            self._shard = Shard(self.config, rank, settings.tensor_parallel_size)
            self.config = self._shard.config
        self._narrow(self.weights.meta_store)
        self._lora_slots = LoraSlots(settings, self.weights.meta_store.model)
        drafter = None
        if not self._pooling:
            drafter = open_drafter(settings, checkpoint, self.weights.meta_store)
        self._drafter_loader = drafter
        cache_specs = self.config.cache_specs
        if drafter:
            cache_specs += drafter.cache_specs
        self.spec = ModelSpec(
            vocab_size=self.config.vocab_size,
            max_positions=checkpoint.limit_context(self.config.max_positions),
            cache_specs=cache_specs,
            num_layers=len(self.config.layer_types),
            activations_per_token=_count_activations(self.config),
            stored_dtype=self.weights.dtype,
            schemes=list_schemes(self.weights, self._at_load),
            hidden_size=self.config.hidden_size,
            expert_share=find_expert_share(self.weights, self._at_load, self.config.experts),
            overflows_float16=self.config.architecture.overflows_float16,
            is_pooling=self._pooling is not None,
            is_bidirectional=self.config.architecture.is_bidirectional,
            eager_reason="it only pools" if self._pooling else None,
            drafter_title=drafter.title if drafter else None,
        )

    def estimate_weight_bytes(self, kernels: Kernels) -> int:
        num_bytes = count_weight_bytes(self.weights, self._at_load, kernels)
        if self._drafter_loader:
            num_bytes += self._drafter_loader.estimate_weight_bytes(kernels)
        return num_bytes + self._lora_slots.num_elements * kernels.activation_dtype.itemsize

    def estimate_draft_cost(self, kernels: Kernels) -> float:
        assert self._drafter_loader
        step_bytes = count_step_bytes(self.weights, self._at_load, kernels, self.config.experts)
        return self._drafter_loader.count_draft_bytes(kernels) / step_bytes

    def check_kernels(self, kernels: Kernels) -> None:
        checks.check_decoder(kernels, self.config, self.spec.schemes)
        loras = self._lora_slots.decoder
        if loras.num_slots:
            checks.check_lora(kernels, loras.num_slots, loras.max_rank)
        if self._drafter_loader:
            self._drafter_loader.check_kernels(kernels)

    def load(
        self,
        kernels: Kernels,
        encoder_kernels: Kernels,
        all_reduce: AllReduce,
        pause: Callable[[], None],
    ) -> tuple[LanguageModel, VisionEncoder | None]:
        store = self.open_store()
        slots = self._lora_slots
        linears = LinearFactory(store, kernels, self._at_load, loras=slots.decoder).for_decoder()
        build_decoder = partial(
            Decoder, self.config, linears, all_reduce, self._pooling, self._score_token_ids
        )
        if self._drafter_loader:
            decoder, self._drafter = self._drafter_loader.load(store, kernels, build_decoder)
        else:
            decoder = build_decoder()
        encoder = None
        if self.encoder_config:
            linears = LinearFactory(store, encoder_kernels, self._at_load, loras=slots.encoder)
            encoder = TransformersEncoder(self.encoder_config, linears, pause)
        store.release_pages()
        return decoder, encoder

    def get_drafter(self) -> Drafter:
        return self._drafter

    def load_lora(self, placed: PlacedLora) -> None:
        self._lora_slots.load(placed)

    def open_store(self) -> WeightStore:
        """Returns the weights that this rank will run."""
        store = self.weights.open_store()
        self._narrow(store)
        return store

    def _narrow(self, store: WeightStore) -> None:
        """Removes other ranks' parts and unused towers, so that they are not read or counted."""
        head = store.model.get_output_embeddings()
        if self._embeds and head:
            store.model.set_output_embeddings(None)
        if self._shard:
            self._shard.apply(store)
            if not self._pooling:
                self._shard.shrink_head(store)
        base = store.model.base_model
        decoder = store.model.get_decoder()
        if base is decoder:
            return
        unused = [name for name, child in base.named_children() if child is not decoder]
        if self.encoder_config:
            unused = list(self.encoder_config.unused_modules)
        for name in unused:
            setattr(base, name, None)


def _count_activations(config: ModelConfig) -> int:
    """Returns how many numbers the decoder holds at its peak, for each token."""
    mlp = 3 * config.intermediate_size
    if config.experts:
        per_expert = 3 * config.experts.intermediate_size + config.hidden_size
        mlp += config.experts.top_k * per_expert
    per_layer_inputs = len(config.layer_types) * config.per_layer_input_size
    if not config.architecture.is_bidirectional:  # they are mixed with a table's, and transposed
        per_layer_inputs *= 3
    return mlp + 6 * config.hidden_size + per_layer_inputs
