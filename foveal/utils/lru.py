"""A least-recently-used cache, bounded in bytes."""

from collections import OrderedDict
from collections.abc import Container, Hashable
from typing import Generic, Protocol, TypeVar


class Sized(Protocol):
    @property
    def nbytes(self) -> int: ...


Value = TypeVar("Value", bound=Sized)


class LruCache(Generic[Value]):
    """Keeps values in the order of their use.

    It evicts only when `trim` is called, so a value can be relied on just after `put`.
    """

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self.nbytes = 0
        self._values: OrderedDict[Hashable, Value] = OrderedDict()

    def __contains__(self, key: object) -> bool:
        return key in self._values

    def __getitem__(self, key: Hashable) -> Value:
        self._values.move_to_end(key)
        return self._values[key]

    def put(self, key: Hashable, value: Value) -> None:
        if key not in self._values:
            self._values[key] = value
            self.nbytes += value.nbytes

    def discard(self, key: Hashable) -> None:
        if key in self._values:
            self.nbytes -= self._values.pop(key).nbytes

    def trim(self, keep: Container[Hashable] = ()) -> None:
        """Evicts the oldest values, but for those in `keep`, until the rest fit."""
        excess = self.nbytes - self.max_bytes
        dropped = []
        for key, value in self._values.items():
            if excess <= 0:
                break
            if key not in keep:
                dropped.append(key)
                excess -= value.nbytes
        for key in dropped:
            self.discard(key)
