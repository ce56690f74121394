"""Parses calls that have no closing marker, and end the answer."""

from collections.abc import Callable, Sequence

from foveal.protocol.outputs import FunctionCall
from foveal.tool_formats.parsing.calls import JSON_DECODER, TextAndCalls
from foveal.utils.partial_match import TagFinder

CallsAndRest = tuple[list[FunctionCall], str]


class TrailingToolParser:
    """Holds all that follows `start`, and reads the calls in it when the answer ends."""

    def __init__(
        self,
        start: str,
        read_calls: Callable[[str], CallsAndRest | None],
        bare_starts: Sequence[str] = (),
    ) -> None:
        """`read_calls` returns the calls that a text begins with, and the text after them.

        An answer that begins with one of `bare_starts` needs no `start`.
        """
        self._start = start
        self._read_calls = read_calls
        self._bare_starts = tuple(bare_starts)
        self._beginning = ""  # of the answer, while it may become one of those
        self._finder = TagFinder(start)
        self._calls_text: list[str] = []  # all that has come since the calls began

    def feed(self, text: str, is_last: bool) -> TextAndCalls:
        shown = ""
        if self._calls_text:
            self._calls_text.append(text)
        else:
            shown = self._take_text(text, is_last)
        if not is_last:
            return shown, []
        rest = self._finder.release() + "".join(self._calls_text)
        calls: list[FunctionCall] = []
        while self._calls_text and (found := self._read_next(rest)):
            more_calls, rest = found
            calls += more_calls
        return shown + (rest.rstrip() if calls else rest), calls

    def _take_text(self, text: str, is_last: bool) -> str:
        """Returns the text that cannot belong to a call, and notes where the calls begin."""
        if self._bare_starts:
            self._beginning += text
            text = self._beginning
            if text.startswith(self._bare_starts):
                self._calls_text.append(text)
                return ""
            if not is_last and any(start.startswith(text) for start in self._bare_starts):
                return ""
            self._bare_starts = ()
        shown, after = self._finder.feed(text)
        if after is not None:
            self._calls_text.append(self._start + after)
        return shown

    def _read_next(self, text: str) -> CallsAndRest | None:
        """Skips what may stand before a call, which is `start` or a semicolon, and reads on."""
        text = text.lstrip().removeprefix(self._start).removeprefix(";")
        return self._read_calls(text.lstrip())


def read_json_calls(
    text: str, make_call: Callable[[object], FunctionCall | None]
) -> CallsAndRest | None:
    """Reads the JSON object, or list of objects, that `text` begins with, if each is a call."""
    try:
        value, length = JSON_DECODER.raw_decode(text)
    except (ValueError, RecursionError):
        return None
    functions = value if isinstance(value, list) else [value]
    calls = [call for call in map(make_call, functions) if call]
    if not calls or len(calls) < len(functions):
        return None
    return calls, text[length:]
