"""Loads a checkpoint into foveal's own decoder, with transformers' vision tower beside it."""

from collections.abc import Callable
from typing import Any

from foveal.config.checkpoint import Checkpoint
from foveal.config.model import ModelConfig
from foveal.config.pretrained import load_hf_config
from foveal.config.settings import Settings
from foveal.kernels.reference import Kernels
from foveal.models.decoder import Decoder
from foveal.models.interfaces import AllReduce, LanguageModel, VisionEncoder
from foveal.models.layers.linear import LinearFactory
from foveal.models.loading.weights import open_weights
from foveal.models.sharding import Shard, ShardedWeights
from foveal.models.sizes import count_weight_bytes, list_schemes
from foveal.models.vision.encoder import TransformersEncoder
from foveal.models.vision.families import VISION_ADAPTERS


class NativeLoader:
    """The ModelLoader of the model types in `foveal.config.model.ARCHITECTURES`."""

    def __init__(self, settings: Settings, checkpoint: Checkpoint, rank: int) -> None:
        hf_config = load_hf_config(checkpoint)
        adapter = VISION_ADAPTERS.get(hf_config.model_type) if settings.takes_media else None
        self.encoder_config = adapter(checkpoint, hf_config) if adapter else None
        self.config = ModelConfig.from_hf_config(hf_config)
        self.weights, self.at_load = open_weights(checkpoint, hf_config, settings)
        self.stored_dtype = self.weights.dtype
        if settings.tensor_parallel_size > 1:
            shard = Shard(self.config, rank, settings.tensor_parallel_size)
            self.config, self.weights = shard.config, ShardedWeights(self.weights, shard)
        self._drop_unused(self.weights.meta_model)
        self.schemes = list_schemes(self.weights, self.at_load)

    def estimate_weight_bytes(self, kernels: Kernels) -> int:
        return count_weight_bytes(self.weights, self.at_load, kernels)

    def estimate_token_activations(self) -> int:
        config, mlp = self.config, 3 * self.config.intermediate_size
        if experts := config.experts:
            mlp += experts.top_k * (3 * experts.intermediate_size + config.hidden_size)
        per_layer_inputs = len(config.layer_types) * config.per_layer_input_size
        return mlp + 6 * config.hidden_size + 3 * per_layer_inputs

    def load(
        self,
        kernels: Kernels,
        encoder_kernels: Kernels,
        all_reduce: AllReduce,
        pause: Callable[[], None],
    ) -> tuple[LanguageModel, VisionEncoder | None]:
        hf_model, release_pages = self.weights.load(), self.weights.release_pages
        linears = LinearFactory(kernels, self.at_load)
        decoder = Decoder(hf_model, self.config, linears, all_reduce, release_pages)
        encoder = None
        if adapter := self.encoder_config:
            self._drop_unused(hf_model)
            linears = LinearFactory(encoder_kernels, self.at_load)
            encoder = TransformersEncoder(hf_model, adapter, linears, pause, release_pages)
        release_pages()
        return decoder, encoder

    def _drop_unused(self, hf_model: Any) -> None:
        """Removes the towers that will not run, so that they are neither read nor counted."""
        base, decoder = hf_model.base_model, hf_model.get_decoder()
        towers = (
            [] if base is decoder else [n for n, m in base.named_children() if m is not decoder]
        )
        for name in self.encoder_config.unused_modules if self.encoder_config else towers:
            setattr(base, name, None)
