"""Reads `<function=go>` and its `<parameter=x>` elements, whose values are bare text or JSON."""

import re

from foveal.tool_formats.parsing.answer import Answer
from foveal.tool_formats.parsing.arguments import Parameter
from foveal.tool_formats.parsing.stream import Reading, TextStream, Write
from foveal.tool_formats.parsing.values import ValueReader, escape

_NAME = re.compile(r"[^>\n]*")
_PARAMETER = "<parameter="
_PARAMETER_END = "</parameter>"
_FUNCTION_END = "</function>"
_CALL_END = "</tool_call>"
# The line break at either end of a value belongs to the format, and any other to the value.
_VALUE_ENDS = (_PARAMETER_END, _FUNCTION_END, f"\n{_PARAMETER_END}", f"\n{_FUNCTION_END}")
_MAX_UNDECIDED_CHARS = 64  # past which a value of several possible types waits for its end


def read_xml_call(stream: TextStream, answer: Answer) -> Reading[None]:
    """Reads one function's element, and leaves the call to be ended."""
    yield from stream.expect("<function=")
    name = yield from _take_name(stream)
    answer.begin_call(name)
    keys = [] if answer.has_grammar else answer.list_parameters()  # A grammar forgets no end tag.
    unread = {f"\n{_PARAMETER}{key}>" for key in keys}
    comma = ""
    yield from stream.take_blanks()
    while (yield from stream.skip(_PARAMETER)):
        key = yield from _take_name(stream)
        unread.discard(f"\n{_PARAMETER}{key}>")
        answer.write_arguments(f'{comma}"{escape(key)}": ')
        comma = ", "
        yield from stream.skip("\n")
        yield from _pass_value(stream, answer.find_parameter(key), answer.write_arguments, unread)
        yield from stream.take_blanks()
    yield from stream.expect(_FUNCTION_END)


def _take_name(stream: TextStream) -> Reading[str]:
    name = yield from stream.take_run(_NAME)
    if not (name and (yield from stream.skip(">"))):
        raise stream.unexpected("a name and >")
    return name


def _pass_value(
    stream: TextStream, parameter: Parameter, write: Write, unread: set[str]
) -> Reading[None]:
    """Reads a value and its end tag, which the last value may lack.

    One of the `unread` parameters' tags at a line's start shows that the end tag was forgotten.
    """
    if parameter.is_surely_json((yield from stream.peek())):
        yield from ValueReader(stream).pass_value(write)
        yield from stream.take_blanks()
        yield from stream.skip(_PARAMETER_END)
        return
    value = _BareValue(parameter, write)
    tags = (*_VALUE_ENDS, *sorted(unread))
    while (end := (yield from stream.pass_until(tags, value.write))) in _VALUE_ENDS:
        tag = stream.take(len(end))
        blanks = yield from stream.take_blanks()
        # A value may quote either tag, so what follows decides.
        if tag.endswith(_PARAMETER_END):
            is_end = yield from stream.starts_with(_PARAMETER, _FUNCTION_END, _CALL_END)
        else:
            is_end = yield from stream.starts_with(_CALL_END)
        if is_end:
            value.end()
            if tag.endswith(_FUNCTION_END):
                stream.put_back(_FUNCTION_END)
            return
        if stream.has_run_out:
            break
        value.write(tag)
        stream.put_back(blanks)  # which may begin the real end tag
    raise stream.unexpected(_PARAMETER_END)


class _BareValue:
    """Writes a value as JSON: as it comes once it has to be a string, and otherwise at its end."""

    def __init__(self, parameter: Parameter, write: Write) -> None:
        self._parameter = parameter
        self._write = write
        self._held: list[str] = []
        self._beginning = ""
        self._is_string = False

    def write(self, text: str) -> None:
        if self._is_string:
            self._write(escape(text))
            return
        self._held.append(text)
        self._beginning = (self._beginning + text)[:_MAX_UNDECIDED_CHARS]
        if self._parameter.is_surely_text(self._beginning):
            self._is_string = True
            self._write('"' + escape("".join(self._held)))

    def end(self) -> None:
        if self._is_string:
            self._write('"')
        else:
            self._write(self._parameter.cast_to_json("".join(self._held), is_quoted=False))
