"""Reads `serve --config`: a YAML file with an entry for each flag, as vLLM's."""

import argparse
import json
from collections.abc import Collection, Mapping
from dataclasses import fields
from pathlib import Path

import yaml

from foveal.cli.serve.named_models import ConfigEntries
from foveal.cli.serve.vllm_flags import NO_EFFECT_SWITCHES, REFUSED, SWITCHES
from foveal.cli.spellings import nested
from foveal.config.files import merged
from foveal.config.kinds import JSON_OBJECT, SWITCH, Kind
from foveal.config.named_model import SERVER_WIDE
from foveal.config.settings import ServerSettings, Settings, flag
from foveal.errors import ConfigError

_KINDS: dict[str, Kind] = {
    setting.name: setting.metadata["kind"] for setting in fields(Settings) + fields(ServerSettings)
}
_NOT_ENTRIES = {"config", "dry_run", "inputs", "run"}  # of the parsed arguments
_MODELS = "models"
_MODEL_ENTRIES = {setting.name for setting in fields(Settings)} - set(SERVER_WIDE)
_MODEL_ENTRIES |= {"served_model_name", "lora_modules"}


class _FlagLoader(yaml.SafeLoader):
    """Leaves a flag's numbers and dates as they were typed. YAML would read 012345 as 5349."""

    def construct_document(self, node: yaml.Node) -> object:
        keys = [key.value for key, _ in node.value] if isinstance(node, yaml.MappingNode) else []
        if keys.count(_MODELS) > 1:  # YAML would keep only the last
            raise ConfigError("--config has two lists of models; join them.")
        self._keep_as_typed(node, may_list_models=True)
        return super().construct_document(node)

    def _keep_as_typed(self, flags: yaml.Node, may_list_models: bool) -> None:
        for key, value in flags.value if isinstance(flags, yaml.MappingNode) else ():
            if "." in key.value:  # an entry of a flag's JSON
                continue
            for item in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                if item.tag.endswith((":int", ":float", ":timestamp")):
                    item.tag = self.DEFAULT_SCALAR_TAG
                elif may_list_models and key.value == _MODELS:
                    self._keep_as_typed(item, may_list_models=False)


def read_config(path: str, args: argparse.Namespace) -> tuple[ConfigEntries, list[ConfigEntries]]:
    """Returns the file's entries for the whole server, and those of each of its `models`.

    They are as the command line would give them, by their names in `args`.
    """
    names = vars(args).keys() - _NOT_ENTRIES
    config = dict(_load(path))
    models = config.pop(_MODELS, None) or []
    entries = _read_entries(config, names, path)
    if not isinstance(models, list):
        raise ConfigError(f"{path}: models must be a list; begin each with `- model: NAME`.")
    if models and entries.get("model"):
        raise ConfigError(f"{path} has both model and models; list them all under models.")
    listed = [_read_model(one, names, f"{path}: models[{i}]") for i, one in enumerate(models)]
    return entries, listed


def _read_model(value: object, names: Collection[str], place: str) -> ConfigEntries:
    entries = _read_entries(value if isinstance(value, dict) else {"model": value}, names, place)
    if not entries.get("model"):
        raise ConfigError(f"{place} names no model; add `model: NAME`.")
    others = [name for name in entries if name not in _MODEL_ENTRIES]
    if others:
        raise ConfigError(
            f"{place} has {flag(others[0])}, which cannot be set for one model; move it out of "
            "models."
        )
    return {name: value for name, value in entries.items() if value is not None}


def _read_entries(
    config: Mapping[object, object], names: Collection[str], place: str
) -> ConfigEntries:
    entries: dict[str, object] = {}
    for key, value in config.items():
        where = f"{place}: {key}"
        spelling, *inner_keys = str(key).split(".")
        spelling = spelling.replace("-", "_")
        if spelling.startswith("no_") and isinstance(value, bool):
            spelling = spelling.removeprefix("no_")
            value = not value
        name = _find_name(spelling, names, where)
        if inner_keys:
            value = _with_entry(entries.get(name), inner_keys, value, where)
        entries[name] = _as_argument(name, value, where)
    return entries


def _load(path: str) -> Mapping[object, object]:
    try:
        config = yaml.load(Path(path).expanduser().read_bytes(), _FlagLoader)
    except OSError as error:
        raise ConfigError(
            f"--config {path} cannot be read ({error.strerror}); check the path."
        ) from None
    except (yaml.YAMLError, ValueError) as error:
        # The library's message would quote the line, which may hold a key.
        mark = getattr(error, "problem_mark", None)
        place = f" at line {mark.line + 1}, column {mark.column + 1}" if mark else ""
        raise ConfigError(f"--config {path} is not valid YAML{place}; correct it.") from None
    if config is None:
        return {}
    if not isinstance(config, dict):
        raise ConfigError(f"--config {path} must name a flag on each line, as in `port: 8000`.")
    return config


def _find_name(spelling: str, names: Collection[str], where: str) -> str:
    """Returns the flag that a key names. As on the command line, a unique beginning will do."""
    if spelling in names:
        return spelling
    candidates = [name for name in names if name.startswith(spelling)]
    if len(candidates) != 1:
        raise ConfigError(
            f"{where} is not a flag that this file can set; see foveal serve --help, or remove it."
        )
    return candidates[0]


def _with_entry(earlier: object, keys: list[str], value: object, where: str) -> object:
    """Adds the value of a dotted key, such as limit-mm-per-prompt.image, to its flag's object."""
    return merged(JSON_OBJECT.read(earlier or {}, where), nested(keys, value))


def _as_argument(name: str, value: object, where: str) -> object:
    """Returns a value as argparse would: a boolean, a text, a list of texts, or None if absent."""
    if name == "api_key" and value in (None, [], ""):  # or the server would be open by mistake
        raise ConfigError(f"{where} is empty; give a key, or remove the line.")
    if value is None or value == []:
        return None
    kind = _KINDS.get(name)
    if kind is SWITCH or flag(name) in SWITCHES + NO_EFFECT_SWITCHES:
        return SWITCH.read(value, where)
    if value is False and flag(name) in REFUSED:
        return None
    if isinstance(value, bool) and flag(name) not in REFUSED:
        raise ConfigError(f"{where} takes a value, and not true or false; put text in quotes.")

    words = [_as_word(item) for item in (value if isinstance(value, list) else [value])]
    takes_list = kind is not None and kind.is_list
    if len(words) > 1 and not takes_list and flag(name) not in REFUSED:
        raise ConfigError(f"{where} takes one value, and not a list.")
    argument = words if takes_list else " ".join(words)
    if name == "api_key" and not all(words):
        raise ConfigError(f"{where} has an empty key; remove it.")
    if kind:
        kind.read(argument, where)  # so that an error names the file
    return argument


def _as_word(value: object) -> str:
    if value is None:
        return ""
    return json.dumps(value, default=str) if isinstance(value, dict) else str(value)
