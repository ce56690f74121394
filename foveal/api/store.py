"""Keeps recent conversations in memory, for a later request to go on from."""

import sys
import threading
import time
from collections import Counter, OrderedDict
from collections.abc import Callable
from typing import NamedTuple

from foveal.protocol.chat import Message

_BYTES_PER_ENTRY = 400


class _Entry(NamedTuple):
    messages: tuple[Message, ...]
    num_bytes: int
    deadline: float


def _count_bytes(message: Message) -> int:
    texts = (part if isinstance(part, str) else part.source for part in message.parts)
    sizes = map(sys.getsizeof, (*texts, *message.extras.values(), repr(message.tool_calls)))
    return sum(sizes) + _BYTES_PER_ENTRY * (1 + len(message.parts))


class ConversationStore:
    """Drops the oldest first. A message is counted once, however many conversations have it."""

    def __init__(
        self, max_bytes: int, seconds: float, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._max_bytes, self._seconds, self._clock = max_bytes, seconds, clock
        self._entries: OrderedDict[str, _Entry] = OrderedDict()
        self._holders: Counter[int] = Counter()  # of each message, by its identity
        self._num_bytes, self._lock = 0, threading.Lock()

    def has_room_for(self, messages: tuple[Message, ...]) -> bool:
        """Says whether they take under half the store, which leaves room for their answer."""
        return 2 * sum(map(_count_bytes, messages)) < self._max_bytes

    def put(self, key: str, messages: tuple[Message, ...]) -> None:
        entry = _Entry(
            messages, _BYTES_PER_ENTRY + 8 * len(messages), self._clock() + self._seconds
        )
        with self._lock:
            self._entries[key] = entry
            self._count(entry, 1)
            self._trim()

    def get(self, key: str) -> tuple[Message, ...] | None:
        with self._lock:
            self._trim()
            return entry.messages if (entry := self._entries.get(key)) else None

    def _trim(self) -> None:
        while self._entries:
            is_expired = next(iter(self._entries.values())).deadline <= self._clock()
            if not is_expired and self._num_bytes <= self._max_bytes:
                return
            self._count(self._entries.popitem(last=False)[1], -1)

    def _count(self, entry: _Entry, change: int) -> None:
        self._num_bytes += change * entry.num_bytes
        for message in entry.messages:
            before = self._holders.pop(id(message), 0)
            if before + change:
                self._holders[id(message)] = before + change
            if not (before and before + change):
                self._num_bytes += change * _count_bytes(message)
