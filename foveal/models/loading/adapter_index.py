"""Matches the tensors of a PEFT LoRA adapter to those of its base model."""

import re
from dataclasses import dataclass, field
from typing import NoReturn

from torch import nn
from transformers import PreTrainedModel

from foveal.config.adapter import ADAPTER_WEIGHTS, MERGE_IT_YOURSELF, Adapter
from foveal.errors import ConfigError
from foveal.models.loading.names import Renamer

# What PEFT's wrappers add to a name. Trainers that save a plain state dict leave more of it in.
# torch.compile adds _orig_mod.
_WRAPPERS = re.compile(
    r"^(_orig_mod\.)?base_model\.model\.|(?<=\.)(base_layer|_orig_mod|modules_to_save(\.default)?)\."
)
_LORA_KEY = re.compile(
    r"(?P<module>.+)\.lora_(embedding_)?(?P<role>A|B|magnitude_vector)"
    r"(\.default)?(\.weight|(?P<bias>(?<!_A)\.bias))?"
)
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
SAVE_EMBEDDINGS = "save it with save_embedding_layers=True, and its tokenizer beside it"


@dataclass
class Update:
    """What the adapter does to one of the model's tensors."""

    # The adapter's tensors by role: "saved" replaces the base's, and "bias" is added to it.
    keys: dict[str, str] = field(default_factory=dict)
    saved_as: str = ""  # the module's name in training, which the config's patterns match


class AdapterIndex:
    """Files each of an adapter's tensors under the model's, or refuses it, before any is read."""

    def __init__(self, adapter: Adapter, meta_model: PreTrainedModel) -> None:
        self.adapter = adapter
        self.path = adapter.folder / ADAPTER_WEIGHTS
        header = adapter.read_header()
        if not header:
            raise ConfigError(f"{ADAPTER_WEIGHTS} of {adapter.name} is empty; save it again.")
        self.renamer = Renamer(meta_model)
        self.updates: dict[str, Update] = {}  # by the name of the model's tensor
        self._shapes = {key: shape for key, (_, shape) in header.items()}
        for key in self._shapes:
            # PEFT may also save the module that one in modules_to_save replaces, and never runs it.
            if ".original_module." not in key:
                self._add(key)
        for name, update in self.updates.items():
            module = meta_model.get_submodule(name.rpartition(".")[0])
            self._check(module, list(self.renamer.state[name].shape), update)

    def refuse(self, fault: str, remedy: str = MERGE_IT_YOURSELF) -> NoReturn:
        raise ConfigError(f"The adapter {self.adapter.name} {fault}; {remedy}.")

    def _add(self, key: str) -> None:
        name = _WRAPPERS.sub("", key)
        role = "saved"
        saved_as = ""
        if match := _LORA_KEY.fullmatch(name):
            saved_as = match["module"]
            role = "bias" if match["bias"] else match["role"]
            name = f"{saved_as}.bias" if match["bias"] else f"{saved_as}.weight"
        target = name if name in self.renamer.state else self.renamer.rename(name)
        if not target:
            self.refuse(
                f"has {key}, and its base model has no {name}",
                f"check that it was trained on this model, or {MERGE_IT_YOURSELF}",
            )
        module_names = (saved_as, target.rpartition(".")[0])
        if saved_as and not any(map(self.adapter.targets, module_names)):
            self.refuse(f"has {key}, which its target_modules leave out", "correct its config")
        update = self.updates.setdefault(target, Update())
        other = update.keys.setdefault(role, key)
        if other != key and ".modules_to_save." not in other + key:  # those may be saved twice
            self.refuse(f"has both {other} and {key}")
        update.saved_as = saved_as or update.saved_as

    def _check(self, module: nn.Module, base_shape: list[int], update: Update) -> None:
        """Refuses an update whose tensors are not those that the config and the module call for."""
        expected = {"saved": base_shape, "bias": base_shape}
        if update.keys.keys() - expected.keys():
            is_convolution = isinstance(module, _CONVOLUTIONS) and module.groups == 1
            if not (isinstance(module, nn.Linear | nn.Embedding) or is_convolution):
                self.refuse(f"adapts {update.saved_as}, an unsupported {type(module).__name__}")
            outputs, *inputs = reversed(base_shape) if is_table(module) else base_shape
            rank = int(self.adapter.rank(update.saved_as))
            ones = [1] * (len(inputs) - 1)
            needed = {"A": [rank, *inputs], "B": [outputs, rank, *ones]}
            if self.adapter.options.get("use_dora"):
                needed["magnitude_vector"] = [1, outputs, *ones] if ones else [outputs]
            missing = needed.keys() - update.keys.keys()
            if missing:
                self.refuse(f"lacks lora_{min(missing)} for {update.saved_as}", "save it again")
            expected |= needed
        for role, key in update.keys.items():
            if role not in expected:
                self.refuse(f"has {key}, though use_dora is off", "correct its config")
            shape = self._shapes[key]
            if shape != expected[role]:
                self.refuse(
                    f"has {key} of shape {shape}, where its config and its base model call for "
                    f"{expected[role]}",
                    "check that it was trained on this model. If training added tokens, "
                    f"{SAVE_EMBEDDINGS}, and serve it as a MODEL",
                )


def is_table(module: nn.Module) -> bool:
    """Says whether a module's weight is [inputs, outputs], as an embedding's is."""
    return isinstance(module, nn.Embedding)
