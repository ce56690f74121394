"""Sends a conversation to the replica that has seen its first picture, unless that is swamped."""

import hashlib
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from typing import Any

_SLACK = 8  # requests that a replica may have beyond twice the idlest one's, and keep its pictures
_MAX_REMEMBERED = 100_000


def first_picture(body: Mapping[str, Any]) -> bytes | None:
    """A digest of its link or its data. The body has not been checked yet, so may hold anything."""
    for message in _objects(body.get("messages") or body.get("input")):
        for part in _objects(message.get("content") or message.get("output")):
            source = part.get("image_url") or part.get("file") or part
            if isinstance(source, dict):
                source = source.get("url") or source.get("file_data") or source.get("file_url")
            if isinstance(source, str):
                return hashlib.sha256(source.encode(errors="replace")).digest()
    return None


def _objects(items: object) -> Iterator[dict[str, Any]]:
    return (item for item in (items if isinstance(items, list) else ()) if isinstance(item, dict))


class AffinityTable:
    """Where recent pictures went."""

    def __init__(self) -> None:
        self._homes: OrderedDict[bytes, str] = OrderedDict()

    def choose(self, picture: bytes, loads: Mapping[str, int]) -> str:
        """`loads` are the replicas' open requests."""
        home = self._homes.pop(picture, "")
        if home not in loads or loads[home] > 2 * min(loads.values()) + _SLACK:
            # Ties go by the picture, so that routers that share no memory tend to agree.
            home = min(
                loads, key=lambda n: (loads[n], hashlib.sha256(picture + n.encode()).digest())
            )
        self._homes[picture] = home
        if len(self._homes) > _MAX_REMEMBERED:
            self._homes.popitem(last=False)
        return home
