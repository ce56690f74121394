"""One of a server's models, and which settings it cannot have to itself."""

from dataclasses import dataclass

from foveal.config.settings import Settings

# These bound or guard what all of a server's models share.
SERVER_WIDE = (
    "gpu_memory_utilization",
    "allow_private_media",
    "allowed_media_domains",
    "allowed_local_media_path",
    "media_timeout",
    "max_image_bytes",
    "max_image_pixels",
    "max_text_chars",
    "max_queued_requests",
    "max_queued_bytes",
    "max_preprocess_bytes",
)


@dataclass(frozen=True)
class NamedModel:
    names: tuple[str, ...]  # in requests. Replies have the first.
    settings: Settings


def without_tag(name: str) -> str:
    """Returns a name as Ollama's routes compare it."""
    return name.removesuffix(":latest")
