"""Checks that an adapter can run unmerged beside a base model, and describes it for the engine."""

from dataclasses import fields, replace
from functools import cached_property
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn
from transformers import AutoProcessor

from foveal.config.adapter import ADAPTER_WEIGHTS, Adapter
from foveal.config.checkpoint import Checkpoint, is_whole_model
from foveal.config.files import read_headers
from foveal.config.overlay import find_added_tokens, find_new_template
from foveal.config.pretrained import check_adapter_config, load_hf_config, load_pretrained
from foveal.config.sentence_transformers import MODULES
from foveal.config.settings import MAX_LORA_RANK, Settings
from foveal.errors import quoted
from foveal.models.loading.adapter_index import AdapterIndex, Update
from foveal.models.loading.names import Renamer
from foveal.models.loading.weights import build_on_meta
from foveal.models.vision.tower import is_patch_embedding
from foveal.protocol.lora import FileStamp, Lora, LoraPair

_SERVE_IT_MERGED = "serve it as a MODEL of its own, which merges it into a copy of its base"
_OPTIONS_BY_ROLE = {
    "magnitude_vector": "DoRA",
    "bias": "lora_bias",
    "saved": "modules_to_save or bias",
}
_ROWS_COMPARED = 4096


class LoraChecker:
    """Refuses whatever of an adapter the engine would not apply, and names it."""

    def __init__(self, settings: Settings, checkpoint: Checkpoint) -> None:
        self._settings = settings
        self._checkpoint = checkpoint
        self._model = build_on_meta(load_hf_config(checkpoint), torch.float32)
        self._text_modules = set(self._model.get_decoder().modules())
        self._text_modules.add(self._model.get_output_embeddings())

    def check(self, adapter: Adapter, name: str) -> Lora:
        """Returns what requests for the adapter carry, or raises ConfigError."""
        path = adapter.folder / ADAPTER_WEIGHTS
        try:
            stamp = FileStamp.of(path)
            index = AdapterIndex(adapter, self._model)
            self._check_model_files(index)
            self._check_prompt_files(index)
            with safe_open(path, "pt") as stored:
                pairs = self._find_pairs(index, stored)
        except (OSError, SafetensorError) as error:
            raise adapter.damaged() from error
        modules = {self._model.get_submodule(module_name) for module_name in pairs}
        return Lora(name, path, stamp, pairs, not modules <= self._text_modules)

    def _check_model_files(self, index: AdapterIndex) -> None:
        """Refuses an adapter whose folder describes another model than the base."""
        adapter = index.adapter
        check_adapter_config(adapter, self._checkpoint)
        if is_whole_model(adapter.name, adapter.folder):
            index.refuse("has a whole model's weights beside it, for its base", _SERVE_IT_MERGED)
        base_pooling = self._checkpoint.pooling
        if base_pooling and (adapter.folder / MODULES).is_file():
            pooling = replace(self._checkpoint, adapter=adapter).find_pooling(self._settings)
            for field in fields(base_pooling):
                if getattr(pooling, field.name) != getattr(base_pooling, field.name):
                    fault = f"differs from its base in sentence-transformers' {field.name}"
                    index.refuse(fault, _SERVE_IT_MERGED)

    def _check_prompt_files(self, index: AdapterIndex) -> None:
        """Refuses an adapter whose prompts would differ from those that it was trained on."""
        folder = index.adapter.folder
        with self._checkpoint.pretrained_folder() as base_folder:
            template = find_new_template(base_folder, folder)
            tokens = find_added_tokens(folder) - find_added_tokens(base_folder)
        if tokens:
            tokens -= self._base_added_tokens
        if template and not self._settings.chat_template:
            index.refuse(
                "has a chat template of its own, and adapters share their base's",
                f"choose one for them all with --chat-template, or {_SERVE_IT_MERGED}",
            )
        if tokens:
            index.refuse(
                f"adds the token {quoted(min(tokens))}, and adapters share their base's tokenizer",
                _SERVE_IT_MERGED,
            )

    def _find_pairs(self, index: AdapterIndex, stored: safe_open) -> dict[str, LoraPair]:
        pairs = {}
        for name, update in index.updates.items():
            for role, key in update.keys.items():
                # PEFT saves an embedding or a head whole beside its A and B, though it is frozen.
                is_unchanged = role == "saved" and self._equals_base(name, stored.get_tensor(key))
                if role not in ("A", "B") and not is_unchanged:
                    index.refuse(
                        f"has {key}, from {_OPTIONS_BY_ROLE[role]}, and only lora_A and lora_B "
                        "can be applied beside other adapters",
                        _SERVE_IT_MERGED,
                    )
            if "A" in update.keys:
                module_name = name.removesuffix(".weight")
                self._check_pair(index, update, self._model.get_submodule(module_name), stored)
                scaling = index.adapter.scaling(update.saved_as)
                pairs[module_name] = LoraPair(update.keys["A"], update.keys["B"], scaling)
        return pairs

    def _check_pair(
        self, index: AdapterIndex, update: Update, module: nn.Module, stored: safe_open
    ) -> None:
        keys = [update.keys["A"], update.keys["B"]]
        is_token_table = module is self._model.get_input_embeddings()
        if not (type(module) is nn.Linear or is_token_table or is_patch_embedding(module)):
            index.refuse(
                f"has {keys[0]}, and that {type(module).__name__} takes no adapter beside others",
                _SERVE_IT_MERGED,
            )
        if index.adapter.rank(update.saved_as) > self._settings.max_lora_rank:
            rank = int(max(index.adapter.rank(other.saved_as) for other in index.updates.values()))
            restart = f"start the server with --max-lora-rank {rank}"
            index.refuse(
                f"has rank {rank}, and --max-lora-rank is {self._settings.max_lora_rank}",
                restart if rank <= MAX_LORA_RANK else _SERVE_IT_MERGED,
            )
        for key in keys:
            values = stored.get_tensor(key)
            if not (values.is_floating_point() and values.float().isfinite().all()):
                index.refuse(f"has {key}, which is not all finite floats", "save an earlier step")

    def _equals_base(self, name: str, saved: Tensor) -> bool:
        """Says whether the base's files hold this tensor, to the precision that it was saved in."""
        for candidate in (name, self._model.all_tied_weights_keys.get(name)):
            if candidate in self._base_tensors:
                path, key = self._base_tensors[candidate]
                with safe_open(path, "pt") as stored:
                    return _are_equal(stored.get_tensor(key), saved)
        return False

    @cached_property
    def _base_added_tokens(self) -> set[str]:
        """Includes those that transformers adds as it loads, which a trainer then saves."""
        processor = load_pretrained(self._checkpoint, AutoProcessor, "tokenizer")
        return set(getattr(processor, "tokenizer", processor).get_added_vocab())

    @cached_property
    def _base_tensors(self) -> dict[str, tuple[Path, str]]:
        """The file and the stored name of each of the base's tensors."""
        checkpoint = self._checkpoint
        if checkpoint.adapter or self._settings.load_format == "dummy":  # its files would mislead
            return {}
        checkpoint.fetch_weights()
        renamer = Renamer(self._model)
        tensors = {}
        for path in checkpoint.weight_files():
            for key in read_headers([path], checkpoint.name):
                name = renamer.rename(key)
                if name:
                    tensors[name] = (path, key)
        return tensors


def _are_equal(base: Tensor, saved: Tensor) -> bool:
    if base.shape != saved.shape:
        return False
    base_parts = torch.atleast_1d(base).split(_ROWS_COMPARED)
    saved_parts = torch.atleast_1d(saved).split(_ROWS_COMPARED)
    parts = zip(base_parts, saved_parts, strict=True)
    return all(torch.equal(ours.to(saved.dtype), theirs) for ours, theirs in parts)
