"""Reads a request to the Responses API as a chat."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from typing import Any

from foveal.api.openai.requests import CompletionRequest, accepted_fields, with_sampling
from foveal.api.paragraphs import as_paragraphs, join_paragraphs
from foveal.api.store import Conversations
from foveal.api.unsupported import (
    Unsupported,
    not_supported,
    refuse_fields,
    refuse_indirect_tool,
)
from foveal.errors import RequestError
from foveal.protocol.chat import Chat, ImagePart, Message, Part
from foveal.protocol.openai.constraints import read_constraint, read_format
from foveal.protocol.openai.messages import (
    read_detail,
    read_effort,
    read_file,
    read_past_call,
    with_extra_fields,
)
from foveal.protocol.openai.tools import read_tools
from foveal.utils import validation

_REFERENCE = "reference"  # the role of a message that stands for stored ones
_MAX_MESSAGES = 20_000
_CONTENT_FIELDS = (
    *("content", "output", "text", "image", "images", "image_url", "input_image"),
    *("file", "file_data", "file_url", "file_id"),
)
_ITEM_CONTENT = {
    "message": ["content"],
    "function_call": [],
    "function_call_output": ["output"],
    "reasoning": ["content"],
    "item_reference": [],
}
_REFUSED: dict[str, tuple[Any, ...]] = {
    "add_generation_prompt": (True,),
    "add_special_tokens": (False,),
    "continue_final_message": (False,),
    "request_id": (),
    "return_prompt_text": (False,),
    "return_token_ids": (False,),
    "background": (False,),
    "context_management": ([],),
    "max_tool_calls": (),
    "messages": (),
    "n": (1,),
    "prompt": (),
    "response_format": (),
    "truncation": ("disabled",),
}
_REFUSED_WITHIN: dict[str, Unsupported] = {
    "image": {"context_compression": ("auto", "disabled")},
    "prompt_cache_options": {"prewarm": (False,)},
    "reasoning": {"context": ("auto",), "experimental": ({},), "mode": ("standard",)},
    "text": {"verbosity": ("medium",)},
}
_LOGPROBS = "message.output_text.logprobs"
_INCLUDES = (_LOGPROBS, "reasoning.encrypted_content")  # reasoning is always sent, unencrypted
_TEXT_PARTS = {"input_text": "text", "output_text": "text", "refusal": "refusal"}


def read_request(body: Mapping[str, Any]) -> CompletionRequest:
    """The chat has a message for each item, until `resolve` has been through it."""
    given = accepted_fields(body, _REFUSED)
    _refuse_options(given)
    text = validation.present(given.get("text", {}), "text")
    reasoning = validation.present(given.get("reasoning", {}), "reasoning")
    # The whole reasoning is sent in place of a summary of any length.
    validation.choice(
        reasoning.get("summary", "auto"), ("auto", "concise", "detailed"), "reasoning.summary"
    )
    if effort := read_effort(reasoning.get("effort"), "reasoning.effort"):
        given["reasoning_effort"] = effort
    constraint, other = (
        read_format(text.get("format"), "text.format", False),
        read_constraint(given),
    )
    if constraint and other:
        raise RequestError("cannot be used with text.format. Send one.", param=other.param)
    chat = Chat(_read_input(given), *read_tools(given, nested=False), constraint or other)

    asked = validation.items(given.get("include", ()), "include")
    if _LOGPROBS in [validation.choice(item, _INCLUDES, param) for item, param in asked]:
        given["logprobs"] = True
    elif given.get("top_logprobs"):
        raise RequestError(f'needs "{_LOGPROBS}" in include.', param="top_logprobs")
    if (name := "max_output_tokens") in given:
        given["max_tokens"] = validation.integer(given[name], name, 1)
    validation.mapping(given.get("metadata", {}), "metadata")
    for name in ("metadata", "text", "tools", "tool_choice"):  # the response repeats them
        validation.json_object({name: given.get(name)}, name)
    return with_sampling(with_extra_fields(replace(chat, param="input"), given), given)


def _refuse_options(given: Mapping[str, Any]) -> None:
    if "conversation" in given:
        raise not_supported("conversation", "Use previous_response_id")
    for name, unsupported in _REFUSED_WITHIN.items():
        refuse_fields(validation.mapping(given.get(name, {}), name), unsupported, name)
    for tool, param in validation.items(given.get("tools", ()), "tools"):
        refuse_indirect_tool(validation.mapping(tool, param), param)


def _read_input(given: Mapping[str, Any]) -> tuple[Message, ...]:
    messages: list[Message] = []
    if instructions := validation.string(given.get("instructions", ""), "instructions"):
        messages.append(Message("system", (instructions,), "instructions"))
    if (name := "previous_response_id") in given:
        messages.append(_reference(validation.string(given[name], name), name))
    items = given.get("input", [] if name in given else None)
    if isinstance(items, str):
        return (*messages, Message("user", (items,), "input"))
    if not isinstance(items, list):
        raise validation.wrong(items, "a string or a list of items", "input")
    messages += [_read_item(*item) for item in validation.items(items, "input")]
    if not messages:
        raise RequestError("is empty. Send at least one message.", param="input")
    return tuple(messages)


def _reference(key: str, param: str) -> Message:
    return Message(_REFERENCE, (key,), param)


def referenced_keys(items: Iterable[Message]) -> set[str]:
    """Returns the ids of the stored responses and items that a request goes on from."""
    return {str(item.parts[0]) for item in items if item.role == _REFERENCE}


def resolve(items: Iterable[Message], stored: Conversations) -> tuple[Message, ...]:
    """Puts the stored messages in place of each reference to them, and joins each turn's items."""
    messages: list[Message] = []
    for item in items:
        found = stored.get(str(item.parts[0])) if item.role == _REFERENCE else (item,)
        if found is None:
            raise RequestError(
                "is not stored here, or no longer. Send the whole conversation as input.",
                param=item.param,
                code="previous_response_not_found",
            )
        if len(messages) + len(found) > _MAX_MESSAGES:
            raise RequestError(
                f"makes over {_MAX_MESSAGES:,} messages. Send fewer.", param=item.param
            )
        messages += found
    return tuple(map(_joined, _group_turns(messages)))


def _group_turns(messages: Iterable[Message]) -> list[list[Message]]:
    """Groups the items of each assistant's turn: its reasoning, one text, and its calls."""
    turns: list[list[Message]] = []
    has_text = False
    for message in messages:
        follows_assistant = bool(turns) and turns[-1][0].role == message.role == "assistant"
        if follows_assistant and not (has_text and message.parts):
            turns[-1].append(message)
            has_text = has_text or bool(message.parts)
        else:
            turns.append([message])
            has_text = bool(message.parts)
    return turns


def _joined(items: list[Message]) -> Message:
    if len(items) == 1:
        return items[0]  # the store counts a message once by its identity
    reasoning = join_paragraphs(item.extras.get("reasoning_content", "") for item in items)
    return replace(
        items[0],
        parts=tuple(part for item in items for part in item.parts),
        tool_calls=tuple(call for item in items for call in item.tool_calls),
        extras={"reasoning_content": reasoning} if reasoning else {},
    )


def _refuse_strays(given: Mapping[str, Any], used: Collection[str], param: str) -> None:
    """Refuses content in a field that is not read, where an image would otherwise be lost."""
    for name in _CONTENT_FIELDS:
        if name not in used and given.get(name):
            raise RequestError(
                "is not read here. Send it as a part of its own, in a message's content.",
                param=f"{param}.{name}",
            )


def _read_item(value: object, param: str) -> Message:
    item = validation.present(value, param)

    def string(name: str) -> str:
        return validation.string(item.get(name), f"{param}.{name}")

    is_reference = item.keys() == {"id"}  # whose type may be left out
    kind = item.get("type", "item_reference" if is_reference else "message")
    kind = validation.choice(kind, tuple(_ITEM_CONTENT), f"{param}.type")
    _refuse_strays(item, _ITEM_CONTENT[kind], param)
    match kind:
        case "item_reference":
            return _reference(string("id"), param)
        case "function_call":
            call = read_past_call(string("call_id"), item | {"name": string("name")}, param)
            return Message("assistant", (), param, (call,))
        case "function_call_output":
            parts = as_paragraphs(_read_content(item.get("output"), f"{param}.output"))
            return Message("tool", parts, param, extras={"tool_call_id": string("call_id")})
        case "reasoning":
            whole, summary = (
                _read_texts(item.get(n, ()), f"{param}.{n}") for n in ("content", "summary")
            )
            return Message("assistant", (), param, extras={"reasoning_content": whole or summary})
    roles = ("system", "developer", "user", "assistant")
    role = validation.choice(item.get("role"), roles, f"{param}.role").replace(
        "developer", "system"
    )
    return Message(role, _read_content(item.get("content"), f"{param}.content"), param)


def _read_texts(value: object, param: str) -> str:
    texts = []
    for item, own in validation.items(value, param):
        _refuse_strays(part := validation.mapping(item, own), ["text"], own)
        texts.append(validation.string(part.get("text"), f"{own}.text"))
    return join_paragraphs(texts)


def _read_content(value: object, param: str) -> tuple[Part, ...]:
    if not isinstance(value, str | list):
        raise validation.wrong(value, "a string or a list of parts", param)
    parts = (
        [value] if isinstance(value, str) else [_part(*p) for p in validation.items(value, param)]
    )
    return tuple(part for part in parts if part != "")


def _part(value: object, param: str) -> Part:
    part = validation.present(value, param)
    kinds = (*_TEXT_PARTS, "input_image", "input_file")
    kind = validation.choice(part.get("type"), kinds, f"{param}.type")
    files = ["file_data" if "file_data" in part else "file_url", "file_id"]
    used = {"input_file": files, "input_image": ["image_url", "file_id"]}.get(kind, ["text"])
    _refuse_strays(part, used, param)
    if name := _TEXT_PARTS.get(kind):
        return validation.string(part.get(name), f"{param}.{name}")
    if kind == "input_file" or ("file_id" in part and "image_url" not in part):
        return read_file(part, param)
    url = validation.string(part.get("image_url"), f"{param}.image_url")
    return ImagePart(url, read_detail(part.get("detail"), f"{param}.detail"), f"{param}.image_url")
