"""Reads OpenAI's chat messages into a Chat."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, cast

from foveal.config.processor_kwargs import read_processor_kwargs
from foveal.config.video_options import merge_sampling, read_video_options
from foveal.errors import RequestError
from foveal.protocol.chat import (
    Chat,
    Detail,
    DocumentPart,
    ImagePart,
    ImageSource,
    Message,
    Part,
    ToolCall,
    VideoPart,
)
from foveal.protocol.openai.constraints import read_constraint
from foveal.protocol.openai.tools import read_function, read_tools
from foveal.utils import validation


def read_chat(request: Mapping[str, Any]) -> Chat:
    """Reads the fields of a chat request that make its prompt. A null field counts as absent."""
    given = validation.present(request, "request")
    messages = [
        _read_message(*item) for item in validation.items(given.get("messages"), "messages")
    ]
    if not messages:
        raise RequestError("is empty. Send at least one message.", param="messages")
    chat = Chat(tuple(messages), *read_tools(given, nested=True), read_constraint(given))
    return with_extra_fields(_with_ending(chat, given), given)


def _with_ending(chat: Chat, given: Mapping[str, Any]) -> Chat:
    continues = validation.boolean(given.get(name := "continue_final_message", False), name)
    begins = validation.boolean(given.get(other := "add_generation_prompt", not continues), other)
    if continues and begins:
        raise RequestError(f"cannot be used with {other}. Set that to false.", param=name)
    if continues:
        return continuing(chat)
    return chat if begins else replace(chat, ending="closed turn")


def continuing(chat: Chat) -> Chat:
    """Returns a chat whose answer goes on from its last message."""
    *before, last = chat.messages
    if before and last.role == "assistant" and not (last.parts or last.tool_calls):
        return replace(chat, messages=tuple(before))
    if last.tool_calls or not (last.parts and isinstance(last.parts[-1], str)):
        raise RequestError("has to end with text, for the answer to go on from.", param=last.param)
    return replace(chat, ending="open turn")


def read_effort(value: object, param: str) -> str | None:
    levels = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
    return None if value is None else validation.choice(value, levels, param)


def with_extra_fields(chat: Chat, given: Mapping[str, Any]) -> Chat:
    """Adds the fields beyond OpenAI's, which both chats and the Responses API accept."""
    template_kwargs = given.get("chat_template_kwargs", {})
    max_image_tokens = given.get("max_image_tokens")
    if max_image_tokens is not None:
        max_image_tokens = validation.integer(max_image_tokens, "max_image_tokens", 1)
    processor_kwargs = read_processor_kwargs(
        given.get("mm_processor_kwargs", {}), "mm_processor_kwargs"
    )
    video_options = read_video_options(given.get("media_io_kwargs", {}), "media_io_kwargs")
    return replace(
        chat,
        template_kwargs=validation.mapping(template_kwargs, "chat_template_kwargs"),
        max_image_tokens=max_image_tokens,
        image_limits=processor_kwargs.image_limits,
        video_options=merge_sampling(video_options, processor_kwargs.video_options),
        reasoning_effort=read_effort(given.get("reasoning_effort"), "reasoning_effort"),
        cache_salt=validation.string(given.get("cache_salt", ""), "cache_salt"),
    )


def read_file(value: object, param: str) -> DocumentPart:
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
    return DocumentPart(source, detail, param)


def read_detail(value: object, param: str) -> Detail:
    detail = "auto" if value is None else value
    detail = validation.choice(detail, ("auto", "low", "high", "original"), param)
    return cast(Detail, detail.replace("original", "high"))


def _read_message(value: object, param: str) -> Message:
    message = validation.present(value, param)
    roles = ("system", "developer", "user", "assistant", "tool")
    role = validation.choice(message.get("role"), roles, f"{param}.role")
    for name, remedy in [("audio", "Send text"), ("function_call", "Use tool_calls")]:
        if name in message:
            raise RequestError(f"is not supported. {remedy}.", param=f"{param}.{name}")
    for name in message.keys() & {"images", "image", "image_url"}:  # as Ollama's clients send
        raise RequestError("send images as image_url parts of content.", param=f"{param}.{name}")

    content = message.get("content")
    if content is None and role in ("assistant", "tool"):
        content = message.get("refusal", "")
    if isinstance(content, str):
        parts: list[Part] = [content]
    elif isinstance(content, list | tuple):
        parts = [_read_part(*item) for item in validation.items(content, f"{param}.content")]
    else:
        raise validation.wrong(content, "a string or a list of parts", f"{param}.content")

    if "reasoning" in message:  # vLLM's newer name
        message.setdefault(
            "reasoning_content", validation.string(message["reasoning"], f"{param}.reasoning")
        )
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
    kinds = ("text", "image_url", "video_url", "file", "refusal")
    kind = validation.choice(part.get("type"), kinds, f"{param}.type")
    for other in kinds[:4]:
        if other != kind and part.get(other):
            raise RequestError(f"has {other} in a {kind} part. Send two parts.", param=param)
    param = f"{param}.{kind}"
    if kind == "file":
        return read_file(part.get(kind), param)
    if kind not in ("image_url", "video_url"):
        return validation.string(part.get(kind), param)
    image = part.get(kind)
    if not isinstance(image, Mapping):
        image = {"url": image}
    source = image.get("url")
    if not isinstance(source, ImageSource):
        raise validation.wrong(source, "a link or a data URL", f"{param}.url")
    detail = part.get("detail") if image.get("detail") is None else image["detail"]
    part_type = VideoPart if kind == "video_url" else ImagePart
    return part_type(source, read_detail(detail, f"{param}.detail"), param)


def _read_tool_call(value: Any, param: str) -> ToolCall:
    function, inner = read_function(value, param)
    return read_past_call(validation.string(value.get("id") or "", f"{param}.id"), function, inner)


def read_past_call(call_id: str, function: Mapping[str, Any], param: str) -> ToolCall:
    arguments = function.get("arguments") or {}
    # Templates expect decoded arguments. Broken JSON from an earlier turn stays as text.
    if isinstance(arguments, str):
        arguments = validation.json_or_text(arguments, f"{param}.arguments")
    return ToolCall(call_id, function["name"], arguments)
