"""Loads a checkpoint into transformers' own model, and puts it on foveal's kernels."""

from collections.abc import Callable

import torch
from torch import nn
from transformers import PreTrainedModel

from foveal.config.checkpoint import Checkpoint
from foveal.config.generic import read_token_limits
from foveal.config.model import ModelConfig
from foveal.config.pretrained import load_hf_config
from foveal.config.settings import Settings
from foveal.errors import ConfigError, EngineError
from foveal.kernels import checks
from foveal.kernels.reference import Kernels
from foveal.models.generic.decoder import GenericDecoder
from foveal.models.generic.encoder import GenericEncoder, GenericEncoderConfig
from foveal.models.generic.experts import replace_experts
from foveal.models.generic.fusion import fuse
from foveal.models.generic.model import SplitModel
from foveal.models.generic.modules import find_decoder, on_last_axis, place_rest
from foveal.models.generic.support import trace_checkpoint
from foveal.models.interfaces import AllReduce, LanguageModel, ModelSpec, VisionEncoder
from foveal.models.layers.linear import LinearFactory, replace_forward
from foveal.models.loading.store import has_standard_experts
from foveal.models.loading.weights import build_on_meta, open_weights
from foveal.models.sizes import count_weight_bytes, list_schemes
from foveal.models.vision.tower import TowerConverter
from foveal.protocol.lora import PlacedLora

_ACTIVATIONS_PER_WIDTH = 32  # an allowance, as the layers' code is unknown


class GenericLoader:
    """The ModelLoader of any image-text model. It raises UnsupportedError for one it cannot run."""

    def __init__(self, settings: Settings, checkpoint: Checkpoint) -> None:
        if settings.tensor_parallel_size > 1:
            raise ConfigError(
                f"{checkpoint.name} runs on the generic backend, which cannot divide a model; "
                "leave --tensor-parallel-size out, or use --data-parallel-size."
            )
        hf_config = load_hf_config(checkpoint)
        limits = read_token_limits(hf_config)
        self._hidden_size = hf_config.get_text_config().hidden_size
        self._trace = trace_checkpoint(checkpoint)
        self.encoder_config = GenericEncoderConfig(checkpoint, hf_config)
        self._weights, self._at_load = open_weights(checkpoint, hf_config, settings)
        self.spec = ModelSpec(
            vocab_size=limits.vocab_size,
            max_positions=limits.max_positions,
            cache_specs=self._trace.cache_specs,
            num_layers=len(self._trace.cache_specs),
            activations_per_token=_ACTIVATIONS_PER_WIDTH * self._hidden_size,
            stored_dtype=self._weights.dtype,
            schemes=list_schemes(self._weights, self._at_load),
            # A graph on a CPU replays no torch operation, and transformers may read the device.
            eager_reason="the generic backend has no graphs",
            note="The generic backend runs this model, and agrees with its own forward pass",
        )
        if self.spec.schemes and _has_unusual_experts(build_on_meta(hf_config, torch.float32)):
            raise ConfigError(
                f"{checkpoint.name} has experts of a form that the generic backend cannot keep "
                "quantised; use its original checkpoint, without --quantization."
            )

    def estimate_weight_bytes(self, kernels: Kernels) -> int:
        return count_weight_bytes(self._weights, self._at_load, kernels, widens_others=True)

    def check_kernels(self, kernels: Kernels) -> None:
        """Checks the kernels on a plain decoder layer with the model's widest heads."""
        widest = max(self._trace.attention, key=lambda call: call.spec.head_dim)
        layer = ModelConfig(
            hidden_size=self._hidden_size,
            intermediate_size=4 * self._hidden_size,
            num_heads=widest.num_heads,
            num_kv_heads=widest.spec.num_kv_heads,
            head_dim=widest.spec.head_dim,
            num_rotary_pairs=1,
            sliding_window=self.spec.sliding_window,
        )
        checks.check_decoder(kernels, layer, self.spec.schemes)

    def load(
        self,
        kernels: Kernels,
        encoder_kernels: Kernels,
        all_reduce: AllReduce,
        pause: Callable[[], None],
    ) -> tuple[LanguageModel, VisionEncoder | None]:
        store = self._weights.open_store()
        model = SplitModel(store.model, kernels, self._trace.output_type)
        self._convert(LinearFactory(store, kernels, self._at_load).for_decoder(), pause)
        store.restore_rest()
        place_rest(store, kernels, self._weights.dtype)
        store.release_pages()
        encoder = GenericEncoder(model, self.encoder_config)
        return GenericDecoder(model, self._trace, kernels), encoder

    def load_lora(self, placed: PlacedLora) -> None:
        raise EngineError("The generic backend has no slots for adapters.", code="load_failed")

    def _convert(self, linears: LinearFactory, pause: Callable[[], None]) -> None:
        """Moves the linear layers, the experts and the tower's attention, to the kernels."""
        hf_model = linears.store.model
        tower = TowerConverter(linears, pause, is_native=False)
        head = hf_model.get_output_embeddings()
        text_modules = set(find_decoder(hf_model).modules()) | {head}
        movable = self._find_movable(hf_model)
        for _, module in linears.store.walk():
            is_text = module in text_modules
            if type(module) is nn.Linear and module not in movable:
                continue
            if has_standard_experts(module):
                replace_experts(module, linears if is_text else linears.high_precision)
            elif not is_text:
                tower.convert(module)
            elif module in movable:
                linear = (linears.high_precision if module is head else linears).fuse(module)
                replace_forward(module, on_last_axis(linear), linears.kernels)
            else:
                fuse(module, movable, linears)

    def _find_movable(self, hf_model: PreTrainedModel) -> set[nn.Linear]:
        """Returns the linear layers that the kernels can take over.

        That leaves out those that the model keeps in float32, or reads without calling them.
        """
        uncalled = {
            module
            for name, module in find_decoder(hf_model).named_modules()
            if name not in self._trace.called_linears
        }
        linears = {module for module in hf_model.modules() if type(module) is nn.Linear}
        if self._weights.dtype != torch.float32:
            linears = {module for module in linears if module.weight.dtype != torch.float32}
        return linears - uncalled


def _has_unusual_experts(model: PreTrainedModel) -> bool:
    return any(
        "experts" in path and weight.ndim == 3 and not has_standard_experts(module)
        for path, module in model.named_modules()
        for weight in module.parameters(recurse=False)
    )
