"""The interface of a tool format."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import ClassVar

from foveal.grammar.lark import Fragment
from foveal.protocol.chat import Message
from foveal.protocol.constraint import Constraint
from foveal.protocol.tools import Function, ToolChoice
from foveal.tool_formats.parsing.answer import Answer
from foveal.tool_formats.parsing.stream import (
    Reading,
    TextStream,
)
from foveal.tool_formats.parsing.template import ResponseTemplate


@dataclass(frozen=True)
class TemplateSample:
    """What a chat template makes of one call, whose arguments are `{"x": 1}`."""

    name: str  # of the called function
    caller: Message  # the assistant's message that holds the call
    prompt: str  # a user's turn, and the start of the answer
    with_call: str  # the same turn, and `caller`
    render: Callable[[Sequence[Message]], str]  # that turn and other messages; empty on an error
    roles: Collection[str]  # those whose text the template shows
    shows_calls: bool  # whether it reads a message's `tool_calls`
    response_template: ResponseTemplate | None


@dataclass(frozen=True)
class ToolFormat(ABC):
    """One way of writing tool calls.

    A format is a value. It is pickled for the grammars' process, which imports its module, so that
    module should import transformers only inside functions.
    """

    parser_name: ClassVar[str] = ""  # the name that `--tool-call-parser` leads to, if any
    result_role: ClassVar[str] = "tool"  # the role in which the template shows a tool's result

    @classmethod
    @abstractmethod
    def detect(cls, sample: TemplateSample) -> "ToolFormat | None":
        """Returns the format if the template writes its calls that way."""

    @classmethod
    def render_past(cls, message: Message) -> list[Message]:
        """Returns a message that has calls as the messages that the template expects.

        Most templates write a message's `tool_calls` themselves.
        """
        return [message]

    @abstractmethod
    def grammar(self, choice: ToolChoice, allows_text: bool) -> Fragment:
        """Returns the grammar of an answer's calls, and with `allows_text` of free text too.

        Raises UnwritableError if the format cannot be held to the functions' schemas.
        """

    @abstractmethod
    def read(self, stream: TextStream, answer: Answer) -> Reading[None]:
        """Reads an answer's text and calls into `answer`. Whatever it leaves unread is text.

        Raises MalformedCallError for a call that is not valid, or not whole.
        """

    @abstractmethod
    def can_serve(self, choice: ToolChoice, constraint: Constraint | None) -> bool:
        """Says whether the format fits a request. The default format is asked for if not."""

    @abstractmethod
    def markers(self) -> list[str]:
        """Returns text that holds each token which the parser and the grammar need to see."""

    @abstractmethod
    def call_starts(self, functions: Sequence[Function]) -> list[str]:
        """Returns how an answer of calls alone may begin, to tell it from a constrained answer."""
