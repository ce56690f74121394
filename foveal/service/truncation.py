"""Drops a conversation's oldest turns until it fits the context, for a caller who asks for that."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import replace

from foveal.errors import RequestError
from foveal.protocol.chat import Chat, Message
from foveal.service.tasks.task import TaskContext
from foveal.service.trace import Trace

_DEFAULT_ANSWER_TOKENS = 4096


async def drop_oldest_turns(chat: Chat, max_tokens: int | None, context: TaskContext) -> Chat:
    """Returns the longest end of the chat that leaves room for an answer, or else the shortest.

    That room is `max_tokens`, up to a quarter of the context.
    """
    model = context.model
    room = max(1, min(max_tokens or _DEFAULT_ANSWER_TOKENS, model.max_model_len // 4))

    async def check_limits(candidate: Chat) -> bool:
        await asyncio.to_thread(model.inputs.check_totals, [candidate], chat.param)
        return True

    async def fits_context(candidate: Chat) -> bool:
        trial = Trace()  # which is no part of the request's usage
        prepared = await context.prepare(candidate, trial)
        tokenized = await model.inputs.tokenize(prepared, trial)
        return len(tokenized.token_ids) + room <= model.max_model_len

    chat = await _find_longest_end(chat, check_limits)
    return await _find_longest_end(await context.fetch(chat), fits_context)


async def _find_longest_end(chat: Chat, check: Callable[[Chat], Awaitable[bool]]) -> Chat:
    """Bisects for the longest end that passes. Any error but one of size is the request's own."""
    cuts = _list_cuts(chat.messages)

    def cut(number: int) -> Chat:
        return replace(chat, messages=_keep_from(chat.messages, cuts[number]))

    async def passes(number: int) -> bool:
        try:
            return await check(cut(number))
        except RequestError as error:
            if error.code not in ("context_length_exceeded", "too_many_images"):
                raise
            return False

    if await passes(0):
        return chat
    too_long = 0
    shortest = len(cuts) - 1
    while shortest - too_long > 1:
        middle = (too_long + shortest) // 2
        if await passes(middle):
            shortest = middle
        else:
            too_long = middle
    return cut(shortest)


def _list_cuts(messages: tuple[Message, ...]) -> list[int]:
    """Returns where the chat may begin: at a user's turn, or at a later step of the last one's."""
    last_user = _find_last_user(messages)
    cuts = [0]
    for index, message in enumerate(messages):
        if message.role == ("user" if index <= last_user else "assistant"):
            cuts.append(index)
    return cuts


def _keep_from(messages: tuple[Message, ...], start: int) -> tuple[Message, ...]:
    """Drops what is before `start`, but for the first system messages and the last question."""
    num_leading = next((i for i, message in enumerate(messages) if message.role != "system"), 0)
    last_user = _find_last_user(messages)
    return tuple(
        message
        for index, message in enumerate(messages)
        if index >= start or index < num_leading or index == last_user
    )


def _find_last_user(messages: tuple[Message, ...]) -> int:
    return max((i for i, message in enumerate(messages) if message.role == "user"), default=-1)
