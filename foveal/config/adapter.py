"""Reads a PEFT adapter's config, and refuses any option that would not be honoured."""

import math
import operator
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from foveal.config import hub
from foveal.config.files import Header, read_headers, read_json, refuse_lfs_pointer
from foveal.errors import ConfigError, quoted

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
MERGE_IT_YOURSELF = "merge it with PEFT's merge_and_unload(), and serve the saved model"

# These matter only to training, or choose tensors, which the weights file then names itself.
_NO_EFFECT_ON_MERGING = frozenset(
    {
        "auto_mapping",
        "inference_mode",
        "peft_version",
        "runtime_config",
        "task_type",
        "lora_dropout",
        "eva_config",
        "corda_config",
        "loftq_config",
        "lora_ga_config",
        "megatron_core",
        "qalora_group_size",
        "fan_in_fan_out",
        "target_modules",
        "exclude_modules",
        "layers_to_transform",
        "layers_pattern",
        "modules_to_save",
        "bias",
        "lora_bias",
        "ensure_weight_tying",
    }
)
# Trainers leave more of what they trained in these, which PEFT itself does not read.
_OTHER_WEIGHTS = ("non_lora_trainables.bin", "mm_projector.bin", "new_embeddings.safetensors")
_EMBEDDINGS = re.compile(r"\.embed_tokens\.(base_layer\.|modules_to_save\.default\.)?weight$")
# Other initialisations, such as PiSSA's, also change the base's weights, and do not save them.
_PLAIN_INITIALISATIONS = (True, False, "gaussian", "eva", "orthogonal")


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and math.isfinite(value)


def _is_pattern(value: Any) -> bool:
    try:
        return all(re.compile(key) and _is_number(number) for key, number in value.items())
    except (AttributeError, re.error):
        return False


# The options that merging reads, each with a test of its value.
_OPTIONS: dict[str, Callable[[Any], bool]] = {
    "peft_type": lambda value: value == "LORA",
    "base_model_name_or_path": lambda value: isinstance(value, str),
    "revision": lambda value: isinstance(value, str),
    "r": _is_number,
    "lora_alpha": _is_number,
    "rank_pattern": _is_pattern,
    "alpha_pattern": _is_pattern,
    "use_rslora": lambda value: isinstance(value, bool),
    "use_dora": lambda value: isinstance(value, bool),
    "init_lora_weights": lambda value: value in _PLAIN_INITIALISATIONS,
}


@dataclass(frozen=True)
class Adapter:
    """A LoRA adapter. `options` are those of its config that are set."""

    name: str
    folder: Path
    options: Mapping[str, Any]

    @classmethod
    def read(cls, name: str, folder: Path) -> "Adapter":
        entries = read_json(folder / ADAPTER_CONFIG, name)
        options = {key: value for key, value in entries.items() if value is not None}
        if not options.get("peft_type"):
            raise ConfigError(f"{ADAPTER_CONFIG} of {name} has no peft_type; add it.")
        for key in ("r", "lora_alpha"):
            if key in entries and key not in options:
                raise ConfigError(f"{ADAPTER_CONFIG} of {name} has a null {key}; restore it.")
        for file in _OTHER_WEIGHTS:
            if hub.has_file(name, folder, file):
                raise ConfigError(
                    f"The adapter {name} has more weights in {file}, which would not be applied; "
                    "merge it with the code that trained it, and serve the saved model."
                )
        for key in sorted(options.keys() - _NO_EFFECT_ON_MERGING, key=lambda k: k != "peft_type"):
            # An unknown option may be a new kind of LoRA, so it has to be off.
            is_supported = _OPTIONS.get(key, operator.not_)
            if not is_supported(options[key]):
                raise ConfigError(
                    f"The adapter {name} has {key} {quoted(str(options[key]))}, which foveal "
                    f"cannot apply; {MERGE_IT_YOURSELF}."
                )
        return cls(name, folder, options)

    def find_base(self) -> tuple[str, Path]:
        """Returns the base model's name and folder. A relative path may start at the adapter."""
        name = self.options.get("base_model_name_or_path")
        if not name:
            raise ConfigError(
                f"{ADAPTER_CONFIG} of {self.name} has no base_model_name_or_path; add it."
            )
        if name == self.name:
            return name, self.folder
        if Path(self.name).expanduser().is_dir() and (self.folder / name / "config.json").is_file():
            name = str((self.folder / name).resolve())
        # The revision is the one that was trained on, and says nothing about a local copy.
        revision = None if Path(name).expanduser().is_dir() else self.options.get("revision")
        try:
            folder = hub.find_folder(name, revision)
        except ConfigError as error:
            raise ConfigError(
                f"{error} It is the base_model_name_or_path in {ADAPTER_CONFIG} of {self.name}."
            ) from error
        if (folder / ADAPTER_CONFIG).is_file() and not folder.samefile(self.folder):
            raise ConfigError(
                f"The base model of {self.name} is {name}, itself an adapter; {MERGE_IT_YOURSELF}."
            )
        return name, folder

    def fetch_weights(self) -> Path:
        hub.fetch_files(self.name, self.folder, [ADAPTER_WEIGHTS])
        return self.folder / ADAPTER_WEIGHTS

    def read_header(self) -> Header:
        try:
            return read_headers([self.folder / ADAPTER_WEIGHTS], self.name)
        except ConfigError as error:
            refuse_lfs_pointer(self.folder / ADAPTER_WEIGHTS, self.name)
            raise self.damaged() from error

    def damaged(self) -> ConfigError:
        """Returns the error for weights that cannot be read."""
        is_pickled = hub.has_file(self.name, self.folder, "adapter_model.bin")
        remark = ", and adapter_model.bin is not read" if is_pickled else ""
        return ConfigError(
            f"{ADAPTER_WEIGHTS} of {self.name} is missing or damaged{remark}; save the adapter "
            "again, in safetensors format."
        )

    def vocab_size(self) -> int | None:
        """Returns the rows of its own embeddings, if it has a tokenizer that may add tokens."""
        if not any(self.folder.glob("tokenizer*")):
            return None
        self.fetch_weights()
        header = self.read_header()
        return next((shape[0] for k, (_, shape) in header.items() if _EMBEDDINGS.search(k)), None)

    def targets(self, module: str) -> bool:
        """Says whether a list of `target_modules`, if it has one, names this kind of module."""
        listed = self.options.get("target_modules")
        if not isinstance(listed, list) or self.options.get("ensure_weight_tying"):
            return True
        kinds = {str(target).rpartition(".")[2] for target in listed}
        return module.rpartition(".")[2] in kinds

    def rank(self, module: str) -> float:
        return self._for_module(module, "rank_pattern", "r")

    def scaling(self, module: str) -> float:
        """Returns the factor of a module's `B @ A`."""
        rank = self.rank(module)
        alpha = self._for_module(module, "alpha_pattern", "lora_alpha")
        return alpha / (math.sqrt(rank) if self.options.get("use_rslora") else rank)

    def _for_module(self, module: str, patterns: str, default: str) -> float:
        """Returns the value of the first pattern that matches the end of the module's name."""
        for pattern, value in self.options.get(patterns, {}).items():
            if re.fullmatch(rf"(.*\.)?({pattern})", module):
                return float(value)
        return float(self.options.get(default, 8))  # PEFT's default for both
