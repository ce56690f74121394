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
    config = settings.speculation
    is_own = config.is_mtp and config.model in (None, settings.model)
    if settings.may_use_drafter and is_own and has_mtp_head(settings, checkpoint):
        return MtpLoader(settings, checkpoint, meta_store)
    return None
