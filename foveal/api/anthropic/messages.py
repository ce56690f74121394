"""POST /v1/messages: the reply. A whole one is what its stream's events add up to."""

import asyncio
import uuid
from collections.abc import Iterator
from typing import Literal

from typing_extensions import TypedDict

from foveal.api import sse
from foveal.api.anthropic.requests import (
    CountTokensRequest,
    MessagesRequest,
    ParsedRequest,
    read_chat,
    read_request,
)
from foveal.api.wire_format import Endpoint, Events, RequestContext, Route
from foveal.protocol.chat import Chat
from foveal.protocol.outputs import CallDelta, Piece, join
from foveal.utils.validation import json_or_text

_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}


class ReplyText(TypedDict):
    type: Literal["text"]
    text: str


class ReplyThinking(TypedDict):
    type: Literal["thinking"]
    thinking: str
    signature: str


class ReplyToolUse(TypedDict):
    type: Literal["tool_use"]
    id: str
    name: str
    input: object


ReplyBlock = ReplyText | ReplyThinking | ReplyToolUse


class MessageUsage(TypedDict):
    input_tokens: int
    cache_creation_input_tokens: int
    cache_read_input_tokens: int
    output_tokens: int


class MessageEnding(TypedDict):
    stop_reason: str | None
    stop_sequence: str | None


class MessageReply(MessageEnding):
    id: str
    type: Literal["message"]
    role: Literal["assistant"]
    model: str
    content: list[ReplyBlock]
    usage: MessageUsage


class TokenCount(TypedDict):
    input_tokens: int


def _event(kind: str, **fields: object) -> str:
    return sse.event({"type": kind, **fields}, kind)


LAST_EVENT = _event("message_stop")


async def count_tokens(context: RequestContext, chat: Chat) -> TokenCount:
    tokenized = await context.handle.tokenize(chat)
    return {"input_tokens": len(tokenized.token_ids)}


async def respond(context: RequestContext, request: ParsedRequest) -> MessageReply | Events:
    if request.stream:
        await context.handle.start(request.chat, request.sampling)
        return _events(context)
    pieces = await context.handle.generate(request.chat, request.sampling)
    (whole,) = await asyncio.to_thread(join, pieces)
    blocks: list[ReplyBlock] = []
    if whole.reasoning:
        blocks.append(_thinking_block(whole.reasoning))
    if whole.text:
        blocks.append(_text_block(whole.text))
    for call in whole.call_deltas:
        # Some of a cut call's arguments could be taken for all of them.
        arguments = json_or_text(call.arguments, "input") if call.is_last else {}
        blocks.append(_tool_use_block(call, arguments))
    return _message(context, blocks, _ending(whole))


def _message(
    context: RequestContext, blocks: list[ReplyBlock], ending: MessageEnding
) -> MessageReply:
    return {
        "id": f"msg_{uuid.uuid4().hex}",
        "type": "message",
        "role": "assistant",
        "model": context.model,
        "content": blocks,
        **ending,
        "usage": _usage(context),
    }


def _thinking_block(text: str) -> ReplyThinking:
    return {"type": "thinking", "thinking": text, "signature": ""}


def _text_block(text: str) -> ReplyText:
    return {"type": "text", "text": text}


def _tool_use_block(call: CallDelta, arguments: object) -> ReplyToolUse:
    return {"type": "tool_use", "id": call.id, "name": call.name, "input": arguments}


def _ending(piece: Piece) -> MessageEnding:
    reason = _STOP_REASONS[str(piece.finish_reason)]
    if piece.stop_reason and reason == "end_turn":
        return {"stop_reason": "stop_sequence", "stop_sequence": piece.stop_reason}
    return {"stop_reason": reason, "stop_sequence": None}


def _usage(context: RequestContext) -> MessageUsage:
    trace = context.handle.trace
    return {
        "input_tokens": trace.prompt_tokens - trace.cached_tokens,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": trace.cached_tokens,
        "output_tokens": trace.completion_tokens,
    }


async def _events(context: RequestContext) -> Events:
    message = _message(context, [], MessageEnding(stop_reason=None, stop_sequence=None))
    message["usage"]["output_tokens"] = 0
    yield _event("message_start", message=message)
    blocks = _BlockWriter()
    async for piece in sse.pieces_or_pauses(context):
        if piece is None:
            yield _event("ping")
            continue
        yield "".join(blocks.write(piece))
        if piece.finish_reason:
            yield _event("message_delta", delta=_ending(piece), usage=_usage(context))
    yield LAST_EVENT


class _BlockWriter:
    """Turns pieces into events, and begins a new block whenever the kind of content changes."""

    def __init__(self) -> None:
        self._index = -1
        self._open_type: str | None = None

    def write(self, piece: Piece) -> Iterator[str]:
        if piece.reasoning:
            if self._open_type != "thinking":
                yield from self._begin(_thinking_block(""))
            yield self._delta(type="thinking_delta", thinking=piece.reasoning)
        for part in piece.in_order():
            if isinstance(part, str):
                yield from self._write_text(part)
            else:
                yield from self._write_call(part)
        # The block of a call that was cut gets no stop, on which some clients would run it.
        if piece.finish_reason and self._open_type != "tool_use":
            yield from self._close()

    def _write_text(self, text: str) -> Iterator[str]:
        if self._open_type != "text":
            yield from self._begin(_text_block(""))
        yield self._delta(type="text_delta", text=text)

    def _write_call(self, call: CallDelta) -> Iterator[str]:
        if call.is_first:
            yield from self._begin(_tool_use_block(call, {}))
        yield self._delta(type="input_json_delta", partial_json=call.arguments)
        if call.is_last:
            yield from self._close()

    def _begin(self, block: ReplyBlock) -> Iterator[str]:
        yield from self._close()
        self._index += 1
        self._open_type = block["type"]
        yield _event("content_block_start", index=self._index, content_block=block)

    def _delta(self, **delta: str) -> str:
        return _event("content_block_delta", index=self._index, delta=delta)

    def _close(self) -> Iterator[str]:
        if self._open_type:
            yield _event("content_block_stop", index=self._index)
        self._open_type = None


ROUTE = Route(
    Endpoint(
        "Anthropic's Messages API", request=MessagesRequest, reply=MessageReply, can_stream=True
    ),
    read_request,
    respond,
)
COUNT_TOKENS_ROUTE = Route(
    Endpoint("Count a message's tokens", request=CountTokensRequest, reply=TokenCount),
    read_chat,
    count_tokens,
)
