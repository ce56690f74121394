"""Merges a PEFT LoRA adapter into a WeightStore."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NoReturn

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from foveal.config.adapter import ADAPTER_WEIGHTS, MERGE_IT_YOURSELF, Adapter
from foveal.config.files import read_headers
from foveal.errors import ConfigError
from foveal.kernels.weights import Dense, dequantize
from foveal.models.loading.lazy import LazyWeight
from foveal.models.loading.names import Renamer
from foveal.models.loading.store import WeightStore

# What PEFT's wrappers add to a name. Trainers that save a plain state dict leave more of it in.
_WRAPPERS = re.compile(r"^base_model\.model\.|(?<=\.)(base_layer|modules_to_save(\.default)?)\.")
_LORA_KEY = re.compile(
    r"(?P<module>.+)\.lora_(embedding_)?(?P<role>A|B|magnitude_vector)"
    r"(\.default)?(\.weight|(?P<bias>(?<!_A)\.bias))?"
)
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_SAVE_EMBEDDINGS = "save it with save_embedding_layers=True, and its tokenizer beside it"


@dataclass
class _Update:
    """What the adapter does to one of the model's tensors."""

    # The adapter's tensors by role: "saved" replaces the base's, and "bias" is added to it.
    keys: dict[str, str] = field(default_factory=dict)
    saved_as: str = ""  # the module's name in training, which the config's patterns match


class LoraMerger:
    """Matches each of an adapter's tensors to the model's, or refuses it, before any is read."""

    def __init__(self, adapter: Adapter, meta_model: PreTrainedModel) -> None:
        self._adapter = adapter
        self.path = adapter.folder / ADAPTER_WEIGHTS
        header = read_headers([self.path], adapter.name)
        if not header:
            raise ConfigError(f"{ADAPTER_WEIGHTS} of {adapter.name} is empty; save it again.")
        self._shapes = {key: shape for key, (_, shape) in header.items()}
        self._vocab_size = meta_model.config.get_text_config().vocab_size
        renamer = Renamer(meta_model)
        self._state = renamer.state
        self._updates: dict[str, _Update] = {}
        for key in self._shapes:
            # PEFT may also save the module that one in modules_to_save replaces, and never runs it.
            if ".original_module." not in key:
                self._add(key, renamer)
        self.num_merged = 0  # the numbers that merging will compute
        for name, update in self._updates.items():
            module = meta_model.get_submodule(name.rpartition(".")[0])
            self._check(module, self._state[name], update)
            if update.saved_as:
                self.num_merged += self._state[name].numel()

    def apply(self, store: WeightStore, tensors: dict[str, Tensor]) -> None:
        """Merges the adapter's `tensors` into new weights, in float32.

        The base's are never edited: releasing pages would turn them back into the file's, and a
        tied output head would change with the embeddings. In 16 bits, a small update would be lost.
        """
        model = store.model
        self._resize(model)
        for full_name, update in self._updates.items():
            path, _, name = full_name.rpartition(".")
            module = model.get_submodule(path)
            parts = {role: tensors[key] for role, key in update.keys.items()}
            if "saved" in parts:
                store.assign(module, name, parts.pop("saved"))
            if parts:
                _merge_into(store, module, name, parts, self._adapter.scaling(update.saved_as))
        tied = model.all_tied_weights_keys
        if any(name in tied or name in tied.values() for name in self._updates):
            model.config.tie_word_embeddings = False
            model.config.get_text_config().tie_word_embeddings = False

    def _add(self, key: str, renamer: Renamer) -> None:
        """Files one of the adapter's tensors under the model's tensor that it changes."""
        name = _WRAPPERS.sub("", key)
        role = "saved"
        saved_as = ""
        if match := _LORA_KEY.fullmatch(name):
            saved_as = match["module"]
            role = "bias" if match["bias"] else match["role"]
            name = f"{saved_as}.bias" if match["bias"] else f"{saved_as}.weight"
        target = name if name in self._state else renamer.rename(name)
        if not target:
            self._refuse(f"has {key}, and its base model has no {name} to merge that into")
        update = self._updates.setdefault(target, _Update())
        other = update.keys.setdefault(role, key)
        if other != key and ".modules_to_save." not in other + key:  # those may be saved twice
            self._refuse(f"has both {other} and {key}")
        update.saved_as = saved_as or update.saved_as

    def _resize(self, model: PreTrainedModel) -> None:
        """Gives the model the adapter's vocabulary, for which it must have saved every tensor."""
        saved = {name for name, update in self._updates.items() if "saved" in update.keys}
        for name, tensor in model.state_dict().items():
            if name not in saved and tensor.shape != self._state[name].shape:
                self._refuse(f"resizes the vocabulary, but lacks {name}", _SAVE_EMBEDDINGS)
        if model.config.get_text_config().vocab_size != self._vocab_size:
            model.config.get_text_config().vocab_size = self._vocab_size
            model.get_input_embeddings().num_embeddings = self._vocab_size
            model.get_output_embeddings().out_features = self._vocab_size

    def _check(self, module: nn.Module, base: Tensor, update: _Update) -> None:
        """Refuses an update whose tensors are not those that the config and the module call for."""
        expected = {"saved": list(base.shape), "bias": list(base.shape)}
        if update.keys.keys() - expected.keys():
            is_convolution = isinstance(module, _CONVOLUTIONS) and module.groups == 1
            if not (isinstance(module, nn.Linear | nn.Embedding) or is_convolution):
                self._refuse(f"adapts {update.saved_as}, an unsupported {type(module).__name__}")
            outputs, *inputs = reversed(base.shape) if _is_table(module) else base.shape
            rank = int(self._adapter.rank(update.saved_as))
            ones = [1] * (len(inputs) - 1)
            needed = {"A": [rank, *inputs], "B": [outputs, rank, *ones]}
            if self._adapter.options.get("use_dora"):
                needed["magnitude_vector"] = [1, outputs, *ones] if ones else [outputs]
            missing = needed.keys() - update.keys.keys()
            if missing:
                self._refuse(f"lacks lora_{min(missing)} for {update.saved_as}", "save it again")
            expected |= needed
        for role, key in update.keys.items():
            if role not in expected:
                self._refuse(f"has {key}, though use_dora is off", "correct its config")
            shape = self._shapes[key]
            if shape != expected[role]:
                self._refuse(
                    f"has {key} of shape {shape}, where its config and its base model call for "
                    f"{expected[role]}",
                    f"check base_model_name_or_path. If training added tokens, {_SAVE_EMBEDDINGS}",
                )

    def _refuse(self, fault: str, remedy: str = MERGE_IT_YOURSELF) -> NoReturn:
        raise ConfigError(f"The adapter {self._adapter.name} {fault}; {remedy}.")


def _is_table(module: nn.Module) -> bool:
    """Says whether a module's weight is [inputs, outputs], as an embedding's is."""
    return isinstance(module, nn.Embedding)


def _merge_into(
    store: WeightStore, module: nn.Module, name: str, parts: dict[str, Tensor], scaling: float
) -> None:
    """Merges a linear layer's weight when it is read, and any other tensor now."""
    merge = partial(
        _merge,
        parts=parts,
        scaling=scaling,
        is_table=_is_table(module),
        release_pages=store.release_pages,
    )

    def merge_lazily(base: LazyWeight) -> LazyWeight:
        merged = base.then(lambda weight: Dense(merge(dequantize(weight))))
        return replace(merged, is_merged=True)

    if store.has(module, name):
        store.update(module, name, merge_lazily)
    else:
        store.assign(module, name, merge(getattr(module, name).detach()))


def _merge(
    base: Tensor,
    parts: dict[str, Tensor],
    scaling: float,
    is_table: bool,
    release_pages: Callable[[], None],
) -> Tensor:
    """Returns `base + scaling * B @ A`. DoRA then sets the norm of each output's weights."""
    merged = base.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
    release_pages()
    if "bias" in parts:
        return merged.add_(parts["bias"], alpha=scaling)
    matrix = merged.T if is_table else merged.view(len(merged), -1)
    matrix.addmm_(parts["B"].flatten(1).float(), parts["A"].flatten(1).float(), alpha=scaling)
    magnitudes = parts.get("magnitude_vector")
    if magnitudes is not None:
        matrix *= magnitudes.reshape(-1, 1) / torch.linalg.vector_norm(matrix, dim=1, keepdim=True)
    return merged
