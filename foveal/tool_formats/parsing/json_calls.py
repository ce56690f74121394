"""Reads calls whose arguments are JSON."""

from foveal.tool_formats.parsing.answer import Answer
from foveal.tool_formats.parsing.stream import MalformedCallError, Reading, TextStream, Write
from foveal.tool_formats.parsing.values import ValueReader

_ARGUMENTS_KEYS = ("arguments", "parameters")
_OTHER_KEYS = ("id", "type")


def read_call_object(stream: TextStream, answer: Answer, is_bare: bool = False) -> Reading[None]:
    """Reads `{"name": ..., "arguments": {...}}` in any order, and leaves the call to be ended.

    An object that `is_bare` has no marker before it, so only a function's name makes it a call.
    """
    values = ValueReader(stream)
    seen = set()
    held: list[str] = []  # arguments that come before the name

    def read_value_of(key: str) -> Reading[None]:
        role = "arguments" if key in _ARGUMENTS_KEYS else key
        # Any other key would be an argument in the wrong place, and the call would lack it.
        if role in seen or role not in ("name", "arguments", *_OTHER_KEYS):
            raise MalformedCallError(f"it has a stray key, {key[:60]!r}")
        seen.add(role)
        if role == "arguments":
            write = answer.write_arguments if "name" in seen else held.append
            yield from pass_arguments(stream, write)
        elif role == "name":
            name = yield from values.take_string()
            if not name or (is_bare and name not in answer.functions):
                raise MalformedCallError("it names no function")
            answer.begin_call(name)
            answer.write_arguments("".join(held))
        else:
            yield from values.take_value()

    yield from values.read_object(read_value_of)
    if "name" not in seen:
        raise MalformedCallError("it has no name")


def pass_arguments(stream: TextStream, write: Write) -> Reading[None]:
    """Reads an object of arguments, which may also be null, or JSON inside a string."""
    values = ValueReader(stream)
    yield from stream.take_blanks()
    if (yield from values.is_at_string()):
        inner = TextStream()
        inner.append((yield from values.take_string()) or "{}", "whole")
        yield from ValueReader(inner).pass_members(write)
        yield from inner.take_blanks()
        if (yield from inner.peek()):
            raise inner.unexpected("the end of the arguments")
    elif not (yield from stream.skip("null")):
        yield from values.pass_members(write)
