"""Routes a conversation to the replica that has its first image cached, unless that is too busy."""

import hashlib
from collections import OrderedDict
from collections.abc import Mapping

from foveal.protocol.chat import Chat
from foveal.service.backend import AnyRequest, Source

_SLACK = 8  # requests that a replica may have beyond twice the idlest one's, and keep its images
_MAX_ENTRIES = 100_000


def affinity_key(source: AnyRequest) -> bytes | None:
    """Returns a digest of the first image's link or data, or None if there is no image."""
    inputs = [source] if isinstance(source, Source) else source.inputs
    images = (image for chat in inputs if isinstance(chat, Chat) for image in chat.images)
    first = next(images, None)
    if first is None:
        return None
    return hashlib.sha256(str(first.source).encode(errors="replace")).digest()


class AffinityTable:
    """Remembers which replica each recent image went to."""

    def __init__(self) -> None:
        self._replicas: OrderedDict[bytes, str] = OrderedDict()

    def choose(self, key: bytes, loads: Mapping[str, int]) -> str:
        """Returns the replica for an image, given each replica's number of open requests."""
        replica = self._replicas.pop(key, "")
        if replica not in loads or loads[replica] > 2 * min(loads.values()) + _SLACK:
            # The key breaks ties, so that routers in different processes tend to agree.
            fewest = min(loads.values())
            idlest = [name for name, load in loads.items() if load == fewest]
            replica = min(idlest, key=lambda name: hashlib.sha256(key + name.encode()).digest())
        self._replicas[key] = replica
        if len(self._replicas) > _MAX_ENTRIES:
            self._replicas.popitem(last=False)
        return replica
