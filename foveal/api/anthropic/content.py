"""Reads Anthropic's messages and their content blocks."""

from collections.abc import Mapping
from itertools import groupby
from typing import Any

from foveal.api.paragraphs import as_paragraphs, join_paragraphs
from foveal.api.unsupported import Unsupported, refuse_fields
from foveal.errors import RequestError
from foveal.protocol.chat import DocumentPart, ImagePart, Message, Part, ToolCall
from foveal.utils import validation

_PLAIN_BLOCKS = ("text", "image", "document")
_OWN_BLOCKS = {"user": ("tool_result",), "assistant": ("tool_use", "thinking", "redacted_thinking")}
_UNSUPPORTED_IN_MESSAGE: Unsupported = {"clear_at": ("never",), "output_config": ({},)}


def read_messages(value: object) -> list[Message]:
    """Makes each tool's result a message of its own, as templates expect."""
    messages: list[Message] = []
    for item, param in validation.items(value, "messages"):
        given = validation.mapping(item, param)
        refuse_fields(given, _UNSUPPORTED_IN_MESSAGE, param)
        role = validation.choice(
            given.get("role"), ("user", "assistant", "system"), f"{param}.role"
        )
        blocks = _list_blocks(given.get("content"), f"{param}.content", _OWN_BLOCKS.get(role, ()))
        runs = groupby(blocks, lambda block: block[0]["type"] == "tool_result")
        for are_results, run in runs if blocks else [(False, iter(blocks))]:
            if are_results:
                messages += [_read_result(*block) for block in run]
            else:
                messages.append(_read_turn(role, list(run), param))
    if not messages:
        raise RequestError("is empty. Send at least one message.", param="messages")
    return messages


def read_blocks(value: object, param: str) -> tuple[Part, ...]:
    """Reads content that has only text, images and documents."""
    blocks = _list_blocks(value, param, ())
    return as_paragraphs(part for block in blocks for part in _read_parts(*block))


Block = tuple[dict[str, Any], str]  # with its name, for errors


def _list_blocks(value: object, param: str, more_kinds: tuple[str, ...]) -> list[Block]:
    if isinstance(value, str):
        return [({"type": "text", "text": value}, param)]
    if not isinstance(value, list):
        raise validation.wrong(value, "a string or a list of blocks", param)
    blocks = [(validation.present(item, own), own) for item, own in validation.items(value, param)]
    for block, own in blocks:
        validation.choice(block.get("type"), (*_PLAIN_BLOCKS, *more_kinds), f"{own}.type")
    return blocks


def _string(given: Mapping[str, Any], name: str, param: str) -> str:
    return validation.string(given.get(name), f"{param}.{name}")


def _read_turn(role: str, blocks: list[Block], param: str) -> Message:
    parts: list[Part] = []
    calls, thoughts = [], []
    for block, own in blocks:
        if block["type"] == "tool_use":
            arguments = validation.json_object(block.get("input", {}), f"{own}.input")
            calls.append(
                ToolCall(_string(block, "id", own), _string(block, "name", own), arguments)
            )
        elif block["type"] == "thinking":
            thoughts.append(_string(block, "thinking", own))
        elif block["type"] in _PLAIN_BLOCKS:  # another model's redacted thinking cannot be read
            parts += _read_parts(block, own)
    extras = {"reasoning_content": join_paragraphs(thoughts)} if any(thoughts) else {}
    # An answer with citations is split into blocks in the middle of its sentences.
    is_one_text = role == "assistant" and any(block.get("citations") for block, _ in blocks)
    content = tuple(parts) if is_one_text else as_paragraphs(parts)
    return Message(role, content, param, tuple(calls), extras)


def _read_result(block: Mapping[str, Any], param: str) -> Message:
    parts = read_blocks(block.get("content", ""), f"{param}.content")
    refuse_fields(block, {"status": ("completed", "failed")}, param)
    is_error = validation.boolean(block.get("is_error", False), f"{param}.is_error")
    if is_error or block.get("status") == "failed":
        parts = _marked_as_error(parts)
    return Message(
        "tool", parts, param, extras={"tool_call_id": _string(block, "tool_use_id", param)}
    )


def _marked_as_error(parts: tuple[Part, ...]) -> tuple[Part, ...]:
    if parts and isinstance(parts[0], str):
        return (f"Error: {parts[0]}", *parts[1:])
    return ("Error: ", *parts)


def _read_parts(block: Mapping[str, Any], param: str) -> list[Part]:
    if block["type"] == "text":
        if "source" in block:
            raise RequestError("has a source in a text block. Send two blocks.", param=param)
        return [text] if (text := _string(block, "text", param)) else []
    is_document = block["type"] == "document"
    if validation.mapping(block.get("citations", {}), f"{param}.citations").get("enabled"):
        raise RequestError(
            "are not supported. Leave them out.",
            param=f"{param}.citations",
            code="unsupported_parameter",
        )
    changes_param = f"{param}.transformations"
    changes = validation.mapping(block.get("transformations", {}), changes_param)
    refuse_fields(changes, {"oversized_image": ("downsize",)}, changes_param)
    parts: list[Part] = [
        f"{_string(block, n, param)}\n" for n in ("title", "context") if n in block
    ]
    source = validation.mapping(block.get("source"), param := f"{param}.source")
    kinds = ("base64", "url", "text", "content") if is_document else ("base64", "url")
    match validation.choice(source.get("type"), kinds, f"{param}.type"):
        case "text":
            return [*parts, _string(source, "data", param)]
        case "content":
            return [*parts, *read_blocks(source.get("content"), f"{param}.content")]
        case "url":
            url = _string(source, "url", param)
        case _:  # the bytes say which format they are in
            url = f"data:application/octet-stream;base64,{_string(source, 'data', param)}"
    part_type = DocumentPart if is_document else ImagePart
    return [*parts, part_type(url, param=param)]
