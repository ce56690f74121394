"""Reads how a checkpoint pools from the files that sentence-transformers saves with it."""

import json
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Any, NoReturn

from foveal.config import hub
from foveal.config.files import read_json
from foveal.config.pooling import PoolingConfig, PoolingType
from foveal.errors import ConfigError, brief

MODULES = "modules.json"
_MODEL_CONFIG = "config_sentence_transformers.json"
_TRANSFORMER_CONFIG = "sentence_bert_config.json"

_ARRANGEMENTS = (
    ["Transformer", "Pooling"],
    ["Transformer", "Pooling", "Normalize"],
    ["Transformer", "LogitScore"],
)
# Each mode's name today, and in the older files that have a switch for each.
_POOLING_TYPES: dict[str, PoolingType] = {
    "mean": "mean",
    "mean_tokens": "mean",
    "lasttoken": "last",
}
# The entries of the Transformer's config that are read here, or that change no result.
_KNOWN_OPTIONS = (
    "transformer_task",
    "modality_config",
    "module_output_name",
    "processing_kwargs",
    "max_seq_length",
    "unpad_inputs",
)
_PADDING_OPTIONS = ("padding", "padding_side", "truncation")


@dataclass(frozen=True)
class SentenceTransformersFiles:
    """The files of a folder that has a modules.json. Those in its subfolders are downloaded."""

    name: str
    folder: Path

    def read(self, defaults: PoolingConfig) -> PoolingConfig:
        """Returns the checkpoint's way of pooling, or raises ConfigError if foveal has no such."""
        try:
            config = self._read_modules(defaults)
            return self._read_prompts(self._read_transformer(config))
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            raise ConfigError(
                f"The sentence-transformers files of {self.name} are not valid ({brief(error)}); "
                "download the checkpoint again."
            ) from error

    def _read_modules(self, defaults: PoolingConfig) -> PoolingConfig:
        modules = json.loads((self.folder / MODULES).read_bytes())
        kinds = [module["type"] for module in modules]
        names = [
            kind.rpartition(".")[2] if kind.startswith("sentence_transformers.") else kind
            for kind in kinds
        ]
        if names not in _ARRANGEMENTS:
            self._refuse(f"its modules are {', '.join(names)}")
        if modules[0]["path"]:
            self._refuse(f"its Transformer is in the folder {modules[0]['path']}")
        entries = json.loads(self._fetch(f"{modules[1]['path']}/config.json"))
        if "LogitScore" in names:
            tokens = [entries["true_token_id"], entries.get("false_token_id")]
            token_ids = tuple(int(token) for token in tokens if token is not None)
            return replace(
                defaults,
                score_tokens=token_ids,
                default_prompt="",
                uses_template=True,
                image_limits={},
            )
        return replace(
            defaults,
            pooling_type=self._read_pooling_type(entries),
            normalize="Normalize" in names,
            image_limits={},
        )

    def _read_pooling_type(self, entries: dict[str, Any]) -> PoolingType:
        prefix = "pooling_mode_"
        switches = [name for name, is_on in entries.items() if name.startswith(prefix) and is_on]
        modes = entries.get("pooling_mode") or [name.removeprefix(prefix) for name in switches]
        mode = modes if isinstance(modes, str) else " and ".join(modes) or "mean"
        if mode not in _POOLING_TYPES:
            self._refuse(f"its pooling mode is {mode}")
        if _POOLING_TYPES[mode] == "mean" and not entries.get("include_prompt", True):
            self._refuse("it sets include_prompt to false")
        return _POOLING_TYPES[mode]

    def _read_transformer(self, config: PoolingConfig) -> PoolingConfig:
        entries = read_json(self.folder / _TRANSFORMER_CONFIG, self.name)
        for name, value in entries.items():
            if value and name not in _KNOWN_OPTIONS:
                self._refuse(f"its {_TRANSFORMER_CONFIG} sets {name}")
        processing = dict(entries.get("processing_kwargs") or {})
        template_kwargs = dict(processing.pop("chat_template", {}))
        for group, options in processing.items():
            for name in options.keys() - _PADDING_OPTIONS:
                self._refuse(f"its processing_kwargs set {name} for {group}")

        if "modality_config" in entries:
            config = replace(
                config,
                uses_template="message" in entries["modality_config"],
                add_generation_prompt=bool(template_kwargs.get("add_generation_prompt")),
            )
        template = None
        template_name = template_kwargs.pop("chat_template", "default")
        if template_name != "default":
            template = self._fetch(f"additional_chat_templates/{template_name}.jinja")
        for name in ("add_generation_prompt", "restore_suffix"):
            template_kwargs.pop(name, None)
        return replace(
            config,
            template=template,
            template_kwargs=template_kwargs,
            max_seq_length=int(entries.get("max_seq_length") or 0) or config.max_seq_length,
        )

    def _read_prompts(self, config: PoolingConfig) -> PoolingConfig:
        entries = read_json(self.folder / _MODEL_CONFIG, self.name)
        prompts = {name: str(text) for name, text in (entries.get("prompts") or {}).items() if text}
        default_name = entries.get("default_prompt_name")
        return replace(
            config,
            prompts=prompts,
            default_prompt=prompts.get(default_name, "") if entries else config.default_prompt,
            dimensions=int(entries.get("truncate_dim") or 0) or None,
        )

    def _fetch(self, file: str) -> str:
        path = PurePosixPath(file)
        if path.is_absolute() or ".." in path.parts:
            raise ValueError(f"{file} is outside the checkpoint")
        hub.fetch_files(self.name, self.folder, [file])
        return (self.folder / file).read_text("utf-8")

    def _refuse(self, reason: str) -> NoReturn:
        raise ConfigError(
            f"The model {self.name} is not supported, as {reason}; use one that pools by the mean "
            "or the last token, or that scores by LogitScore, and has no other step."
        )
