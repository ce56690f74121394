"""Keeps recent conversations in memory, for a later request to go on from."""

import asyncio
import sys
import threading
import time
from collections import Counter, OrderedDict
from collections.abc import Awaitable, Callable, Collection
from typing import Literal, NamedTuple

from foveal.errors import UnavailableError
from foveal.protocol.chat import Message

Conversations = dict[str, tuple[Message, ...]]  # by the id of a response or of an item
# Has every front call `get_all` or `discard_all`. It returns each one's reply, or None for none.
AskFronts = Callable[
    [Literal["get_all", "discard_all"], Collection[str]], Awaitable[list[Conversations | None]]
]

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

    def discard_all(self, keys: Collection[str]) -> None:
        """Drops those of the conversations that this process holds."""
        with self._lock:
            for key in self._entries.keys() & keys:
                self._release(self._entries.pop(key))

    async def delete(self, keys: Collection[str]) -> None:
        self.discard_all(keys)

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
        replies = await self._ask_fronts("get_all", missing)
        copies: Conversations = {}
        for reply in replies:
            copies |= reply or {}
        if None in replies and missing - copies.keys():
            raise _front_is_silent()
        charge(await asyncio.to_thread(_count_distinct_bytes, copies))
        return found | copies

    async def delete(self, keys: Collection[str]) -> None:
        if None in await self._ask_fronts("discard_all", keys):
            raise _front_is_silent()


class OwnedStore:
    """The part of a store that one API key can reach."""

    def __init__(self, store: ConversationStore, owner: str) -> None:
        self.has_room_for = store.has_room_for
        self._store = store
        self._conversations = f"{owner} conversation "
        self._responses = f"{owner} response "

    def put(
        self,
        response_id: str,
        response: str,
        conversation: tuple[Message, ...],
        items: dict[str, Message],
    ) -> None:
        """Keeps a response's JSON, the conversation with its items, and each item by itself."""
        self._store.put(self._responses + response_id, (Message("response", (response,)),))
        self._store.put(self._conversations + response_id, conversation + tuple(items.values()))
        for item_id, message in items.items():
            self._store.put(self._conversations + item_id, (message,))

    async def find(self, ids: Collection[str], charge: Callable[[int], None]) -> Conversations:
        found = await self._store.find([self._conversations + one for one in ids], charge)
        return {key.removeprefix(self._conversations): found[key] for key in found}

    async def find_response(self, response_id: str) -> str | None:
        key = self._responses + response_id
        found = await self._store.find([key], charge=lambda _: None)
        return str(found[key][0].parts[0]) if found else None

    async def delete(self, response_id: str, item_ids: Collection[str]) -> None:
        conversations = [self._conversations + one for one in (response_id, *item_ids)]
        await self._store.delete([self._responses + response_id, *conversations])


def _front_is_silent() -> UnavailableError:
    return UnavailableError(
        "A front that may hold the earlier response did not answer. Try again shortly.",
        code="not_ready",
    )


def _count_distinct_bytes(conversations: Conversations) -> int:
    distinct = {id(message): message for messages in conversations.values() for message in messages}
    return sum(map(_count_bytes, distinct.values()))
