"""Makes a WeightStore from a checkpoint's files, or from random numbers."""

from collections import Counter
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple, Protocol

import torch
import transformers
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from foveal.config.checkpoint import Checkpoint
from foveal.config.pretrained import load_hf_config
from foveal.config.quantization import AT_LOAD, QuantizationConfig, Scheme, read_quantization
from foveal.config.settings import Settings
from foveal.config.transformers_internals import keep_in_float32, no_init_weights
from foveal.errors import ConfigError, brief
from foveal.kernels.quantization import quantize
from foveal.kernels.weights import Weight, select_outputs
from foveal.models.loading.index import CheckpointIndex
from foveal.models.loading.lazy import LazyParts, LazyWeight
from foveal.models.loading.lora import LoraMerger
from foveal.models.loading.mapped import MappedFiles
from foveal.models.loading.store import EXPERT_MATRICES, WeightStore, list_matrices


class WeightSource(Protocol):
    """Where a model's weights come from."""

    dtype: torch.dtype  # of most of the dense ones
    meta_store: WeightStore  # with the shapes and schemes that `open_store` gives, and no data

    def open_store(self) -> WeightStore: ...


class ModelPart(NamedTuple):
    """Some of a checkpoint's tensors that transformers' own model leaves out."""

    model_class: type[PreTrainedModel]
    prefix: str  # of their names


def open_weights(
    checkpoint: Checkpoint,
    hf_config: PreTrainedConfig,
    settings: Settings,
    part: ModelPart | None = None,
) -> tuple[WeightSource, Scheme | None]:
    """Returns the weights, and the scheme that `--quantization` rounds them to, if it does."""
    quantization = read_quantization(checkpoint, settings.quantization)
    at_load = None if quantization else AT_LOAD.get(settings.quantization or "")
    if settings.load_format == "dummy":
        return RandomWeights(hf_config, quantization, part), at_load
    if part:  # no adapter has weights for it
        checkpoint = replace(checkpoint, adapter=None)
    return StoredWeights(checkpoint, hf_config, quantization, part), at_load


def build_on_meta(
    hf_config: PreTrainedConfig, dtype: torch.dtype, part: ModelPart | None = None
) -> PreTrainedModel:
    """Returns transformers' model on the meta device, where its weights have shapes but no data."""
    with torch.device("meta"):
        return _build(hf_config, dtype, part)


def _build(
    hf_config: PreTrainedConfig, dtype: torch.dtype, part: ModelPart | None
) -> PreTrainedModel:
    """Builds the class with a vision tower, as some configs also have one for text alone."""
    if part:
        return part.model_class(hf_config).to(dtype)
    if type(hf_config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        auto_class = transformers.AutoModelForImageTextToText
    elif type(hf_config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        auto_class = transformers.AutoModelForCausalLM
    else:  # it only embeds
        auto_class = transformers.AutoModel
    return auto_class.from_config(hf_config, dtype=dtype, trust_remote_code=False)


class StoredWeights:
    """A checkpoint's files, with its adapter merged in."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        hf_config: PreTrainedConfig,
        quantization: QuantizationConfig | None,
        part: ModelPart | None = None,
    ) -> None:
        checkpoint.check_weights()
        self._name = checkpoint.name
        self._files = MappedFiles()
        tensors: dict[str, Tensor] = {}
        for path in checkpoint.weight_files():
            tensors |= self._files.open(path)
        if part:
            tensors = {name: tensors[name] for name in tensors if name.startswith(part.prefix)}
        meta_model = build_on_meta(hf_config, torch.float32, part)
        self._index = CheckpointIndex(self._name, tensors, meta_model, quantization)
        self.meta_store = WeightStore(meta_model, self._index.lazy_weights)

        # Configs often state another type. Qwen3.5 has a few float32 tensors among bfloat16 ones.
        commonest, self._float32_suffixes = _find_dtypes(self._index.dense)
        self._base_dtype = commonest if commonest.itemsize == 2 else torch.float32
        self.dtype = self._base_dtype
        self._base_config = hf_config
        self._merger: LoraMerger | None = None
        if checkpoint.adapter:
            # An adapter may resize the vocabulary, but the base model is loaded as it was saved.
            self._base_config = load_hf_config(replace(checkpoint, adapter=None))
            self._merger = LoraMerger(checkpoint.adapter, meta_model)
            if 2 * self._merger.num_merged > meta_model.num_parameters():
                self.dtype = torch.float32

    def open_store(self) -> WeightStore:
        model = self._load_model()
        self._index.attach_kv_scales(model)
        store = WeightStore(model, self._index.lazy_weights, self._files.release_pages)
        if self._merger:
            self._merger.apply(store, self._files.open(self._merger.path))
        return store

    def _load_model(self) -> PreTrainedModel:
        """Has transformers rename and tie the dense tensors, which stay in their mapped files."""
        try:
            with keep_in_float32(self._float32_suffixes):
                model, report = type(self.meta_store.model).from_pretrained(
                    None,
                    config=self._base_config,
                    state_dict=self._index.state_dict(self._base_dtype),
                    dtype=self._base_dtype,
                    generation_config=transformers.GenerationConfig(),
                    ignore_mismatched_sizes=True,  # so that they are reported, and named below
                    output_loading_info=True,
                )
        except (OSError, RuntimeError, ValueError) as error:
            raise ConfigError(
                f"The weights of {self._name} do not fit its config ({brief(error)})."
            ) from error
        _check_report(self._name, report)
        return model.requires_grad_(False).eval()


def _find_dtypes(tensors: dict[str, Tensor]) -> tuple[torch.dtype, set[str]]:
    """Returns the commonest type, and the ends of the names of the tensors that have another.

    transformers renames tensors, and the last two parts of a name survive that.
    """
    floats = {name: tensor for name, tensor in tensors.items() if tensor.is_floating_point()}
    counts: Counter[torch.dtype] = Counter()
    for tensor in floats.values():
        counts[tensor.dtype] += tensor.numel()
    commonest = max(counts, key=counts.__getitem__, default=torch.float32)
    others = (name for name, tensor in floats.items() if tensor.dtype != commonest)
    return commonest, {".".join(name.split(".")[-2:]) for name in others}


def _check_report(name: str, report: dict[str, Any]) -> None:
    """Raises ConfigError unless `from_pretrained` matched every tensor with a parameter."""
    if report["mismatched_keys"]:
        key, stored, wanted = min(report["mismatched_keys"])
        raise ConfigError(
            f"The weights of {name} do not fit its config: {key} has the shape {list(stored)}, "
            f"not {list(wanted)}."
        )
    unused = report["unexpected_keys"]
    if unused:  # such as scales, which change an answer
        raise ConfigError(
            f"{name} has {len(unused)} tensors that its model does not use, such as "
            f"{min(unused)}; check that its config files are the original ones."
        )
    missing = report["missing_keys"]
    if missing:  # transformers would fill them at random
        raise ConfigError(
            f"{name} lacks {len(missing)} of its weights, such as {min(missing)}; download the "
            "checkpoint again."
        )


class RandomWeights:
    """Random weights of the sizes and formats that the config states, the same every time."""

    def __init__(
        self,
        hf_config: PreTrainedConfig,
        quantization: QuantizationConfig | None,
        part: ModelPart | None = None,
    ) -> None:
        self._part = part
        self._hf_config = hf_config
        self._quantization = quantization
        self.dtype: torch.dtype = hf_config.dtype or torch.bfloat16
        meta_model = build_on_meta(hf_config, self.dtype, part)
        self.meta_store = WeightStore(meta_model, self._make_packed_weights(meta_model))

    def open_store(self) -> WeightStore:
        with no_init_weights():  # and so the weights take no memory until they are written
            model = _build(self._hf_config, self.dtype, self._part).requires_grad_(False).eval()
        model.tie_weights()
        store = WeightStore(model, self._make_packed_weights(model))
        for name, weight in model.named_parameters():
            if not weight.is_meta:
                _fill(weight, is_scale=weight.ndim == 1 and name.endswith("weight"))
        for name, tensor in model.state_dict(keep_vars=True).items():
            is_buffer = not isinstance(tensor, nn.Parameter) and tensor.is_floating_point()
            if is_buffer and tensor.ndim == 1:  # such as Gemma 4's, which begin as empty memory
                _fill(tensor, is_scale=not name.endswith("bias"))
            elif name.endswith("token_ordering"):  # a Gemma 4 assistant's, which is empty too
                torch.arange(len(tensor), out=tensor)
        return store

    def load(self) -> PreTrainedModel:
        """Returns transformers' model with these weights, dense, to compare an engine with."""
        store = self.open_store()
        store.restore_rest()
        return store.model

    def _make_packed_weights(self, model: PreTrainedModel) -> dict[str, LazyParts]:
        """Packs what the config does of the decoder and the head. The tools leave towers dense."""
        if not self._quantization:
            return {}
        text_modules = set(model.get_decoder().modules()) | {model.get_output_embeddings()}
        weights = {}
        for path, module in model.named_modules():
            scheme = self._quantization.scheme_of(path) if module in text_modules else None
            if not scheme:
                continue
            for name in list_matrices(module):
                *stacked, num_outputs, num_inputs = getattr(module, name).shape
                num_parts = EXPERT_MATRICES.get(name, 1)
                num_experts = stacked[0] if stacked else 1
                shape = (num_outputs // num_parts, num_inputs)
                part = LazyWeight(shape, scheme, partial(_make_up, shape, scheme))
                weights[f"{path}.{name}"] = [[part] * num_parts] * num_experts
        return weights


@cache
def _noise() -> Tensor:
    """Returns a prime count of random numbers to repeat, as billions would take minutes to draw."""
    return 0.02 * torch.randn(1_000_003, generator=torch.Generator().manual_seed(0))


def _fill(weight: Tensor, is_scale: bool = False) -> Tensor:
    noise = _noise()[: weight.numel()] + 1 if is_scale else _noise()
    for part in weight.view(-1).split(len(noise)):
        part.copy_(noise[: len(part)])
    return weight


def _make_up(shape: tuple[int, int], scheme: Scheme) -> Weight:
    rows = quantize(_fill(torch.empty(min(shape[0], 251), shape[1])), scheme)
    return select_outputs(rows, torch.arange(shape[0]) % rows.shape[0])
