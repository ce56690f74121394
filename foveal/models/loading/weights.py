"""Loads transformers' model with its weights as they are stored, or with random ones."""

import ctypes
import mmap
import sys
from collections import Counter
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any, Protocol

import torch
import transformers
from safetensors.torch import load_file
from torch import Tensor, nn

from foveal.config.checkpoint import Checkpoint
from foveal.config.pretrained import load_hf_config
from foveal.config.quantization import AT_LOAD, QuantizationConfig, Scheme, read_quantization
from foveal.config.settings import Settings
from foveal.config.transformers_internals import keep_in_float32, no_init_weights
from foveal.errors import ConfigError, brief
from foveal.kernels.quantization import quantize
from foveal.kernels.weights import Weight, select_outputs
from foveal.models.loading import lazy
from foveal.models.loading.lazy import LazyWeight
from foveal.models.loading.lora import LoraMerger
from foveal.models.loading.tensors import SortedTensors
from foveal.utils import memory


class WeightSource(Protocol):
    dtype: torch.dtype  # of most of the dense ones
    meta_model: Any  # what `load` returns, without data

    def load(self) -> Any:
        """Returns transformers' model."""

    def release_pages(self) -> None:
        """Frees the memory that reading the weights has used so far."""


def open_weights(
    checkpoint: Checkpoint, hf_config: Any, settings: Settings
) -> tuple[WeightSource, Scheme | None]:
    """Returns the weights, and the scheme that `--quantization` rounds them to, if it does."""
    stated = read_quantization(checkpoint, settings.quantization)
    at_load = None if stated else AT_LOAD.get(settings.quantization or "")
    if settings.load_format == "dummy":
        return RandomWeights(hf_config, stated), at_load
    return StoredWeights(checkpoint, hf_config, stated), at_load


def build_on_meta(hf_config: Any, dtype: torch.dtype) -> Any:
    """Returns transformers' model on the meta device, where its weights have shapes but no data."""
    with torch.device("meta"):
        return _build(hf_config, dtype)


def _auto_class(hf_config: Any) -> Any:
    """Prefers the class with a vision tower, as some configs also have one for text alone."""
    if type(hf_config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def _build(hf_config: Any, dtype: torch.dtype) -> Any:
    return _auto_class(hf_config).from_config(hf_config, dtype=dtype, trust_remote_code=False)


class StoredWeights:
    """A checkpoint's files, with its adapter merged in.

    They are mapped, so a weight takes no memory until it is read.
    """

    def __init__(
        self, checkpoint: Checkpoint, hf_config: Any, quantization: QuantizationConfig | None
    ) -> None:
        self._name, self._files = checkpoint.name, checkpoint.weight_files()
        checkpoint.check_weights()
        stored = {name: t for file in self._files for name, t in load_file(file).items()}
        # An adapter may resize the vocabulary, but the base model is loaded as it was saved.
        self._hf_config = (
            load_hf_config(replace(checkpoint, adapter=None)) if checkpoint.adapter else hf_config
        )
        self.meta_model = build_on_meta(hf_config, torch.float32)
        self._tensors = SortedTensors(self._name, stored, self.meta_model, quantization)
        self._tensors.attach_to(self.meta_model)
        floats = {n: t for n, t in self._tensors.dense.items() if t.is_floating_point()}
        counts: Counter[torch.dtype] = Counter()
        for tensor in floats.values():
            counts[tensor.dtype] += tensor.numel()
        # Configs often state another type. Qwen3.5 has a few float32 tensors among bfloat16 ones.
        usual = max(counts, key=counts.__getitem__, default=torch.float32)
        self._unusual = {name for name, tensor in floats.items() if tensor.dtype != usual}
        self.dtype = self._base_dtype = usual if usual.itemsize == 2 else torch.float32
        self._merger: LoraMerger | None = None
        if checkpoint.adapter:
            self._merger = LoraMerger(checkpoint.adapter, self.meta_model)
            self._files.append(self._merger.path)
            if 2 * self._merger.num_merged > self.meta_model.num_parameters():
                self.dtype = torch.float32

    def load(self) -> Any:
        name = self._name
        try:
            with keep_in_float32({".".join(n.split(".")[-2:]) for n in self._unusual}):
                model, report = type(self.meta_model).from_pretrained(
                    None,
                    config=self._hf_config,
                    state_dict=self._tensors.state_dict(self._base_dtype),
                    dtype=self._base_dtype,
                    generation_config=transformers.GenerationConfig(),
                    ignore_mismatched_sizes=True,  # so that they are reported, and named below
                    output_loading_info=True,
                )
        except (OSError, RuntimeError, ValueError) as error:
            raise ConfigError(
                f"The weights of {name} do not fit its config ({brief(error)})."
            ) from error
        for key, stored, wanted in sorted(report["mismatched_keys"]):
            raise ConfigError(
                f"The weights of {name} do not fit its config: {key} has the shape {list(stored)}, "
                f"not {list(wanted)}."
            )
        if unused := sorted(report["unexpected_keys"]):  # such as scales, which change an answer
            raise ConfigError(
                f"{name} has {len(unused)} tensors that its model does not use, such as "
                f"{unused[0]}; check that its config files are the original ones."
            )
        if missing := sorted(report["missing_keys"]):  # transformers would fill them at random
            raise ConfigError(
                f"{name} lacks {len(missing)} of its weights, such as {missing[0]}; download the "
                "checkpoint again."
            )
        self._tensors.attach_to(model.requires_grad_(False).eval())
        if self._merger:
            self._merger.apply(model, self.release_pages)
        return model

    def release_pages(self) -> None:
        """Unmaps the files' pages that have been read, or each weight would be held twice.

        Nothing writes to them, so a page that is needed again is simply read again.
        """
        if sys.platform != "linux":
            return
        files = tuple(f" {path.resolve()}" for path in self._files)
        for line in Path("/proc/self/maps").read_text(errors="surrogateescape").splitlines():
            if line.endswith(files):
                start, end = (int(address, 16) for address in line.split()[0].split("-"))
                span = ctypes.c_void_p(start), ctypes.c_size_t(end - start)
                ctypes.CDLL(None).madvise(*span, mmap.MADV_DONTNEED)
        memory.trim()


class RandomWeights:
    """Random weights of the sizes and formats that the config states, the same every time."""

    def __init__(self, hf_config: Any, quantization: QuantizationConfig | None) -> None:
        self._hf_config, self._quantization = hf_config, quantization
        self.dtype: torch.dtype = hf_config.dtype or torch.bfloat16
        self.meta_model = self._with_packed_weights(build_on_meta(hf_config, self.dtype))

    def load(self) -> Any:
        with no_init_weights():  # and so the weights take no memory until they are written
            model = _build(self._hf_config, self.dtype).requires_grad_(False).eval()
        model.tie_weights()
        for name, weight in self._with_packed_weights(model).named_parameters():
            if not weight.is_meta:
                _fill(weight, is_scale=weight.ndim == 1 and name.endswith("weight"))
        for name, stored in model.state_dict(keep_vars=True).items():
            is_buffer = not isinstance(stored, nn.Parameter) and stored.is_floating_point()
            if is_buffer and stored.ndim == 1:  # such as Gemma 4's, which begin as empty memory
                _fill(stored, is_scale=not name.endswith("bias"))
        return model

    def release_pages(self) -> None:
        """Does nothing, as there are no files."""

    def _with_packed_weights(self, model: Any) -> Any:
        """Packs what the config does of the decoder and the head. The tools leave towers dense."""
        if not self._quantization:
            return model
        for_text = {*model.get_decoder().modules(), model.get_output_embeddings()}
        for path, module in model.named_modules():
            is_linear = type(module) is nn.Linear
            if module not in for_text or not (is_linear or lazy.has_usual_experts(module)):
                continue
            if not (scheme := self._quantization.scheme_of(path)):
                continue
            for name in ["weight"] if is_linear else ["gate_up_proj", "down_proj"]:
                *stacked, num_outputs, num_inputs = getattr(module, name).shape
                num_parts = 1 + (name == "gate_up_proj")
                shape = num_outputs // num_parts, num_inputs
                part = LazyWeight(shape, scheme, partial(_make_up, shape, scheme))
                lazy.attach(module, name, [[part] * num_parts] * (stacked[0] if stacked else 1))
        return model


@cache
def _noise() -> Tensor:
    """Drawing billions of numbers would take minutes, so these repeat. Their count is prime."""
    return 0.02 * torch.randn(1_000_003, generator=torch.Generator().manual_seed(0))


def _fill(weight: Tensor, is_scale: bool = False) -> Tensor:
    noise = _noise()[: weight.numel()] + 1 if is_scale else _noise()
    for part in weight.view(-1).split(len(noise)):
        part.copy_(noise[: len(part)])
    return weight


def _make_up(shape: tuple[int, int], scheme: Scheme) -> Weight:
    some = quantize(_fill(torch.empty(min(shape[0], 251), shape[1])), scheme)
    return select_outputs(some, torch.arange(shape[0]) % some.shape[0])
