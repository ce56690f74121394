"""Chooses the implementation of a checkpoint's model."""

from foveal.config.checkpoint import Checkpoint
from foveal.config.settings import Settings
from foveal.models.interfaces import ModelLoader
from foveal.models.native import NativeLoader


def open_model(settings: Settings, checkpoint: Checkpoint, rank: int = 0) -> ModelLoader:
    """Returns the loader of one rank's part of the model, having read no weights yet.

    `start_engine` has already decided what `--model-impl auto` means for this checkpoint.
    """
    if settings.model_impl == "transformers":
        from foveal.models.generic.loader import GenericLoader

        return GenericLoader(settings, checkpoint)
    return NativeLoader(settings, checkpoint, rank)
