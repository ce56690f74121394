"""Lays an adapter's tokenizer, template and processor files over those of its base model.

transformers keeps each of these in one of several files, and prefers some. So replacing files by
name is not enough: one of the base's could still win over the adapter's.
"""

import json
from pathlib import Path
from typing import Any

from foveal.config.adapter import ADAPTER_CONFIG
from foveal.config.files import read_json
from foveal.config.hub import SMALL_FILES
from foveal.errors import ConfigError

Files = dict[str, Path | str]  # each file's path, or its text if it had to be rewritten

_VOCABULARIES = {"tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt"}
_TOKENIZER_FILES = {*_VOCABULARIES, "merges.txt", "added_tokens.json", "special_tokens_map.json"}
_PROCESSOR = "processor_config.json"
_TOKENIZER = "tokenizer_config.json"
_JINJA = "chat_template.jinja"
_LEGACY_TEMPLATE = "chat_template.json"
# The parts of processor_config.json that may have a file of their own instead.
_PROCESSOR_PARTS = {
    "image_processor": "preprocessor_config.json",
    "video_processor": "video_preprocessor_config.json",
}


def overlay(base: Path, adapter: Path) -> Files:
    """Returns the small files of the adapted model. As in PEFT, config.json is the base's."""
    base_files = _small_files(base)
    adapter_files = _small_files(adapter)
    for name in ("config.json", "model.safetensors.index.json"):
        adapter_files.pop(name, None)
    inherited = set(base_files)
    if adapter_files.keys() & _VOCABULARIES:
        inherited -= _TOKENIZER_FILES
    paths = {name: base_files[name] for name in inherited} | adapter_files
    files: Files = {name: path for name, path in paths.items() if name != _LEGACY_TEMPLATE}

    processor = _read(paths, _PROCESSOR)
    if processor:
        processor.pop("chat_template", None)
        for part, file in _PROCESSOR_PARTS.items():
            if file in adapter_files and _PROCESSOR not in adapter_files:
                processor.pop(part, None)
        files[_PROCESSOR] = json.dumps(processor)
    template = find_new_template(base, adapter) or next(iter(_templates(base_files)), None)
    if template:
        files[_JINJA] = template
    return files


def find_new_template(base: Path, adapter: Path) -> str | None:
    """Returns the adapter's chat template, unless its base has the same one."""
    # Trainers save the base's tokenizer unchanged, and its template may be one for text alone.
    base_templates = _templates(_small_files(base))
    templates = _templates(_small_files(adapter))
    return next((text for text in templates if text not in base_templates), None)


def find_added_tokens(folder: Path) -> set[str]:
    """Returns the tokens that a folder's tokenizer files list beside their vocabulary."""
    paths = _small_files(folder)
    try:
        added = _read(paths, "tokenizer.json").get("added_tokens") or ()
        added_by_id = _read(paths, _TOKENIZER).get("added_tokens_decoder") or {}
        tokens = [*added, *added_by_id.values()]
        listed = {str(token["content"]) for token in tokens}
    except (AttributeError, LookupError, TypeError) as error:
        raise ConfigError(
            f"The added tokens in tokenizer.json or {_TOKENIZER} of {folder} are not valid; save "
            "the tokenizer again."
        ) from error
    return listed | _read(paths, "added_tokens.json").keys()


def _small_files(folder: Path) -> dict[str, Path]:
    paths = (path for pattern in SMALL_FILES for path in folder.glob(pattern))
    return {path.name: path for path in paths if path.name != ADAPTER_CONFIG}


def _read(paths: dict[str, Path], name: str) -> dict[str, Any]:
    return read_json(paths[name], str(paths[name].parent)) if name in paths else {}


def _templates(paths: dict[str, Path]) -> list[str]:
    """Returns a folder's chat templates, in the order in which transformers prefers them."""

    def read_template(name: str) -> Any:
        value = _read(paths, name).get("chat_template")
        if isinstance(value, list):
            named = (one for one in value if isinstance(one, dict))
            return next(
                (one.get("template") for one in named if one.get("name") == "default"), None
            )
        return value

    jinja = paths[_JINJA].read_text("utf-8", "replace") if _JINJA in paths else None
    found = [
        read_template(_PROCESSOR),
        read_template(_LEGACY_TEMPLATE),
        jinja,
        read_template(_TOKENIZER),
    ]
    return [template for template in found if template and isinstance(template, str)]
