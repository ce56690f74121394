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

Files = dict[str, Path | str]  # each file's path, or its text if it had to be rewritten

_VOCABULARIES = {"tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt"}
_TOKENIZER_FILES = {*_VOCABULARIES, "merges.txt", "added_tokens.json", "special_tokens_map.json"}
_PROCESSOR, _TOKENIZER = "processor_config.json", "tokenizer_config.json"
_JINJA, _LEGACY_TEMPLATE = "chat_template.jinja", "chat_template.json"
# The parts of processor_config.json that may have a file of their own instead.
_PROCESSOR_PARTS = {
    "image_processor": "preprocessor_config.json",
    "video_processor": "video_preprocessor_config.json",
}


def overlay(base: Path, adapter: Path) -> Files:
    """Returns the small files of the adapted model. As in PEFT, config.json is the base's."""
    theirs, own = _small_files(base), _small_files(adapter)
    for name in ("config.json", "model.safetensors.index.json"):
        own.pop(name, None)
    inherited = theirs.keys() - (_TOKENIZER_FILES if own.keys() & _VOCABULARIES else set())
    paths = {name: theirs[name] for name in inherited} | own
    files: Files = {name: path for name, path in paths.items() if name != _LEGACY_TEMPLATE}

    processor = _read(paths, _PROCESSOR)
    if processor:
        replaced = [p for p, file in _PROCESSOR_PARTS.items() if file in own]
        for key in ("chat_template", *(replaced if _PROCESSOR not in own else ())):
            processor.pop(key, None)
        files[_PROCESSOR] = json.dumps(processor)
    # Trainers save the base's tokenizer unchanged, and its template may be one for text alone.
    base_templates = _templates(theirs)
    new_templates = [template for template in _templates(own) if template not in base_templates]
    if template := next(iter(new_templates + base_templates), None):
        files[_JINJA] = template
    return files


def _small_files(folder: Path) -> dict[str, Path]:
    paths = (path for pattern in SMALL_FILES for path in folder.glob(pattern))
    return {path.name: path for path in paths if path.name != ADAPTER_CONFIG}


def _read(paths: dict[str, Path], name: str) -> dict[str, Any]:
    return read_json(paths[name], str(paths[name].parent)) if name in paths else {}


def _templates(paths: dict[str, Path]) -> list[str]:
    """Returns a folder's chat templates, in the order in which transformers prefers them."""

    def stated(name: str) -> Any:
        value = _read(paths, name).get("chat_template")
        if isinstance(value, list):
            return next((one["template"] for one in value if one["name"] == "default"), None)
        return value

    jinja = paths[_JINJA].read_text("utf-8", "replace") if _JINJA in paths else None
    found = stated(_PROCESSOR), stated(_LEGACY_TEMPLATE), jinja, stated(_TOKENIZER)
    return [template for template in found if template and isinstance(template, str)]
