"""Keeps recent conversations in memory, for a later request to go on from."""

import asyncio
import sys
import threading
import time
from collections import Counter, OrderedDict
from collections.abc import Awaitable, Callable, Collection
from typing import NamedTuple

from foveal.errors import UnavailableError
from foveal.protocol.chat import Message

Conversations = dict[str, tuple[Message, ...]]  # by the id of a response or of an item
# Asks every front for these ids. It returns each one's reply, or None if it gave none.
AskFronts = Callable[[Collection[str]], Awaitable[list[Conversations | None]]]

_BYTES_PER_ENTRY = 400


class _Entry(NamedTuple):
    messages: tuple[Message, ...]
    num_bytes: int
    deadline: float


def _count_bytes(message: Message) -> int:
    values: list[object] = [
        part if isinstance(part, str) else part.source for part in message.parts
    ]
    values += message.extras.values()
    values.append(repr(message.tool_calls))
    return sum(map(sys.getsizeof, values)) + _BYTES_PER_ENTRY * (1 + len(message.parts))


class ConversationStore:
    """Keeps conversations by id, for a time and within a size, and drops the oldest first.

    A message is counted once, however many conversations have it.
    """

    def __init__(
        self, max_bytes: int, seconds: float, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._max_bytes = max_bytes
        self._seconds = seconds
        self._clock = clock
        self._entries: OrderedDict[str, _Entry] = OrderedDict()
        self._holders: Counter[int] = Counter()  # of each message, by its identity
        self._num_bytes = 0
        self._lock = threading.Lock()

    def has_room_for(self, messages: tuple[Message, ...]) -> bool:
        """Says whether they take under half the store, which leaves room for their answer."""
        return 2 * sum(map(_count_bytes, messages)) < self._max_bytes

    def put(self, key: str, messages: tuple[Message, ...]) -> None:
        entry = _Entry(
            messages,
            num_bytes=_BYTES_PER_ENTRY + 8 * len(messages),
            deadline=self._clock() + self._seconds,
        )
        with self._lock:
            self._entries[key] = entry
            self._hold(entry)
            self._trim()

    def get(self, key: str) -> tuple[Message, ...] | None:
        with self._lock:
            self._trim()
            entry = self._entries.get(key)
            return entry.messages if entry else None

    def get_all(self, keys: Collection[str]) -> Conversations:
        """Returns those of the conversations that this process holds."""
        found = {key: self.get(key) for key in keys}
        return {key: messages for key, messages in found.items() if messages is not None}

    async def find(self, keys: Collection[str], charge: Callable[[int], None]) -> Conversations:
        """Returns those of the conversations that are kept. Bytes of any copies go to `charge`."""
        return self.get_all(keys)

    def _trim(self) -> None:
        while self._entries:
            is_expired = next(iter(self._entries.values())).deadline <= self._clock()
            if not is_expired and self._num_bytes <= self._max_bytes:
                return
            _, oldest = self._entries.popitem(last=False)
            self._release(oldest)

    def _hold(self, entry: _Entry) -> None:
        self._num_bytes += entry.num_bytes
        for message in entry.messages:
            self._holders[id(message)] += 1
            if self._holders[id(message)] == 1:
                self._num_bytes += _count_bytes(message)

    def _release(self, entry: _Entry) -> None:
        self._num_bytes -= entry.num_bytes
        for message in entry.messages:
            self._holders[id(message)] -= 1
            if self._holders[id(message)] == 0:
                del self._holders[id(message)]
                self._num_bytes -= _count_bytes(message)


class SharedStore(ConversationStore):
    """The store of one front among several. It asks the others for what it does not hold."""

    def __init__(self, max_bytes: int, seconds: float, ask_fronts: AskFronts) -> None:
        super().__init__(max_bytes, seconds)
        self._ask_fronts = ask_fronts

    async def find(self, keys: Collection[str], charge: Callable[[int], None]) -> Conversations:
        found = self.get_all(keys)
        missing = set(keys) - found.keys()
        if not missing:
            return found
        replies = await self._ask_fronts(missing)
        copies: Conversations = {}
        for reply in replies:
            copies |= reply or {}
        if None in replies and missing - copies.keys():
            raise UnavailableError(
                "A front that may hold the earlier response did not answer. Try again shortly.",
                code="not_ready",
            )
        charge(await asyncio.to_thread(_count_distinct_bytes, copies))
        return found | copies


def _count_distinct_bytes(conversations: Conversations) -> int:
    distinct = {id(message): message for messages in conversations.values() for message in messages}
    return sum(map(_count_bytes, distinct.values()))
