"""A conversation as plain types, and the one reader of OpenAI's message format."""

import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, cast

from PIL.Image import Image

from foveal import fields
from foveal.errors import RequestError

Detail = Literal["auto", "low", "high"]
ImageSource = str | bytes | Path | Image


@dataclass(frozen=True)
class ImagePart:
    source: ImageSource = field(repr=False)
    detail: Detail = "auto"
    param: str = "image"  # what an error calls it
    trusted: bool = False  # the user's own link, to be opened without the network guards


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
    may_call_tools: bool = False
    parallel_tool_calls: bool = True
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    max_image_tokens: int | None = None
    cache_salt: str = ""

    @property
    def images(self) -> list[ImagePart]:
        return [image for message in self.messages for image in message.images]

    def count_characters(self) -> int:
        """Of everything that a template may write out: a schema's numbers and commas too."""
        texts = [part for m in self.messages for part in m.parts if isinstance(part, str)]
        others = [self.tools, self.template_kwargs]
        others += [extra for m in self.messages for extra in (m.tool_calls, m.extras)]
        return sum(map(len, texts)) + sum(len(repr(other)) for other in others if other)

    def trusted(self) -> "Chat":
        """The chat as the user's own, whose links and files are opened without the guards."""

        def trust(message: Message) -> Message:
            parts = (p if isinstance(p, str) else replace(p, trusted=True) for p in message.parts)
            return replace(message, parts=tuple(parts))

        return replace(self, messages=tuple(map(trust, self.messages)))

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


def read_chat(request: Mapping[str, Any]) -> Chat:
    """Read the fields of a chat request that shape its prompt. Null means absent."""
    given = {name: value for name, value in request.items() if value is not None}
    messages = [_read_message(*item) for item in fields.items(given.get("messages"), "messages")]
    if not messages:
        raise RequestError("is empty. Send at least one message.", param="messages")
    tools = [_read_tool(*item) for item in fields.items(given.get("tools", ()), "tools")]
    tool_choice = given.get("tool_choice", "auto")
    if tool_choice not in ("auto", "none"):
        raise RequestError(
            'a tool call cannot be forced. Use "auto" or "none".',
            param="tool_choice",
            code="unsupported_parameter",
        )
    kwargs = fields.mapping(given.get("chat_template_kwargs", {}), "chat_template_kwargs")
    cap = given.get("max_image_tokens")
    return Chat(
        tuple(messages),
        tuple(tools),
        may_call_tools=bool(tools) and tool_choice == "auto",
        parallel_tool_calls=fields.boolean(
            given.get("parallel_tool_calls", True), "parallel_tool_calls"
        ),
        template_kwargs=kwargs,
        max_image_tokens=None if cap is None else fields.integer(cap, "max_image_tokens", 1),
        cache_salt=fields.string(given.get("cache_salt", ""), "cache_salt"),
    )


def read_detail(value: object, param: str) -> Detail:
    detail = "auto" if value is None else value
    return cast(Detail, fields.choice(detail, ("auto", "low", "high"), param))


def _read_message(value: object, param: str) -> Message:
    message = {
        name: item for name, item in fields.mapping(value, param).items() if item is not None
    }
    roles = ("system", "developer", "user", "assistant", "tool")
    role = fields.choice(message.get("role"), roles, f"{param}.role")
    for name, cure in [("audio", "Send text"), ("function_call", "Use tool_calls")]:
        if name in message:
            raise RequestError(f"is not supported. {cure}.", param=f"{param}.{name}")
    if "images" in message:  # Ollama's way; passing over it would answer blind
        raise RequestError("send images as image_url parts of content.", param=f"{param}.images")

    content = message.get("content")
    if content is None and role in ("assistant", "tool"):
        content = message.get("refusal", "")
    if isinstance(content, str):
        parts: list[Part] = [content]
    elif isinstance(content, list | tuple):
        parts = [_read_part(*item) for item in fields.items(content, f"{param}.content")]
    else:
        raise fields.wrong(content, "a string or a list of parts", f"{param}.content")

    calls = fields.items(message.get("tool_calls", ()), f"{param}.tool_calls")
    extras: dict[str, str] = {
        name: fields.string(message[name], f"{param}.{name}")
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
    part = fields.mapping(value, param)
    kind = fields.choice(part.get("type"), ("text", "image_url", "refusal"), f"{param}.type")
    other = "text" if kind == "image_url" else "image_url"
    if part.get(other):
        raise RequestError(f"has {other} in a {kind} part. Send two parts.", param=param)
    param = f"{param}.{kind}"
    if kind != "image_url":
        return fields.string(part.get(kind), param)
    image = part.get("image_url")
    if not isinstance(image, Mapping):
        image = {"url": image}
    source = image.get("url")
    if not isinstance(source, ImageSource):
        raise fields.wrong(source, "a link or a data URL", f"{param}.url")
    detail = part.get("detail") if image.get("detail") is None else image["detail"]
    return ImagePart(source, read_detail(detail, f"{param}.detail"), param)


def _read_function(value: object, param: str) -> Mapping[str, Any]:
    holder = fields.mapping(value, param)
    fields.choice(holder.get("type") or "function", ("function",), f"{param}.type")
    function = fields.mapping(holder.get("function"), f"{param}.function")
    fields.string(function.get("name"), f"{param}.function.name")
    return function


def _read_tool(value: object, param: str) -> dict[str, Any]:
    function = _read_function(value, param)
    if function.get("strict"):
        raise RequestError(
            "arguments cannot be held to the schema. Leave strict out.",
            param=f"{param}.function.strict",
            code="unsupported_parameter",
        )
    return {"type": "function", "function": dict(function)}


def _read_tool_call(value: Any, param: str) -> ToolCall:
    function = _read_function(value, param)
    arguments = function.get("arguments") or {}
    # Templates want the arguments decoded. A model's broken JSON is history too, and stays text.
    if isinstance(arguments, str) and arguments.count("[") + arguments.count("{") < 200:
        with suppress(ValueError):
            arguments = json.loads(arguments)
    return ToolCall(
        fields.string(value.get("id") or "", f"{param}.id"), function["name"], arguments
    )
