"""Reads a request to the Responses API as a chat."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from foveal.api.openai.requests import CompletionRequest, accepted_fields, with_sampling
from foveal.errors import RequestError
from foveal.protocol.chat import Chat, ImagePart, Message, Part
from foveal.protocol.openai.constraints import read_constraint, read_format
from foveal.protocol.openai.messages import (
    read_detail,
    read_file,
    read_past_call,
    with_extra_fields,
)
from foveal.protocol.openai.tools import read_tools
from foveal.utils import validation

_STATEFUL = "nothing is stored between requests. Send the whole conversation as input."
_REFUSED: dict[str, tuple[Any, ...]] = {
    "add_special_tokens": (False,),
    "background": (False,),
    "context_management": ([],),
    "max_tool_calls": (),
    "messages": (),
    "n": (1,),
    "prompt": (),
    "response_format": (),
    "truncation": ("disabled",),
}
_LOGPROBS = "message.output_text.logprobs"
_INCLUDES = (_LOGPROBS, "reasoning.encrypted_content")  # reasoning is always sent, unencrypted
_TEXT_PARTS = {"input_text": "text", "output_text": "text", "refusal": "refusal"}


def read_request(body: Mapping[str, Any], served_model: str) -> CompletionRequest:
    given = accepted_fields(body, served_model, _REFUSED)
    for name in given.keys() & {"previous_response_id", "conversation"}:
        raise RequestError(_STATEFUL, param=name, code="unsupported_parameter")
    text = validation.present(given.get("text", {}), "text")
    reasoning = validation.present(given.get("reasoning", {}), "reasoning")
    for param, value, neutral in [
        ("text.verbosity", text.get("verbosity"), "medium"),
        ("reasoning.effort", reasoning.get("effort"), "none"),
        ("reasoning.summary", reasoning.get("summary"), "auto"),
    ]:
        if value not in (None, neutral):
            raise RequestError(
                "is not supported. Leave it out.", param=param, code="unsupported_parameter"
            )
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


def _read_input(given: Mapping[str, Any]) -> tuple[Message, ...]:
    messages: list[Message] = []
    if instructions := validation.string(given.get("instructions", ""), "instructions"):
        messages.append(Message("system", (instructions,), "instructions"))
    items = given.get("input")
    if isinstance(items, str):
        return (*messages, Message("user", (items,), "input"))
    if not isinstance(items, list):
        raise validation.wrong(items, "a string or a list of items", "input")
    for item in validation.items(items, "input"):
        message = _read_item(*item)
        # One assistant turn comes as several items (reasoning, text, calls), which are joined.
        last = messages[-1] if messages else None
        if last and last.role == message.role == "assistant" and not (last.parts and message.parts):
            parts, calls = last.parts + message.parts, last.tool_calls + message.tool_calls
            extras = {**last.extras, **message.extras}
            messages[-1] = replace(last, parts=parts, tool_calls=calls, extras=extras)
        else:
            messages.append(message)
    if not messages:
        raise RequestError("is empty. Send at least one message.", param="input")
    return tuple(messages)


def _read_item(value: object, param: str) -> Message:
    item = validation.present(value, param)

    def string(name: str) -> str:
        return validation.string(item.get(name), f"{param}.{name}")

    if item.get("type") == "item_reference":
        raise RequestError(_STATEFUL, param=param, code="unsupported_parameter")
    kinds = ("message", "function_call", "function_call_output", "reasoning")
    match validation.choice(item.get("type", "message"), kinds, f"{param}.type"):
        case "function_call":
            call = read_past_call(string("call_id"), item | {"name": string("name")}, param)
            return Message("assistant", (), param, (call,))
        case "function_call_output":
            parts = _read_content(item.get("output"), f"{param}.output")
            return Message("tool", parts, param, extras={"tool_call_id": string("call_id")})
        case "reasoning":
            said = validation.items(item.get("content", ()), f"{param}.content")
            texts = [
                validation.string(validation.mapping(*p).get("text"), f"{p[1]}.text") for p in said
            ]
            return Message("assistant", (), param, extras={"reasoning_content": "".join(texts)})
    roles = ("system", "developer", "user", "assistant")
    role = validation.choice(item.get("role"), roles, f"{param}.role").replace(
        "developer", "system"
    )
    return Message(role, _read_content(item.get("content"), f"{param}.content"), param)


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
    if name := _TEXT_PARTS.get(kind):
        return validation.string(part.get(name), f"{param}.{name}")
    if kind == "input_file" or ("file_id" in part and "image_url" not in part):
        return read_file(part, param)
    url = validation.string(part.get("image_url"), f"{param}.image_url")
    return ImagePart(url, read_detail(part.get("detail"), f"{param}.detail"), f"{param}.image_url")
