"""The models of Anthropic's messages and their content blocks."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from foveal.api.paragraphs import as_paragraphs, join_paragraphs
from foveal.errors import RequestError
from foveal.protocol.chat import DocumentPart, ImagePart, Message, Part, ToolCall
from foveal.protocol.request_model import (
    ByField,
    ByKind,
    Checked,
    Fields,
    Items,
    JsonObject,
    RequestModel,
    Unsupported,
    with_params,
)
from foveal.utils import validation

_STRING_OR_BLOCKS = ByKind("a string or a list of blocks")


class Base64Source(RequestModel):
    type: Literal["base64"]
    data: str

    @property
    def url(self) -> str:
        return f"data:application/octet-stream;base64,{self.data}"  # the bytes show their format


class UrlSource(RequestModel):
    type: Literal["url"]
    url: str


class TextSource(RequestModel):
    type: Literal["text"]
    data: str


class ContentSource(RequestModel):
    type: Literal["content"]
    content: "PlainContent"


class Block(RequestModel):
    citations: object = None


class TextBlock(Block):
    type: Literal["text"]
    text: str

    @classmethod
    def prepare(cls, fields: Fields) -> None:
        if "source" in fields:
            raise RequestError("has a source in a text block. Send two blocks.")

    def to_parts(self, param: str) -> list[Part]:
        return [self.text] if self.text else []


def _refuse_citations(value: object, param: str) -> object:
    if validation.mapping(value, param).get("enabled"):
        raise RequestError(
            "are not supported. Leave them out.", param=param, code="unsupported_parameter"
        )
    return value


class Transformations(RequestModel):
    unsupported: ClassVar[Unsupported] = {"oversized_image": ("downsize",)}


class _MediaBlock(Block):
    citations: Annotated[dict[str, Any], Checked(_refuse_citations)] | None = None
    transformations: Transformations | None = None
    title: str | None = None
    context: str | None = None

    def _headings(self) -> list[Part]:
        return [f"{text}\n" for text in (self.title, self.context) if text is not None]


class ImageBlock(_MediaBlock):
    type: Literal["image"]
    source: Annotated[Base64Source | UrlSource, ByField()]

    def to_parts(self, param: str) -> list[Part]:
        return [*self._headings(), ImagePart(self.source.url, "auto", f"{param}.source")]


class DocumentBlock(_MediaBlock):
    type: Literal["document"]
    source: Annotated[Base64Source | UrlSource | TextSource | ContentSource, ByField()]

    def to_parts(self, param: str) -> list[Part]:
        param = f"{param}.source"
        parts = self._headings()
        if isinstance(self.source, TextSource):
            parts.append(self.source.data)
        elif isinstance(self.source, ContentSource):
            parts += to_paragraphs(self.source.content, f"{param}.content")
        else:
            parts.append(DocumentPart(self.source.url, "auto", param))
        return parts


class SearchResultBlock(_MediaBlock):
    type: Literal["search_result"]
    source: str
    content: Items[TextBlock]

    def to_parts(self, param: str) -> list[Part]:
        heading = "\n".join(filter(None, [self.title, f"Source: {self.source}"]))
        texts = [block.text for block in self.content]
        return [join_paragraphs([heading, *texts])]


class ToolReferenceBlock(Block):
    """What a client's own search for tools has found. The model has been shown every tool."""

    type: Literal["tool_reference"]
    tool_name: str

    def to_parts(self, param: str) -> list[Part]:
        return [f"The tool {self.tool_name} can be called."]


PlainBlock = TextBlock | ImageBlock | DocumentBlock | SearchResultBlock | ToolReferenceBlock
PlainContent = Annotated[str | Items[Annotated[PlainBlock, ByField()]], _STRING_OR_BLOCKS]
# A document may hold blocks, so these two could not be finished until now.
ContentSource.model_rebuild()
DocumentBlock.model_rebuild()


def to_paragraphs(content: str | Sequence[PlainBlock], param: str) -> tuple[Part, ...]:
    if isinstance(content, str):
        return as_paragraphs([content])
    parts: list[Part] = []
    for block, block_param in with_params(content, param):
        parts += block.to_parts(block_param)
    return as_paragraphs(parts)


class ToolResultBlock(Block):
    unsupported: ClassVar[Unsupported] = {"status": ("completed", "failed")}

    type: Literal["tool_result"]
    content: PlainContent = ""
    status: Literal["completed", "failed"] = "completed"
    is_error: bool = False
    tool_use_id: str

    def to_message(self, param: str) -> Message:
        parts = to_paragraphs(self.content, f"{param}.content")
        if self.is_error or self.status == "failed":
            parts = _marked_as_error(parts)
        return Message("tool", parts, param, extras={"tool_call_id": self.tool_use_id})


def _marked_as_error(parts: tuple[Part, ...]) -> tuple[Part, ...]:
    if parts and isinstance(parts[0], str):
        return (f"Error: {parts[0]}", *parts[1:])
    return ("Error: ", *parts)


class ToolUseBlock(Block):
    type: Literal["tool_use"]
    input: JsonObject = Field(default_factory=dict)
    id: str
    name: str


class ThinkingBlock(Block):
    type: Literal["thinking"]
    thinking: str


class RedactedThinkingBlock(Block):
    """Another model's thinking, which cannot be read."""

    type: Literal["redacted_thinking"]


class _Message(RequestModel):
    unsupported: ClassVar[Unsupported] = {"clear_at": ("never",), "output_config": ({},)}


class SystemMessage(_Message):
    role: Literal["system"]
    content: PlainContent

    def to_messages(self, param: str) -> list[Message]:
        return [Message("system", to_paragraphs(self.content, f"{param}.content"), param)]


UserBlock = Annotated[PlainBlock | ToolResultBlock, ByField()]


class UserMessage(_Message):
    role: Literal["user"]
    content: Annotated[str | Items[UserBlock], _STRING_OR_BLOCKS]

    def to_messages(self, param: str) -> list[Message]:
        """Returns each tool's result as a message of its own, as templates expect."""
        if isinstance(self.content, str):
            return [Message("user", as_paragraphs([self.content]), param)]
        messages = []
        blocks = with_params(self.content, f"{param}.content")
        for are_results, run in groupby(blocks, lambda pair: isinstance(pair[0], ToolResultBlock)):
            parts: list[Part] = []
            for block, block_param in run:
                if isinstance(block, ToolResultBlock):
                    messages.append(block.to_message(block_param))
                else:
                    parts += block.to_parts(block_param)
            if not are_results:
                messages.append(Message("user", as_paragraphs(parts), param))
        return messages or [Message("user", (), param)]


def join_reminders(messages: Iterable[Message]) -> tuple[Message, ...]:
    """Joins an agent's own notes to the result before them, as a user's turn would end the loop."""
    groups: list[list[Message]] = []
    for message in messages:
        if groups and groups[-1][0].role == "tool" and _is_reminder(message):
            groups[-1].append(message)
        else:
            groups.append([message])
    return tuple(map(_join, groups))


def _join(messages: list[Message]) -> Message:
    if len(messages) == 1:
        return messages[0]
    parts = (part for message in messages for part in message.parts)
    return replace(messages[0], parts=as_paragraphs(parts))


def _is_reminder(message: Message) -> bool:
    """Says whether a user's turn holds reminders, and no word of the user's."""
    if message.role != "user" or message.images:
        return False
    *reminders, rest = "".join(map(str, message.parts)).split("</system-reminder>")
    are_whole = all(text.lstrip().startswith("<system-reminder>") for text in reminders)
    return bool(reminders) and are_whole and not rest.strip()


AssistantBlock = Annotated[
    PlainBlock | ToolUseBlock | ThinkingBlock | RedactedThinkingBlock, ByField()
]


class AssistantMessage(_Message):
    role: Literal["assistant"]
    content: Annotated[str | Items[AssistantBlock], _STRING_OR_BLOCKS]

    def to_messages(self, param: str) -> list[Message]:
        if isinstance(self.content, str):
            return [Message("assistant", as_paragraphs([self.content]), param)]
        parts: list[Part] = []
        calls = []
        thoughts = []
        for block, block_param in with_params(self.content, f"{param}.content"):
            if isinstance(block, ToolUseBlock):
                calls.append(ToolCall(block.id, block.name, block.input))
            elif isinstance(block, ThinkingBlock):
                thoughts.append(block.thinking)
            elif not isinstance(block, RedactedThinkingBlock):
                parts += block.to_parts(block_param)

        # An answer with citations is split into blocks in the middle of its sentences.
        is_one_text = any(block.citations for block in self.content)
        reasoning = join_paragraphs(thoughts)
        message = Message(
            role="assistant",
            parts=tuple(parts) if is_one_text else as_paragraphs(parts),
            param=param,
            tool_calls=tuple(calls),
            extras={"reasoning_content": reasoning} if reasoning else {},
        )
        return [message]


AnthropicMessage = Annotated[UserMessage | AssistantMessage | SystemMessage, ByField("role")]
