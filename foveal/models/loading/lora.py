"""Merges a PEFT LoRA adapter into transformers' model."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NoReturn

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from foveal.config.adapter import ADAPTER_WEIGHTS, MERGE_IT_YOURSELF, Adapter
from foveal.config.files import read_headers
from foveal.errors import ConfigError
from foveal.models.loading.deferred import defer
from foveal.models.loading.names import Renamer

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

    def __init__(self, adapter: Adapter, meta_model: Any) -> None:
        self._adapter, self.path = adapter, adapter.folder / ADAPTER_WEIGHTS
        self._shapes = {k: s for k, (_, s) in read_headers([self.path], adapter.name).items()}
        if not self._shapes:
            raise ConfigError(f"{ADAPTER_WEIGHTS} of {adapter.name} is empty; save it again.")
        self._updates: dict[str, _Update] = {}
        renamer = Renamer(meta_model)
        self._state = state = renamer.state
        self._vocab_size = meta_model.config.get_text_config().vocab_size
        # PEFT may also save the module that one in modules_to_save replaces, and never runs it.
        for key in (key for key in self._shapes if ".original_module." not in key):
            name, role, saved_as = _WRAPPERS.sub("", key), "saved", ""
            if lora := _LORA_KEY.fullmatch(name):
                saved_as, role = lora["module"], "bias" if lora["bias"] else lora["role"]
                name = f"{saved_as}.{'bias' if lora['bias'] else 'weight'}"
            if not (target := name if name in state else renamer.rename(name)):
                self._refuse(f"has {key}, and its base model has no {name} to merge that into")
            update = self._updates.setdefault(target, _Update())
            other = update.keys.setdefault(role, key)
            if other != key and ".modules_to_save." not in other + key:  # those may be saved twice
                self._refuse(f"has both {other} and {key}")
            update.saved_as = saved_as or update.saved_as
        for name, update in self._updates.items():
            self._check(meta_model.get_submodule(name.rpartition(".")[0]), state[name], update)
        self.num_merged = sum(state[n].numel() for n, u in self._updates.items() if u.saved_as)

    def apply(self, model: Any, release_pages: Callable[[], None]) -> None:
        """Gives the model new parameters, each merged in float32 when it is first read.

        The base's are never edited: `release_pages` would turn them back into the file's, and a
        tied output head would change with the embeddings. In 16 bits, a small update would be lost.
        """
        self._resize(model)
        stored = load_file(self.path)
        for name, update in self._updates.items():
            path, _, leaf = name.rpartition(".")
            module = model.get_submodule(path)
            parts = {role: stored[key] for role, key in update.keys.items()}
            base = getattr(module, leaf)
            values = parts.pop("saved", base).detach()
            if parts:
                options = self._adapter.scaling(update.saved_as), _is_table(module), release_pages
                defer(module, leaf, partial(_merge, values, parts, *options))
            else:
                is_parameter = isinstance(base, nn.Parameter)
                setattr(module, leaf, nn.Parameter(values, False) if is_parameter else values)
        tied = model.all_tied_weights_keys
        if self._updates.keys() & {*tied, *tied.values()}:
            model.config.tie_word_embeddings = False
            model.config.get_text_config().tie_word_embeddings = False

    def _resize(self, model: Any) -> None:
        """Gives the model the adapter's vocabulary, for which it must have saved every tensor."""
        saved = {name for name, update in self._updates.items() if "saved" in update.keys}
        for name, tensor in model.state_dict().items():
            if name not in saved and tensor.shape != self._state[name].shape:
                self._refuse(f"resizes the vocabulary, but lacks {name}", _SAVE_EMBEDDINGS)
        if model.config.get_text_config().vocab_size != self._vocab_size:
            model.config.get_text_config().vocab_size = self._vocab_size
            model.get_input_embeddings().num_embeddings = self._vocab_size
            model.get_output_embeddings().out_features = self._vocab_size

    def _check(self, module: Any, base: Tensor, update: _Update) -> None:
        """Refuses an update whose tensors are not those that the config and the module call for."""
        expected = {"saved": list(base.shape), "bias": list(base.shape)}
        if update.keys.keys() - expected.keys():
            is_convolution = isinstance(module, _CONVOLUTIONS) and module.groups == 1
            if not (isinstance(module, nn.Linear | nn.Embedding) or is_convolution):
                self._refuse(f"adapts {update.saved_as}, an unsupported {type(module).__name__}")
            outputs, *inputs = reversed(base.shape) if _is_table(module) else base.shape
            rank, ones = int(self._adapter.rank(update.saved_as)), [1] * (len(inputs) - 1)
            needed = {"A": [rank, *inputs], "B": [outputs, rank, *ones]}
            if self._adapter.options.get("use_dora"):
                needed["magnitude_vector"] = [1, outputs, *ones] if ones else [outputs]
            for role in needed.keys() - update.keys.keys():
                self._refuse(f"lacks lora_{role} for {update.saved_as}", "save it again")
            expected |= needed
        for role, key in update.keys.items():
            if role not in expected:
                self._refuse(f"has {key}, though use_dora is off", "correct its config")
            if (shape := self._shapes[key]) != expected[role]:
                self._refuse(
                    f"has {key} of shape {shape}, where its config and its base model call for "
                    f"{expected[role]}",
                    f"check base_model_name_or_path. If training added tokens, {_SAVE_EMBEDDINGS}",
                )

    def _refuse(self, fault: str, remedy: str = MERGE_IT_YOURSELF) -> NoReturn:
        raise ConfigError(f"The adapter {self._adapter.name} {fault}; {remedy}.")


def _is_table(module: Any) -> bool:
    """Says whether a module's weight is [inputs, outputs], as an embedding's is."""
    return isinstance(module, nn.Embedding)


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
    if (magnitudes := parts.get("magnitude_vector")) is not None:
        matrix *= magnitudes.reshape(-1, 1) / torch.linalg.vector_norm(matrix, dim=1, keepdim=True)
    return merged
