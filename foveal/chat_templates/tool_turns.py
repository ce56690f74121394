"""Rewrites past calls and their results into the messages that a template can show."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from foveal.chat_templates.probe import CallRules
from foveal.protocol.chat import Message
from foveal.protocol.tools import short_call_id


def rename(message: Message, rules: CallRules) -> Message:
    """Returns the message with the role and the call ids that the template expects."""
    role = rules.tool_format.result_role if message.role == "tool" else message.role
    if not rules.needs_short_ids:
        return replace(message, role=role)
    extras = dict(message.extras)
    if message.role == "tool":
        extras["tool_call_id"] = short_call_id(extras.get("tool_call_id", ""))
    calls = tuple(replace(call, id=short_call_id(call.id)) for call in message.tool_calls)
    return replace(message, role=role, tool_calls=calls, extras=extras)


def fit_turns(messages: Sequence[Message], rules: CallRules) -> Iterator[Message]:
    """Yields the messages, with calls split apart and empty replies added as the rules demand."""
    is_after_call = False
    for message in messages:
        if is_after_call and rules.needs_reply and message.role == "user":
            yield Message("assistant", (), message.param)
        is_after_call = message.role == rules.tool_format.result_role or bool(message.tool_calls)
        if not message.tool_calls:
            yield message
            continue
        callers = _split_calls(message) if rules.takes_one_call else [message]
        for caller in callers:
            yield from rules.tool_format.render_past(caller)


def _split_calls(message: Message) -> list[Message]:
    """Returns a message for each call. The first has the text."""
    return [
        replace(message, parts=() if i else message.parts, tool_calls=(call,))
        for i, call in enumerate(message.tool_calls)
    ]
