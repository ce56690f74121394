"""Chooses the implementation of a checkpoint's model."""

from foveal.config.checkpoint import Checkpoint
from foveal.config.settings import Settings
from foveal.models.interfaces import ModelLoader
from foveal.models.native import NativeLoader


def open_model(settings: Settings, checkpoint: Checkpoint, rank: int = 0) -> ModelLoader:
    """Returns the loader of one rank's part of the model, having read no weights yet."""
    return NativeLoader(settings, checkpoint, rank)
