"""Writes JSON, and a large reply in chunks, between which the event loop can serve others.

A reply is made of plain values. An iterator, such as a `map`, is written as a list, and its items
are made only then. So a long list of logprobs is neither built at once nor ever held whole.
"""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice

_CHUNK_CHARS = 16_384  # about half a millisecond's work


@dataclass(frozen=True)
class RawJson:
    """A caller's value that a reply repeats. It waits as text, which takes less memory."""

    text: str


def to_json(value: object) -> str:
    """Returns JSON in ASCII, since some clients split a stream's lines at U+2028 and its like."""
    return json.dumps(value, separators=(",", ":"), allow_nan=False, default=list)


def json_chunks(value: object, prefix: str = "", suffix: str = "") -> Iterator[str]:
    """Yields a value's JSON between a prefix and a suffix. A short value is one chunk."""
    chunk = prefix
    for fragment in _fragments(value):
        if len(chunk) >= _CHUNK_CHARS:
            yield chunk
            chunk = ""
        chunk += fragment
    yield chunk + suffix


def _fragments(value: object) -> Iterator[str]:
    match value:
        case dict():
            yield "{"
            for index, (name, item) in enumerate(value.items()):
                separator = "," if index else ""
                yield f"{separator}{to_json(name)}:"
                yield from _fragments(item)
            yield "}"
        case list([dict(), *_]):  # such as the choices, each of which may be large
            for index, item in enumerate(value):
                yield "," if index else "["
                yield from _fragments(item)
            yield "]"
        case list() | tuple() | Iterator():
            yield from _batches(value)
        case RawJson(text):
            yield text
        case _:
            yield to_json(value)


def _batches(small_items: Iterable[object]) -> Iterator[str]:
    """Yields a list's text, about half a chunk at a time."""
    items = iter(small_items)
    batch_size = 1
    separator = ""
    yield "["
    while batch := list(islice(items, batch_size)):
        text = to_json(batch)[1:-1]
        yield separator + text
        separator = ","
        batch_size = max(1, batch_size * _CHUNK_CHARS // len(text) // 2)
    yield "]"
