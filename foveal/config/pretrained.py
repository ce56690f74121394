"""Loads a checkpoint's config, tokenizer and processors through transformers."""

import warnings
from typing import Any

import transformers

from foveal.config.checkpoint import Checkpoint
from foveal.errors import ConfigError, brief


def silence_libraries() -> None:
    """Turns off warnings and progress bars. foveal checks for their causes and raises instead."""
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()


def load_hf_config(checkpoint: Checkpoint) -> Any:
    try:
        return transformers.AutoConfig.from_pretrained(checkpoint.folder, trust_remote_code=False)
    except Exception as error:
        raise ConfigError(
            f"config.json of {checkpoint.name} is not valid ({brief(error)})."
        ) from error


def load_pretrained(checkpoint: Checkpoint, auto_class: Any, what: str) -> Any:
    """Calls `auto_class.from_pretrained`. `what` names the result in an error."""
    try:
        return auto_class.from_pretrained(checkpoint.folder, trust_remote_code=False)
    except Exception as error:
        raise ConfigError(
            f"The {what} of {checkpoint.name} cannot be loaded ({brief(error)}); check that the "
            "checkpoint is complete."
        ) from error
