"""Merges a PEFT LoRA adapter into a WeightStore."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from foveal.config.adapter import Adapter
from foveal.kernels.weights import Dense, dequantize
from foveal.models.loading.adapter_index import SAVE_EMBEDDINGS, AdapterIndex, is_table
from foveal.models.loading.lazy import LazyWeight
from foveal.models.loading.store import WeightStore


class LoraMerger:
    """Merges an adapter that is served as a model of its own."""

    def __init__(self, adapter: Adapter, meta_model: PreTrainedModel) -> None:
        self._adapter = adapter
        self._index = AdapterIndex(adapter, meta_model)
        self._updates = self._index.updates
        self._state = self._index.renamer.state
        self._vocab_size = meta_model.config.get_text_config().vocab_size
        self.path = self._index.path
        computed = [name for name, update in self._updates.items() if update.saved_as]
        self.num_merged = sum(self._state[name].numel() for name in computed)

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

    def _resize(self, model: PreTrainedModel) -> None:
        """Gives the model the adapter's vocabulary, for which it must have saved every tensor."""
        saved = {name for name, update in self._updates.items() if "saved" in update.keys}
        for name, tensor in model.state_dict().items():
            if name not in saved and tensor.shape != self._state[name].shape:
                self._index.refuse(f"resizes the vocabulary, but lacks {name}", SAVE_EMBEDDINGS)
        if model.config.get_text_config().vocab_size != self._vocab_size:
            model.config.get_text_config().vocab_size = self._vocab_size
            model.get_input_embeddings().num_embeddings = self._vocab_size
            model.get_output_embeddings().out_features = self._vocab_size


def _merge_into(
    store: WeightStore, module: nn.Module, name: str, parts: dict[str, Tensor], scaling: float
) -> None:
    """Merges a linear layer's weight when it is read, and any other tensor now."""
    merge = partial(
        _merge,
        parts=parts,
        scaling=scaling,
        is_transposed=is_table(module),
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
    is_transposed: bool,
    release_pages: Callable[[], None],
) -> Tensor:
    """Returns `base + scaling * B @ A`. DoRA then sets the norm of each output's weights."""
    merged = base.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
    release_pages()
    if "bias" in parts:
        return merged.add_(parts["bias"], alpha=scaling)
    matrix = merged.T if is_transposed else merged.view(len(merged), -1)
    matrix.addmm_(parts["B"].flatten(1).float(), parts["A"].flatten(1).float(), alpha=scaling)
    magnitudes = parts.get("magnitude_vector")
    if magnitudes is not None:
        matrix *= magnitudes.reshape(-1, 1) / torch.linalg.vector_norm(matrix, dim=1, keepdim=True)
    return merged
