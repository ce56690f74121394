"""Takes the calls out of one answer as it arrives, in any format."""

import uuid
from collections.abc import Callable, Sequence

from foveal.errors import EngineError, quoted
from foveal.protocol.tools import ToolChoice
from foveal.tool_formats.base import ToolFormat
from foveal.tool_formats.parsing.answer import Answer, Parsed
from foveal.tool_formats.parsing.stream import AnswerEnd, MalformedCallError, Reading, TextStream


def new_call_id() -> str:
    return f"call_{uuid.uuid4().hex[:24]}"


def new_short_call_id() -> str:
    return uuid.uuid4().hex[:9]


class ToolParser:
    """Drives a format's reader. A call's name is given as soon as it is known, then its arguments.

    No part of a call becomes text. One that is cut short stays unfinished, and one that is
    malformed raises.
    """

    def __init__(
        self,
        tool_format: ToolFormat,
        choice: ToolChoice,
        new_id: Callable[[], str] = new_call_id,
        is_constrained: bool = False,
    ) -> None:
        """An answer that `is_constrained` is either all calls or all text, which may quote one."""
        self._format = tool_format
        self._is_required = choice.is_required
        self._stream = TextStream()
        self._answer = Answer(choice, new_id)
        starts = tool_format.call_starts(choice.functions) if is_constrained else None
        self._reading = self._read(starts)

    def feed(self, text: str, end: AnswerEnd | None = None) -> Parsed:
        """Takes the answer's next piece, and returns what can now be sent."""
        self._stream.append(text, end)
        try:
            next(self._reading, None)
        except MalformedCallError as fault:
            is_only_cut = end == "cut" and self._stream.has_run_out
            if not is_only_cut:
                raise _malformed(self._answer.open_call_name, fault) from None
        parsed = self._answer.take_parsed()
        if self._is_required and end == "cut":  # Any text is then the beginning of a call.
            return parsed._replace(text="")
        return parsed

    def _read(self, starts: Sequence[str] | None) -> Reading[None]:
        if starts is None or (yield from self._stream.starts_with(*starts)):
            yield from self._format.read(self._stream, self._answer)
        yield from self._stream.pass_rest(self._answer.write_text)
        self._answer.end_text()


def _malformed(name: str | None, fault: MalformedCallError) -> EngineError:
    call = f"call to {quoted(name)}" if name else "tool call"
    return EngineError(
        f"The model's {call} is malformed: {fault}. Ask again, with a strict tool and no stop "
        "string that its arguments could hold.",
        code="invalid_tool_call",
    )
