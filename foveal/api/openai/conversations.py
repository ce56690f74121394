"""Joins the items of a Responses request, and the stored ones that it names, into messages."""

from collections.abc import Iterable
from dataclasses import replace

from foveal.api.paragraphs import join_paragraphs
from foveal.api.store import Conversations
from foveal.errors import RequestError
from foveal.protocol.chat import Message

_REFERENCE = "reference"  # the role of a message that stands for stored ones
_MAX_MESSAGES = 20_000


def reference(key: str, param: str) -> Message:
    """Returns a message that stands for a stored response or item, until `resolve`."""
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
    return join_turns(messages)


def join_turns(items: Iterable[Message]) -> tuple[Message, ...]:
    return tuple(map(_joined, _group_turns(items)))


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
