"""POST /v1/messages: formats the reply. A whole one is what its stream's events add up to."""

import asyncio
import uuid
from collections.abc import Iterable, Iterator

from foveal.api import sse
from foveal.api.anthropic.requests import MessagesRequest
from foveal.api.wire_format import Events, Json, RequestContext
from foveal.protocol.chat import Chat
from foveal.protocol.outputs import Piece, join
from foveal.utils.validation import json_or_text

_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_EMPTY_BLOCKS: dict[str, Json] = {
    "text": {"type": "text", "text": ""},
    "thinking": {"type": "thinking", "thinking": "", "signature": ""},
}


def _event(kind: str, **fields: object) -> str:
    return sse.event({"type": kind, **fields}, kind)


LAST_EVENT = _event("message_stop")


async def count_tokens(context: RequestContext, chat: Chat) -> Json:
    return {"input_tokens": len((await context.handle.tokenize(chat)).token_ids)}


async def respond(context: RequestContext, request: MessagesRequest) -> Json | Events:
    message: Json = {"id": f"msg_{uuid.uuid4().hex}", "type": "message", "role": "assistant"}
    message |= {"model": context.model, "content": [], "stop_reason": None, "stop_sequence": None}
    if request.stream:
        await context.handle.start(request.chat, request.sampling)
        return _events(context, message)
    (whole,) = await asyncio.to_thread(
        join, await context.handle.generate(request.chat, request.sampling)
    )
    texts = {"thinking": whole.reasoning, "text": whole.text}
    blocks = [_EMPTY_BLOCKS[kind] | {kind: text} for kind, text in texts.items() if text]
    for call in whole.tool_calls:
        arguments = json_or_text(call.arguments, "input")
        blocks.append({"type": "tool_use", "id": call.id, "name": call.name, "input": arguments})
    return message | {"content": blocks, **_ending(whole), "usage": _usage(context)}


def _ending(piece: Piece) -> Json:
    reason = _STOP_REASONS[str(piece.finish_reason)]
    if piece.stop_reason and reason == "end_turn":
        return {"stop_reason": "stop_sequence", "stop_sequence": piece.stop_reason}
    return {"stop_reason": reason, "stop_sequence": None}


def _usage(context: RequestContext) -> Json:
    trace = context.handle.trace
    return {
        "input_tokens": trace.prompt_tokens - trace.cached_tokens,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": trace.cached_tokens,
        "output_tokens": trace.completion_tokens,
    }


async def _events(context: RequestContext, message: Json) -> Events:
    yield _event(
        "message_start", message=message | {"usage": _usage(context) | {"output_tokens": 0}}
    )
    blocks = _BlockWriter()
    async for piece in sse.pieces_or_pauses(context):
        yield "".join(blocks.write(piece)) if piece else _event("ping")
        if piece and piece.finish_reason:
            yield _event("message_delta", delta=_ending(piece), usage=_usage(context))
    yield LAST_EVENT


class _BlockWriter:
    """Turns pieces into events, and begins a new block whenever the kind of content changes."""

    def __init__(self) -> None:
        self._index, self._open = -1, ""

    def write(self, piece: Piece) -> Iterator[str]:
        for kind, text in [("thinking", piece.reasoning), ("text", piece.text)]:
            if text and self._open != kind:
                yield from self._begin(_EMPTY_BLOCKS[kind])
            if text:
                yield self._delta(type=f"{kind}_delta", **{kind: text})
        for call in piece.tool_calls:
            yield from self._begin(
                {"type": "tool_use", "id": call.id, "name": call.name, "input": {}}
            )
            yield self._delta(type="input_json_delta", partial_json=call.arguments)
        if piece.finish_reason:
            yield from self._close()

    def _begin(self, block: Json) -> Iterator[str]:
        yield from self._close()
        self._index, self._open = self._index + 1, block["type"]
        yield _event("content_block_start", index=self._index, content_block=block)

    def _delta(self, **delta: str) -> str:
        return _event("content_block_delta", index=self._index, delta=delta)

    def _close(self) -> Iterable[str]:
        return [_event("content_block_stop", index=self._index)] if self._open else []
