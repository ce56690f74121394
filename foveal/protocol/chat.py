"""A conversation, in types that belong to no wire format."""

import hashlib
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from PIL.Image import Image

from foveal.protocol.constraint import Constraint
from foveal.protocol.tools import ToolChoice

Detail = Literal["auto", "low", "high"]
# What the prompt ends with: the start of an answer, a message to go on with, or a whole message.
Ending = Literal["new turn", "open turn", "closed turn"]


@dataclass(frozen=True)
class MediaFile:
    """A file's bytes and their hash, which is computed once however many pages the file has."""

    data: bytes = field(repr=False, compare=False)
    digest: bytes

    @classmethod
    def of(cls, data: bytes) -> "MediaFile":
        return cls(data, hashlib.sha256(data).digest())


@dataclass(frozen=True)
class DocumentPage(MediaFile):
    """A document, of which only one page is meant."""

    number: int  # from 1


ImageSource = str | bytes | Path | Image | MediaFile


@dataclass(frozen=True)
class MediaPart:
    """A file in a message. Each kind of media is a subclass, with a loader in the service."""

    source: ImageSource = field(repr=False)
    detail: Detail = "auto"
    param: str = "image"  # its field's name, for errors
    trusted: bool = False  # the user's own link, to be opened without the network guards


@dataclass(frozen=True)
class ImagePart(MediaPart):
    """An image."""


@dataclass(frozen=True)
class DocumentPart(MediaPart):
    """A PDF, a TIFF or a plain image, which stands for an image of each of its pages."""


@dataclass(frozen=True)
class VideoPart(MediaPart):
    """A video, which stands for clips of its sampled frames and the text between them."""


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: Any  # decoded from JSON


Part = str | MediaPart


@dataclass(frozen=True)
class Message:
    role: str  # system, user, assistant or tool
    parts: tuple[Part, ...]
    param: str = "messages"
    tool_calls: tuple[ToolCall, ...] = ()
    extras: Mapping[str, str] = field(default_factory=dict)  # such as name and tool_call_id

    @property
    def images(self) -> list[MediaPart]:
        """The parts that are not text, of every kind."""
        return [part for part in self.parts if isinstance(part, MediaPart)]


@dataclass(frozen=True)
class Chat:
    messages: tuple[Message, ...]
    tools: tuple[Any, ...] = ()
    tool_choice: ToolChoice | None = None
    constraint: Constraint | None = None
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    max_image_tokens: int | None = None
    image_limits: Mapping[str, int] = field(default_factory=dict)  # from mm_processor_kwargs
    video_options: Mapping[str, float] = field(default_factory=dict)  # fps and num_frames
    wants_preview: bool = False  # of its first image, from /tokenize
    reasoning_effort: str | None = None
    ending: Ending = "new turn"
    may_drop_turns: bool = False  # the oldest, if it would not fit the context
    cache_salt: str = ""
    param: str = "messages"  # the messages' field name, for errors

    @property
    def images(self) -> list[MediaPart]:
        """The parts that are not text, of every kind."""
        return [image for message in self.messages for image in message.images]

    def count_characters(self) -> int:
        """Counts every character that a template may write out, including those of schemas."""
        num_chars = 0
        structures: list[object] = [self.tools, self.template_kwargs, self.constraint]
        for message in self.messages:
            num_chars += sum(len(part) for part in message.parts if isinstance(part, str))
            structures += [message.tool_calls, message.extras]
        return num_chars + sum(len(repr(structure)) for structure in structures if structure)

    def trusted(self) -> "Chat":
        """Returns the chat as the user's own, whose links and files are opened unguarded."""
        return self.map_images(lambda image: [replace(image, trusted=True)])

    def map_images(self, change: Callable[[MediaPart], Sequence[Part]]) -> "Chat":
        """Returns the chat with each media part replaced, in order, by the parts from `change`."""
        messages = []
        for message in self.messages:
            parts: list[Part] = []
            for part in message.parts:
                parts += [part] if isinstance(part, str) else change(part)
            messages.append(replace(message, parts=tuple(parts)))
        return replace(self, messages=tuple(messages))

    def map_text(self, change: Callable[[str], str]) -> "Chat":
        """Returns the chat with `change` applied to each of the caller's strings."""

        def walk(value: Any) -> Any:
            match value:
                case str():
                    return change(value)
                case Mapping():
                    return {walk(key): walk(item) for key, item in value.items()}
                case list() | tuple():
                    return type(value)(map(walk, value))
                case ToolCall():
                    return ToolCall(walk(value.id), walk(value.name), walk(value.arguments))
                case Message():
                    return replace(
                        value,
                        parts=walk(value.parts),
                        tool_calls=walk(value.tool_calls),
                        extras=walk(value.extras),
                    )
            return value

        return replace(
            self,
            messages=walk(self.messages),
            tools=walk(self.tools),
            template_kwargs=walk(self.template_kwargs),
        )


def is_link(source: str) -> bool:
    """Says whether a source is a URL rather than a path."""
    return bool(re.match(r"(https?|file|data):", source, re.IGNORECASE))
