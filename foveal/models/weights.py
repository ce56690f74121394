"""Loads transformers' model with its weights as they are stored, or with random ones."""

import ctypes
import mmap
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from math import prod
from pathlib import Path
from typing import Any, Protocol

import torch
import transformers

from foveal.config.checkpoint import Checkpoint
from foveal.errors import ConfigError, brief

_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16}


class WeightSource(Protocol):
    num_parameters: int
    dtype: torch.dtype  # of most of them

    def load(self) -> Any:
        """Returns transformers' model."""

    def release_pages(self) -> None:
        """Frees the memory that reading the weights has used so far."""


def open_weights(checkpoint: Checkpoint, hf_config: Any, load_format: str) -> WeightSource:
    if load_format == "dummy":
        return RandomWeights(hf_config)
    return StoredWeights(checkpoint, hf_config)


def build_on_meta(hf_config: Any, dtype: torch.dtype) -> Any:
    """Returns transformers' model on the meta device, where its weights have shapes but no data."""
    with torch.device("meta"):
        return _build(hf_config, dtype)


def _auto_class(hf_config: Any) -> Any:
    if type(hf_config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def _build(hf_config: Any, dtype: torch.dtype) -> Any:
    return _auto_class(hf_config).from_config(hf_config, dtype=dtype, trust_remote_code=False)


class StoredWeights:
    """A checkpoint's files. They are mapped, so a weight takes no memory until it is read."""

    def __init__(self, checkpoint: Checkpoint, hf_config: Any) -> None:
        self._checkpoint, self._auto_class = checkpoint, _auto_class(hf_config)
        stored = self._checkpoint.list_weights()
        counts: Counter[str] = Counter()
        for kind, shape in stored.values():
            counts[kind] += prod(shape)
        # Configs often state another type. Qwen3.5 has a few float32 tensors among bfloat16 ones.
        usual = max(counts, key=counts.__getitem__, default="F32")
        self._unusual = {name for name, (kind, _) in stored.items() if kind != usual}
        self.num_parameters, self.dtype = counts.total(), _DTYPES.get(usual, torch.float32)

    def load(self) -> Any:
        name = self._checkpoint.name
        try:
            with _kept_in_float32(self._unusual):
                model, report = self._auto_class.from_pretrained(
                    self._checkpoint.folder,
                    dtype=self.dtype,
                    trust_remote_code=False,
                    output_loading_info=True,
                )
        except (OSError, RuntimeError, ValueError) as error:
            raise ConfigError(
                f"The weights of {name} do not fit its config ({brief(error)})."
            ) from error
        if missing := sorted(report["missing_keys"]):  # transformers would fill them at random
            raise ConfigError(
                f"{name} lacks {len(missing)} of its weights, such as {missing[0]}; download the "
                "checkpoint again."
            )
        return model.requires_grad_(False).eval()

    def release_pages(self) -> None:
        """Unmaps the files' pages that have been read, or each weight would be held twice.

        Nothing writes to them, so a page that is needed again is simply read again.
        """
        if sys.platform != "linux":
            return
        files = tuple(f" {path.resolve()}" for path in self._checkpoint.weight_files())
        for line in Path("/proc/self/maps").read_text(errors="surrogateescape").splitlines():
            if line.endswith(files):
                start, end = (int(address, 16) for address in line.split()[0].split("-"))
                span = ctypes.c_void_p(start), ctypes.c_size_t(end - start)
                ctypes.CDLL(None).madvise(*span, mmap.MADV_DONTNEED)


@contextmanager
def _kept_in_float32(names: set[str]) -> Iterator[None]:
    """Makes transformers load these tensors in float32.

    They match by suffix, as it renames them.
    """
    base = transformers.PreTrainedModel
    before = base._keep_in_fp32_modules_strict
    base._keep_in_fp32_modules_strict = {".".join(name.split(".")[-2:]) for name in names}
    try:
        yield
    finally:
        base._keep_in_fp32_modules_strict = before


class RandomWeights:
    """Random weights of the sizes and type that the config states. They are the same every time."""

    def __init__(self, hf_config: Any) -> None:
        self._hf_config = hf_config
        self.dtype: torch.dtype = hf_config.dtype or torch.bfloat16
        self.num_parameters: int = build_on_meta(hf_config, self.dtype).num_parameters()

    def load(self) -> Any:
        from transformers.initialization import no_init_weights

        with no_init_weights():
            model = _build(self._hf_config, self.dtype).requires_grad_(False).eval()
        model.tie_weights()
        # Drawing billions of numbers would take minutes, so noise repeats. Its length is prime, so
        # rows differ.
        noise = 0.02 * torch.randn(1_000_003, generator=torch.Generator().manual_seed(0))
        noise = noise.to(self.dtype)
        for name, weight in model.named_parameters():
            is_scale = weight.ndim == 1 and name.endswith("weight")
            for part in weight.view(-1).split(len(noise)):
                part.copy_(noise[: len(part)] + 1 if is_scale else noise[: len(part)])
        return model

    def release_pages(self) -> None:
        """Does nothing, as there are no files."""
