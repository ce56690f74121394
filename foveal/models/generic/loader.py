"""Loads a checkpoint into transformers' own model, and puts it on foveal's kernels."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from foveal.config.cache import CacheSpec
from foveal.config.checkpoint import Checkpoint
from foveal.config.generic import read_model_config, refusing
from foveal.config.model import ModelConfig
from foveal.config.pretrained import load_hf_config
from foveal.config.settings import Settings
from foveal.errors import ConfigError
from foveal.kernels.reference import Kernels, Linear
from foveal.models.generic.decoder import GenericDecoder
from foveal.models.generic.encoder import GenericEncoder, GenericEncoderConfig
from foveal.models.generic.experts import replace_experts
from foveal.models.generic.fusion import fuse
from foveal.models.generic.model import SplitModel
from foveal.models.generic.modules import find_decoder, place_rest, replace_linear
from foveal.models.generic.replay import Replayed
from foveal.models.generic.survey import Survey, survey_decoder
from foveal.models.interfaces import AllReduce, LanguageModel, VisionEncoder
from foveal.models.layers.linear import LinearFactory
from foveal.models.loading import lazy
from foveal.models.loading.weights import build_on_meta, open_weights
from foveal.models.sizes import count_weight_bytes, list_schemes
from foveal.models.vision.splitter import Splitter


@dataclass(frozen=True, kw_only=True)
class _SurveyedConfig(ModelConfig):
    survey: Survey = field(compare=False)

    @property
    def cache_specs(self) -> list[CacheSpec]:
        return self.survey.cache_specs


class GenericLoader:
    """The ModelLoader of any image-text model. It raises UnsupportedError for one it cannot run."""

    def __init__(self, settings: Settings, checkpoint: Checkpoint) -> None:
        if settings.tensor_parallel_size > 1:
            raise ConfigError(
                f"{checkpoint.name} runs on the generic backend, which cannot divide a model; "
                "leave --tensor-parallel-size out, or use --data-parallel-size."
            )
        hf_config = load_hf_config(checkpoint)
        stated = read_model_config(hf_config)
        with refusing("its decoder cannot be run apart from the rest of it"):
            hollow = build_on_meta(load_hf_config(checkpoint), torch.float32)
            self._survey = survey_decoder(find_decoder(hollow))
        self.config: ModelConfig = _with_survey(stated, self._survey)
        self.encoder_config = GenericEncoderConfig(checkpoint, hf_config)
        self._weights, self.at_load = open_weights(checkpoint, hf_config, settings)
        self.stored_dtype = self._weights.dtype
        self.schemes = list_schemes(self._weights, self.at_load)
        if self.schemes and any(
            "experts" in path and weight.ndim == 3 and not lazy.has_usual_experts(module)
            for path, module in hollow.named_modules()
            for weight in module.parameters(recurse=False)
        ):
            raise ConfigError(
                f"{checkpoint.name} has experts of a form that the generic backend cannot keep "
                "quantised; use its original checkpoint, without --quantization."
            )

    def estimate_weight_bytes(self, kernels: Kernels) -> int:
        return count_weight_bytes(self._weights, self.at_load, kernels, widens_others=True)

    def estimate_token_activations(self) -> int:
        return 4 * self.config.intermediate_size + 16 * self.config.hidden_size

    def load(
        self,
        kernels: Kernels,
        encoder_kernels: Kernels,
        all_reduce: AllReduce,
        pause: Callable[[], None],
    ) -> tuple[LanguageModel, VisionEncoder | None]:
        hf_model, splitter = self._weights.load(), Splitter(kernels, pause)
        self._replace_linears(hf_model, kernels, splitter, pause)
        for unreplaced in list(lazy.find_all(hf_model)):
            lazy.unpack(*unreplaced)
        place_rest(hf_model, kernels, self.stored_dtype, self._weights.release_pages)
        self._weights.release_pages()
        model = SplitModel(hf_model, kernels, self._survey.output_type)
        encoder = GenericEncoder(model, self.encoder_config, splitter)
        return GenericDecoder(model, self._survey, kernels), encoder

    def _find_linears(self, hf_model: Any) -> list[Any]:
        """Returns the linear layers that are called, and not only read for their weights."""
        decoder = find_decoder(hf_model).named_modules()
        unused = {module for name, module in decoder if name not in self._survey.called_linears}
        return [m for m in hf_model.modules() if type(m) is nn.Linear and m not in unused]

    def _replace_linears(
        self, hf_model: Any, kernels: Kernels, splitter: Splitter, pause: Callable[[], None]
    ) -> None:
        def encode(linear: Linear, width: int, x: Tensor) -> Tensor:
            pause()
            return splitter.linear(linear, width, x)

        linears, decoder = LinearFactory(kernels, self.at_load), find_decoder(hf_model)
        head = hf_model.get_output_embeddings()
        for_text = {*decoder.modules(), head}
        # A layer of another type is one that the model keeps in float32.
        movable = {m for m in self._find_linears(hf_model) if m.weight.dtype == self.stored_dtype}
        layers = {
            m for stack in hf_model.modules() if isinstance(stack, nn.ModuleList) for m in stack
        }
        for module in hf_model.modules():
            if module in layers:
                self._weights.release_pages()
            if module in movable and module in for_text:
                linear = (linears.sensitive if module is head else linears).fuse(module)
                replace_linear(module, Replayed(linear, kernels), kernels)
            elif module in movable:
                linear = linears.build_for_encoder(linears.read(module))
                replace_linear(module, partial(encode, linear, module.out_features), kernels)
            elif lazy.has_usual_experts(module):
                replace_experts(module, linears if module in for_text else linears.sensitive)
            elif module in for_text:
                fuse(module, movable, linears)


def _with_survey(stated: ModelConfig, survey: Survey) -> _SurveyedConfig:
    """Takes the sizes of the widest attention layer, at which the kernels are then checked."""
    widest = max(survey.attention, key=lambda call: call.spec.head_dim)
    return replace(
        _SurveyedConfig(**vars(stated), survey=survey),
        num_heads=widest.num_heads,
        num_kv_heads=widest.spec.num_kv_heads,
        head_dim=widest.spec.head_dim,
        sliding_window=max(call.spec.window or 0 for call in survey.attention) or None,
    )
