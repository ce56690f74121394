"""A conversation as plain types, and the one reader of OpenAI's message format."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, cast

from PIL.Image import Image

from foveal.errors import RequestError
from foveal.protocol.constraint import Constraint, read_constraint
from foveal.protocol.tools import ToolChoice, read_function, read_tools
from foveal.utils import validation

Detail = Literal["auto", "low", "high"]
ImageSource = str | bytes | Path | Image


@dataclass(frozen=True)
class ImagePart:
    source: ImageSource = field(repr=False)
    detail: Detail = "auto"
    param: str = "image"  # what an error calls it
    trusted: bool = False  # the user's own link, to be opened without the network guards
    is_document: bool = False  # it stands for each of its pages
    page: int | None = None  # of a document, from 1


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: Any  # decoded from JSON


Part = str | ImagePart


@dataclass(frozen=True)
class Message:
    role: str  # system, user, assistant or tool
    parts: tuple[Part, ...]
    param: str = "messages"
    tool_calls: tuple[ToolCall, ...] = ()
    extras: Mapping[str, str] = field(default_factory=dict)  # such as name and tool_call_id

    @property
    def images(self) -> list[ImagePart]:
        return [part for part in self.parts if isinstance(part, ImagePart)]


@dataclass(frozen=True)
class Chat:
    messages: tuple[Message, ...]
    tools: tuple[Any, ...] = ()
    tool_choice: ToolChoice | None = None
    constraint: Constraint | None = None
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    max_image_tokens: int | None = None
    cache_salt: str = ""
    param: str = "messages"  # what an error calls them

    @property
    def images(self) -> list[ImagePart]:
        return [image for message in self.messages for image in message.images]

    def count_characters(self) -> int:
        """Of everything that a template may write out: a schema's numbers and commas too."""
        texts = [part for m in self.messages for part in m.parts if isinstance(part, str)]
        others = [self.tools, self.template_kwargs, self.constraint]
        others += [extra for m in self.messages for extra in (m.tool_calls, m.extras)]
        return sum(map(len, texts)) + sum(len(repr(other)) for other in others if other)

    def trusted(self) -> "Chat":
        """The chat as the user's own, whose links and files are opened without the guards."""
        return self.map_images(lambda image: [replace(image, trusted=True)])

    def map_images(self, change: Callable[[ImagePart], Sequence[ImagePart]]) -> "Chat":
        """The chat with each image, in turn, replaced by those that `change` gives for it."""

        def changed(message: Message) -> Message:
            parts = ([part] if isinstance(part, str) else change(part) for part in message.parts)
            return replace(message, parts=tuple(part for some in parts for part in some))

        return replace(self, messages=tuple(map(changed, self.messages)))

    def map_text(self, change: Callable[[str], str]) -> "Chat":
        """The chat with `change` applied to every string of the caller's that a template sees."""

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
                    parts, calls, extras = walk((value.parts, value.tool_calls, value.extras))
                    return replace(value, parts=parts, tool_calls=calls, extras=extras)
            return value

        messages, tools, kwargs = walk((self.messages, self.tools, self.template_kwargs))
        return replace(self, messages=messages, tools=tools, template_kwargs=kwargs)


def is_link(source: str) -> bool:
    """As against a path."""
    return bool(re.match(r"(https?|file|data):", source, re.IGNORECASE))


def read_chat(request: Mapping[str, Any]) -> Chat:
    """Read the fields of a chat request that shape its prompt. Null means absent."""
    given = validation.present(request, "request")
    messages = [
        _read_message(*item) for item in validation.items(given.get("messages"), "messages")
    ]
    if not messages:
        raise RequestError("is empty. Send at least one message.", param="messages")
    chat = Chat(tuple(messages), *read_tools(given, nested=True), read_constraint(given))
    return with_options(chat, given)


def with_options(chat: Chat, given: Mapping[str, Any]) -> Chat:
    """The fields beyond OpenAI's, which a chat and the Responses API share."""
    cap, kwargs = given.get("max_image_tokens"), given.get("chat_template_kwargs", {})
    return replace(
        chat,
        template_kwargs=validation.mapping(kwargs, "chat_template_kwargs"),
        max_image_tokens=None if cap is None else validation.integer(cap, "max_image_tokens", 1),
        cache_salt=validation.string(given.get("cache_salt", ""), "cache_salt"),
    )


def read_file(value: object, param: str) -> ImagePart:
    file = validation.present(value, param)
    source = file.get("file_data", file.get("file_url"))
    if source is None and "file_id" in file:
        raise RequestError(
            "no files are stored here. Send the file itself, as file_data.",
            param=f"{param}.file_id",
            code="unsupported_parameter",
        )
    if not isinstance(source, ImageSource):
        raise validation.wrong(source, "a data URL", f"{param}.file_data")
    detail = read_detail(file.get("detail"), f"{param}.detail")
    return ImagePart(source, detail, param, is_document=True)


def read_detail(value: object, param: str) -> Detail:
    detail = "auto" if value is None else value
    return cast(Detail, validation.choice(detail, ("auto", "low", "high"), param))


def _read_message(value: object, param: str) -> Message:
    message = validation.present(value, param)
    roles = ("system", "developer", "user", "assistant", "tool")
    role = validation.choice(message.get("role"), roles, f"{param}.role")
    for name, remedy in [("audio", "Send text"), ("function_call", "Use tool_calls")]:
        if name in message:
            raise RequestError(f"is not supported. {remedy}.", param=f"{param}.{name}")
    if "images" in message:  # Ollama's way; passing over it would answer blind
        raise RequestError("send images as image_url parts of content.", param=f"{param}.images")

    content = message.get("content")
    if content is None and role in ("assistant", "tool"):
        content = message.get("refusal", "")
    if isinstance(content, str):
        parts: list[Part] = [content]
    elif isinstance(content, list | tuple):
        parts = [_read_part(*item) for item in validation.items(content, f"{param}.content")]
    else:
        raise validation.wrong(content, "a string or a list of parts", f"{param}.content")

    calls = validation.items(message.get("tool_calls", ()), f"{param}.tool_calls")
    extras: dict[str, str] = {
        name: validation.string(message[name], f"{param}.{name}")
        for name in ("name", "tool_call_id", "reasoning_content")
        if name in message
    }
    return Message(
        "system" if role == "developer" else role,
        tuple(part for part in parts if part != ""),
        param,
        tuple(_read_tool_call(*item) for item in calls),
        extras,
    )


def _read_part(value: object, param: str) -> Part:
    if isinstance(value, str):
        return value
    part = validation.mapping(value, param)
    kinds = ("text", "image_url", "file", "refusal")
    kind = validation.choice(part.get("type"), kinds, f"{param}.type")
    for other in kinds[:3]:
        if other != kind and part.get(other):
            raise RequestError(f"has {other} in a {kind} part. Send two parts.", param=param)
    param = f"{param}.{kind}"
    if kind == "file":
        return read_file(part.get(kind), param)
    if kind != "image_url":
        return validation.string(part.get(kind), param)
    image = part.get("image_url")
    if not isinstance(image, Mapping):
        image = {"url": image}
    source = image.get("url")
    if not isinstance(source, ImageSource):
        raise validation.wrong(source, "a link or a data URL", f"{param}.url")
    detail = part.get("detail") if image.get("detail") is None else image["detail"]
    return ImagePart(source, read_detail(detail, f"{param}.detail"), param)


def _read_tool_call(value: Any, param: str) -> ToolCall:
    function, _ = read_function(value, param)
    return past_call(validation.string(value.get("id") or "", f"{param}.id"), function)


def past_call(call_id: str, function: Mapping[str, Any]) -> ToolCall:
    arguments = function.get("arguments") or {}
    # Templates want the arguments decoded. A model's broken JSON is history too, and stays text.
    if isinstance(arguments, str) and arguments.count("[") + arguments.count("{") < 200:
        with suppress(ValueError):
            arguments = json.loads(arguments)
    return ToolCall(call_id, function["name"], arguments)
