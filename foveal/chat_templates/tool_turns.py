"""Rewrites tools, past calls and their results into the messages that a template can show."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from foveal.chat_templates.probe import CallRules
from foveal.protocol.chat import Message
from foveal.protocol.markers import GLM, HERMES
from foveal.protocol.tools import short_call_id

_TOOLS_NOTE = """You can call these functions:
{tools}

To call one, answer with:
<tool_call>
{{"name": "its name", "arguments": {{...}}}}
</tool_call>"""


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def describe_tools(tools: Sequence[Any]) -> Message:
    """Returns a system message that lists the tools, and asks for calls in the Hermes format."""
    listed = "\n".join(_json(tool["function"]) for tool in tools)
    return Message("system", (_TOOLS_NOTE.format(tools=listed),), "tools")


def spell_out_calls(message: Message) -> Message:
    """Returns the message with its calls as text, in the Hermes format."""
    if not message.tool_calls:
        return message
    calls = (HERMES.head(c.name) + _json(c.arguments) + HERMES.tail for c in message.tool_calls)
    text = "\n".join(HERMES.start + HERMES.opening + call for call in calls)
    return replace(message, parts=(*message.parts, text), tool_calls=())


def rename(message: Message, rules: CallRules) -> Message:
    """Returns the message with the role and the call ids that the template expects."""
    if message.role == "tool" and rules.call_format is GLM:
        return replace(message, role="observation")
    if not rules.needs_short_ids:
        return message
    extras = dict(message.extras)
    if message.role == "tool":
        extras["tool_call_id"] = short_call_id(extras.get("tool_call_id", ""))
    calls = tuple(replace(call, id=short_call_id(call.id)) for call in message.tool_calls)
    return replace(message, tool_calls=calls, extras=extras)


def fit_turns(messages: Sequence[Message], rules: CallRules) -> Iterator[Message]:
    """Yields the messages, with calls split apart and empty replies added as the rules demand."""
    is_after_call = False
    for message in messages:
        if is_after_call and rules.needs_reply and message.role == "user":
            yield Message("assistant", (), message.param)
        is_after_call = message.role == "tool" or bool(message.tool_calls)
        if message.tool_calls and rules.call_format is GLM:
            yield from _as_glm_messages(message)
        elif message.tool_calls and rules.takes_one_call:
            for i, call in enumerate(message.tool_calls):
                yield replace(message, parts=() if i else message.parts, tool_calls=(call,))
        else:
            yield message


def _as_glm_messages(message: Message) -> Iterator[Message]:
    if message.parts:
        yield replace(message, tool_calls=())
    for call in message.tool_calls:
        text = call.arguments if isinstance(call.arguments, str) else _json(call.arguments)
        yield Message("assistant", (text,), message.param, extras={"metadata": call.name})
