"""From prompt text and pictures to a checked Prompt. One file for each model family."""

import warnings

import transformers
from transformers import AutoConfig

from foveal.checkpoint import Checkpoint
from foveal.errors import ConfigError, brief
from foveal.processors.family import Family
from foveal.processors.idefics3 import Idefics3

FAMILIES: dict[str, type[Family]] = {
    model_type: family for family in (Idefics3,) for model_type in family.model_types
}


def silence_libraries() -> None:
    """For foveal's own processes. What matters in their warnings is checked, and raised."""
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()


def open_family(checkpoint: Checkpoint) -> Family:
    """The checkpoint's family, from its config alone, so a refusal comes before the weights."""
    stated = checkpoint.read_json("config.json")
    model_type = str(stated.get("model_type"))
    reason = None
    if model_type not in FAMILIES:
        reason = f"its model_type is {model_type}"
    elif stated.get("quantization_config"):
        reason = "its weights are quantised"
    if reason:
        raise ConfigError(
            f"The model {checkpoint.name} is not supported, as {reason}; use a checkpoint with "
            f"plain weights and one of these types: {', '.join(FAMILIES)}."
        )
    try:
        config = AutoConfig.from_pretrained(checkpoint.folder, trust_remote_code=False)
    except Exception as error:
        raise ConfigError(f"config.json of {checkpoint.name} is wrong ({brief(error)}).") from error
    return FAMILIES[model_type](checkpoint, config)
