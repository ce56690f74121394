"""Finds the drafter that `--speculative-config` asks for."""

from foveal.config.checkpoint import Checkpoint
from foveal.config.settings import Settings
from foveal.models.drafters.assistant import AssistantLoader
from foveal.models.drafters.base import DrafterLoader
from foveal.models.drafters.mtp_loader import MtpLoader, has_mtp_head
from foveal.models.loading.store import WeightStore


def open_drafter(
    settings: Settings, checkpoint: Checkpoint, meta_store: WeightStore
) -> DrafterLoader | None:
    """Returns None if none is asked for, or this model has none. The start's summary says which."""
    if checkpoint.assistant:
        return AssistantLoader(settings, checkpoint)
    wants_head = settings.may_use_drafter and settings.speculation.names_own_head(settings.model)
    if wants_head and has_mtp_head(settings, checkpoint):
        return MtpLoader(settings, checkpoint, meta_store)
    return None
