"""Finds a checkpoint's family."""

import pkgutil
from typing import Any

from foveal.config.checkpoint import Checkpoint
from foveal.config.families import NATIVE_TYPES
from foveal.config.model import UnsupportedError
from foveal.config.pretrained import load_hf_config
from foveal.config.transformers_internals import takes_images
from foveal.errors import ConfigError
from foveal.processors.base import Family
from foveal.processors.generic import Generic


def open_family(checkpoint: Checkpoint, model_impl: str = "auto") -> Family:
    """Returns the checkpoint's native family, or else the generic one. It reads no weights."""
    config = checkpoint.read_json("config.json")
    model_type = str(config.get("model_type"))
    try:
        _check_format(config, model_type)
        return _open(checkpoint, model_type, model_impl)
    except UnsupportedError as reason:
        if _auto_has_another_choice(model_type, model_impl):
            raise ConfigError(
                f"--model-impl {model_impl} cannot run {checkpoint.name}, as {reason}; use "
                "--model-impl auto."
            ) from None
        raise unsupported(checkpoint, reason) from reason


def unsupported(checkpoint: Checkpoint, reason: UnsupportedError) -> ConfigError:
    return ConfigError(
        f"The model {checkpoint.name} is not supported, as {reason}; use a checkpoint "
        "of a type that foveal models lists, such as these native types: "
        f"{', '.join(NATIVE_TYPES)}."
    )


def _open(checkpoint: Checkpoint, model_type: str, model_impl: str) -> Family:
    spec = NATIVE_TYPES.get(model_type)
    if spec and model_impl != "transformers":
        family_type: type[Family] = pkgutil.resolve_name(f"foveal.processors.{spec.processor}")
        try:
            return family_type(checkpoint, load_hf_config(checkpoint))
        except UnsupportedError:  # such as LLaVA with Pixtral's tower
            if model_impl == "native" or not takes_images(model_type):
                raise
    if model_impl == "native":
        raise UnsupportedError(f"its model_type is {model_type}")
    if not takes_images(model_type):
        raise UnsupportedError("the generic backend runs only models that take images")
    return Generic(checkpoint, load_hf_config(checkpoint))


def _auto_has_another_choice(model_type: str, model_impl: str) -> bool:
    if takes_images(model_type):
        return model_impl == "native"
    return model_type in NATIVE_TYPES and model_impl == "transformers"


def _check_format(config: dict[str, Any], model_type: str) -> None:
    spec = NATIVE_TYPES.get(model_type)
    if not spec and not takes_images(model_type):
        if config.get("auto_map"):
            raise UnsupportedError(f"its type {model_type} needs remote code, which is never run")
        raise UnsupportedError(f"its model_type is {model_type}")
    if spec and spec.vision_adapter and "vision_config" not in config:
        raise UnsupportedError("it is not in transformers' format (look for a copy named -hf)")
