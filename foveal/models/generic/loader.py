"""Loads a checkpoint into transformers' own model, and puts it on foveal's kernels."""

from collections.abc import Callable
from dataclasses import dataclass, replace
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
from foveal.models.generic.fusion import fuse
from foveal.models.generic.model import SplitModel
from foveal.models.generic.modules import find_decoder, place_rest, replace_linear
from foveal.models.generic.replay import Replayed
from foveal.models.generic.survey import Survey, survey_decoder
from foveal.models.interfaces import AllReduce, LanguageModel, VisionEncoder
from foveal.models.layers.linear import LinearFactory
from foveal.models.vision.splitter import Splitter
from foveal.models.weights import build_on_meta, open_weights


@dataclass(frozen=True, kw_only=True)
class _SurveyedConfig(ModelConfig):
    survey: Survey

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
        stated, self._quantization = read_model_config(hf_config), settings.quantization
        with refusing("its decoder cannot be run apart from the rest of it"):
            hollow = build_on_meta(load_hf_config(checkpoint), torch.float32)
            self._survey = survey_decoder(find_decoder(hollow))
        self.config: ModelConfig = _with_survey(stated, self._survey)
        self._num_linear_parameters = sum(m.weight.numel() for m in self._find_linears(hollow))
        table = hollow.get_input_embeddings().weight
        self._num_tied = table.numel() * bool(hollow.all_tied_weights_keys)
        if self._quantization and any(
            "experts" in name and weight.ndim == 3 for name, weight in hollow.named_parameters()
        ):
            raise ConfigError(
                f"{checkpoint.name} runs on the generic backend, which cannot quantise experts; "
                "leave --quantization out."
            )
        self.encoder_config = GenericEncoderConfig(checkpoint, hf_config)
        self._weights = open_weights(checkpoint, hf_config, settings.load_format)
        self.stored_dtype = self._weights.dtype

    def estimate_weight_bytes(self, kernels: Kernels) -> int:
        itemsize = LinearFactory(kernels, self._quantization).itemsize(self.stored_dtype)
        num_others = self._weights.num_parameters + self._num_tied - self._num_linear_parameters
        other_bytes = max(0, num_others) * kernels.activation_dtype.itemsize
        return self._num_linear_parameters * itemsize + other_bytes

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

        linears, decoder = LinearFactory(kernels, self._quantization), find_decoder(hf_model)
        for_text = {*decoder.modules(), hf_model.get_output_embeddings()}
        # A layer of another type is one that the model keeps in float32.
        movable = {m for m in self._find_linears(hf_model) if m.weight.dtype == self.stored_dtype}
        layers = {
            m for stack in hf_model.modules() if isinstance(stack, nn.ModuleList) for m in stack
        }
        for module in hf_model.modules():
            if module in layers:
                self._weights.release_pages()
            if module in movable and module in for_text:
                replace_linear(module, Replayed(linears.fuse(module), kernels), kernels)
            elif module in movable:
                linear = kernels.encoder_linear(*linears.read(module))
                replace_linear(module, partial(encode, linear, module.out_features), kernels)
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
