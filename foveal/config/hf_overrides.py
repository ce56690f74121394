"""Applies `--hf-overrides` to a config, putting each entry where the model will read it.

transformers accepts an entry at the wrong level or under an old name, and then does not use it.
"""

from collections.abc import Mapping
from typing import Any

from transformers import PreTrainedConfig

from foveal.config.files import merged
from foveal.errors import ConfigError, brief

Entries = Mapping[str, Any]

_ROPE_NAMES = ("rope_parameters", "rope_scaling", "rope_theta")


def with_overrides(config: PreTrainedConfig, overrides: Entries) -> PreTrainedConfig:
    """Returns the changed config. An entry of the decoder's may stand at the top level."""
    entries = config.to_dict()
    try:
        if "text_config" in entries:
            changed = _override_nested(entries, overrides)
        else:
            changed = _override_decoder(entries, _flattened(overrides))
        return type(config).from_dict(changed)
    except Exception as error:
        raise ConfigError(f"--hf-overrides makes no valid config ({brief(error)}).") from error


def _flattened(overrides: Entries) -> Entries:
    top_level = dict(overrides)
    decoders = top_level.pop("text_config", {})
    return merged(top_level, decoders)


def _override_nested(entries: Entries, overrides: Entries) -> dict[str, Any]:
    decoder = entries["text_config"]
    top_changes = {}
    decoder_changes = {}
    for name, value in overrides.items():
        if name in _ROPE_NAMES or (name in decoder and name not in entries):
            decoder_changes[name] = value
        elif name in decoder and decoder[name] == entries[name]:  # a flat config has it twice
            decoder_changes[name] = value
            top_changes[name] = value
        elif name != "text_config":
            top_changes[name] = value
    decoder_changes = merged(decoder_changes, overrides.get("text_config", {}))
    changed = merged(entries, top_changes)
    changed["text_config"] = _override_decoder(decoder, decoder_changes)
    return changed


def _override_decoder(entries: Entries, overrides: Entries) -> dict[str, Any]:
    plain = {name: value for name, value in overrides.items() if name not in _ROPE_NAMES}
    changed = merged(entries, plain)
    if overrides.keys() & _ROPE_NAMES:
        changed["rope_parameters"] = _override_rope(entries.get("rope_parameters") or {}, overrides)
    return changed


def _override_rope(parameters: Entries, overrides: Entries) -> dict[str, Any]:
    changes: dict[str, Any] = {}
    for name in ("rope_scaling", "rope_parameters"):
        if name in overrides:
            changes |= overrides[name] or {"rope_type": "default"}
    if "rope_theta" in overrides:
        changes["rope_theta"] = overrides["rope_theta"]
    if "type" in changes:  # rope_type's older name, which would win over it
        old_type = changes.pop("type")
        changes.setdefault("rope_type", "default" if old_type == "mrope" else old_type)
    # Where each kind of layer has its own, those of full attention are the ones that are scaled.
    if "full_attention" in parameters and not changes.keys() & parameters.keys():
        changes = {"full_attention": changes}
    return merged({name: value for name, value in parameters.items() if name != "type"}, changes)
