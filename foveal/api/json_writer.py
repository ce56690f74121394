"""Writes JSON, and a large reply in chunks, between which the event loop can serve others."""

import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any, Generic, TypeVar

Item = TypeVar("Item")

_CHUNK_CHARS = 16_384  # about half a millisecond's work


@dataclass(frozen=True)
class LazyList(Generic[Item]):
    """A long list, whose items are converted to JSON values only as they are written."""

    convert: Callable[[Item], Any]
    items: Iterable[Item]

    def __iter__(self) -> Iterator[Any]:
        return map(self.convert, self.items)


@dataclass(frozen=True)
class RawJson:
    """A value that has been written already, for `json_chunks`. Text is smaller than objects."""

    text: str


def to_json(value: Any) -> str:
    """Writes ASCII only, since some clients split a stream's lines at characters such as U+2028."""
    return json.dumps(value, separators=(",", ":"), allow_nan=False, default=list)


def json_chunks(value: Any, prefix: str = "", suffix: str = "") -> Iterator[str]:
    """Yields the text of `to_json` between a prefix and a suffix. A short value is one chunk."""
    chunk = prefix
    for fragment in _fragments(value):
        if len(chunk) >= _CHUNK_CHARS:
            yield chunk
            chunk = ""
        chunk += fragment
    yield chunk + suffix


def _fragments(value: Any) -> Iterator[str]:
    match value:
        case dict():
            yield "{"
            for i, (name, item) in enumerate(value.items()):
                yield f"{',' * (i > 0)}{to_json(name)}:"
                yield from _fragments(item)
            yield "}"
        case list([dict(), *_]):
            for i, item in enumerate(value):
                yield "," if i else "["
                yield from _fragments(item)
            yield "]"
        case LazyList():
            yield "["
            items, count, comma = iter(value), 1, ""
            while batch := list(islice(items, count)):
                yield comma + (text := to_json(batch)[1:-1])
                count, comma = max(1, count * _CHUNK_CHARS // len(text) // 2), ","
            yield "]"
        case RawJson(text):
            yield text
        case _:
            yield to_json(value)
