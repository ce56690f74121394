"""Reads the values of a call's arguments, and writes them as JSON while they arrive.

It takes JSON, and what models write in its place with only one possible meaning: Python's words
and quotes, bare keys, and line breaks inside a string. Numbers stay as they were written.
"""

import json
import re
from collections.abc import Callable

from foveal.tool_formats.parsing.arguments import PYTHON_WORDS
from foveal.tool_formats.parsing.stream import MalformedCallError, Reading, TextStream, Write

_MAX_DEPTH = 100  # which a past call may have too
_WORD = re.compile(r"[\w.+-]*")
_SCALAR = re.compile(r"true|false|null|-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_BARE_KEY = re.compile(r"""[^][{}<>:,"\n]*""")
_PLAIN_CHARACTERS = {'"': re.compile(r'[^"\\]*'), "'": re.compile(r"[^'\\]*")}
_ESCAPED = '"\\/bfnrtu'


def escape(text: str) -> str:
    """Returns text as it is written inside a JSON string."""
    return json.dumps(text, ensure_ascii=False)[1:-1]


class ValueReader:
    """Reads values from a stream. `raw_quote` is a format's own quote, with no escapes inside."""

    def __init__(self, stream: TextStream, raw_quote: str = "") -> None:
        self._stream = stream
        self._raw_quote = raw_quote
        self._quotes = tuple(filter(None, ['"', "'", raw_quote]))
        self._depth = 0

    def pass_value(self, write: Write) -> Reading[None]:
        stream = self._stream
        yield from stream.take_blanks()
        if (yield from self.is_at_string()):
            write('"')
            yield from self._pass_string(write)
            write('"')
        elif (yield from stream.starts_with("{")):
            write("{")
            yield from self.pass_members(write)
            write("}")
        elif (yield from stream.skip("[")):
            write("[")
            yield from self._read_items("]", lambda: self.pass_value(write), write)
            write("]")
        else:
            write((yield from self._take_scalar()))

    def take_value(self) -> Reading[str]:
        parts: list[str] = []
        yield from self.pass_value(parts.append)
        return "".join(parts)

    def take_string(self) -> Reading[str]:
        yield from self._stream.take_blanks()
        if not (yield from self.is_at_string()):
            raise self._stream.unexpected("a string")
        try:
            string: str = json.loads((yield from self.take_value()))
            string.encode()  # it raises on half a character
        except ValueError:
            raise MalformedCallError("a string has a bad escape") from None
        return string

    def is_at_string(self) -> Reading[bool]:
        return (yield from self._stream.starts_with(*self._quotes))

    def pass_members(
        self, write: Write, pass_value_of: Callable[[str], Reading[None]] | None = None
    ) -> Reading[None]:
        """Reads an object, and writes what is between its braces."""

        def pass_member(key: str) -> Reading[None]:
            write(f'"{escape(key)}": ')
            if pass_value_of:
                yield from pass_value_of(key)
            else:
                yield from self.pass_value(write)

        yield from self.read_object(pass_member, write)

    def read_object(
        self, read_value_of: Callable[[str], Reading[None]], write: Write | None = None
    ) -> Reading[None]:
        """Reads an object's keys, and has each one's value read. `write` gets the commas."""

        def read_member() -> Reading[None]:
            key = yield from self._take_key()
            yield from self._stream.expect(":")
            yield from self._stream.take_blanks()
            yield from read_value_of(key)

        yield from self._stream.expect("{")
        yield from self._read_items("}", read_member, write)

    def _read_items(
        self, closing: str, read_item: Callable[[], Reading[None]], write: Write | None
    ) -> Reading[None]:
        stream = self._stream
        self._depth += 1
        if self._depth > _MAX_DEPTH:
            raise MalformedCallError(f"its arguments are nested over {_MAX_DEPTH} deep")
        yield from stream.take_blanks()
        has_more = not (yield from stream.starts_with(closing))
        while has_more:
            yield from read_item()
            yield from stream.take_blanks()
            has_more = yield from stream.skip(",")
            if has_more and write:
                write(", ")
        yield from stream.expect(closing)
        self._depth -= 1

    def _take_key(self) -> Reading[str]:
        yield from self._stream.take_blanks()
        if (yield from self.is_at_string()):
            return (yield from self.take_string())
        key = yield from self._stream.take_run(_BARE_KEY)
        if not key:
            raise self._stream.unexpected("a key")
        return key.strip()

    def _take_scalar(self) -> Reading[str]:
        word = yield from self._stream.take_run(_WORD)
        if not word:
            raise self._stream.unexpected("a value")
        word = PYTHON_WORDS.get(word, word)
        if not _SCALAR.fullmatch(word):
            raise MalformedCallError(f"{word[:60]!r} is no JSON value")
        return word

    def _pass_string(self, write: Write) -> Reading[None]:
        """Reads a string with its quotes, and writes what is between them."""
        stream = self._stream

        def write_escaped(text: str) -> None:
            write(escape(text))

        quote = self._raw_quote
        if quote and (yield from stream.skip(quote)):
            yield from stream.pass_until((quote,), write_escaped)
        else:
            quote = stream.take(1)
            yield from stream.pass_run(_PLAIN_CHARACTERS[quote], write_escaped)
            while (yield from stream.skip("\\")):
                write((yield from self._take_escape()))
                yield from stream.pass_run(_PLAIN_CHARACTERS[quote], write_escaped)
        if not (yield from stream.skip(quote)):
            raise stream.unexpected("the rest of a string")

    def _take_escape(self) -> Reading[str]:
        letter = yield from self._stream.peek()
        if not letter or letter not in f"{_ESCAPED}'":
            raise self._stream.unexpected("an escape")
        self._stream.take(1)
        return letter if letter == "'" else f"\\{letter}"
