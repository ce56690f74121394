"""Finds a checkpoint's family."""

from typing import Any

from foveal.config.checkpoint import Checkpoint
from foveal.config.model import UnsupportedError
from foveal.config.pretrained import load_hf_config
from foveal.errors import ConfigError
from foveal.processors.base import Family, VisionFamily
from foveal.processors.native import FAMILIES

_BY_MODEL_TYPE = {name: family for family in FAMILIES for name in family.model_types}


def open_family(checkpoint: Checkpoint) -> Family:
    """Returns the checkpoint's family. It reads only the config, and no weights."""
    try:
        family = _find_family(checkpoint.read_json("config.json"))
        return family(checkpoint, load_hf_config(checkpoint))
    except UnsupportedError as reason:
        raise ConfigError(
            f"The model {checkpoint.name} is not supported, as {reason}; use an unquantised "
            f"checkpoint of one of these types: {', '.join(_BY_MODEL_TYPE)}."
        ) from None


def _find_family(stated: dict[str, Any]) -> type[Family]:
    levels = [stated, *(value for value in stated.values() if isinstance(value, dict))]
    if any(level.get(name) for level in levels for name in ("quantization_config", "quantization")):
        raise UnsupportedError("its weights are already quantised")
    model_type = str(stated.get("model_type"))
    family = _BY_MODEL_TYPE.get(model_type)
    if family is None and stated.get("auto_map"):
        raise UnsupportedError(f"its type {model_type} needs remote code, which is never run")
    if family is None:
        raise UnsupportedError(f"its model_type is {model_type}")
    if issubclass(family, VisionFamily) and "vision_config" not in stated:
        raise UnsupportedError("it is not in transformers' format (look for a copy named -hf)")
    return family
