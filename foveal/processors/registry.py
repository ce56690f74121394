"""Finds a checkpoint's family."""

from typing import Any

from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

from foveal.config.checkpoint import Checkpoint
from foveal.config.model import UnsupportedError
from foveal.config.pretrained import load_hf_config
from foveal.errors import ConfigError
from foveal.processors.base import Family, VisionFamily
from foveal.processors.generic import Generic
from foveal.processors.native import FAMILIES

_BY_MODEL_TYPE = {name: family for family in FAMILIES for name in family.model_types}
_IMAGE_TEXT_TYPES = frozenset(MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES)


def open_family(checkpoint: Checkpoint, model_impl: str = "auto") -> Family:
    """Returns the checkpoint's native family, or else the generic one. It reads no weights."""
    stated = checkpoint.read_json("config.json")
    model_type = str(stated.get("model_type"))
    native, is_image_text = _BY_MODEL_TYPE.get(model_type), model_type in _IMAGE_TEXT_TYPES
    try:
        _check_format(stated, native, is_known=bool(native or is_image_text))
        if native and model_impl != "transformers":
            try:
                return native(checkpoint, load_hf_config(checkpoint))
            except UnsupportedError:  # such as LLaVA with Pixtral's tower
                if model_impl == "native" or not is_image_text:
                    raise
        if model_impl == "native":
            raise UnsupportedError(f"its model_type is {model_type}")
        if not is_image_text:
            raise UnsupportedError("the generic backend runs only models that take images")
        return Generic(checkpoint, load_hf_config(checkpoint))
    except UnsupportedError as reason:
        if (native or is_image_text) and model_impl == (
            "native" if is_image_text else "transformers"
        ):
            raise ConfigError(
                f"--model-impl {model_impl} cannot run {checkpoint.name}, as {reason}; use "
                "--model-impl auto."
            ) from None
        raise unsupported(checkpoint, reason) from reason


def unsupported(checkpoint: Checkpoint, reason: UnsupportedError) -> ConfigError:
    return ConfigError(
        f"The model {checkpoint.name} is not supported, as {reason}; use a checkpoint "
        "of a type that foveal models lists, such as these native types: "
        f"{', '.join(_BY_MODEL_TYPE)}."
    )


def _check_format(stated: dict[str, Any], native: type[Family] | None, is_known: bool) -> None:
    model_type = stated.get("model_type")
    if not is_known and stated.get("auto_map"):
        raise UnsupportedError(f"its type {model_type} needs remote code, which is never run")
    if not is_known:
        raise UnsupportedError(f"its model_type is {model_type}")
    if native and issubclass(native, VisionFamily) and "vision_config" not in stated:
        raise UnsupportedError("it is not in transformers' format (look for a copy named -hf)")
