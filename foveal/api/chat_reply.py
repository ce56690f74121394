"""A chat completion, whole or as a stream's events."""

import asyncio
import time
import uuid
from collections import Counter
from collections.abc import AsyncGenerator
from typing import Any

from foveal.api.chat_request import ChatRequest
from foveal.api.errors import to_json
from foveal.replies import FunctionCall, Logprob, Piece, Reply, Usage
from foveal.service.job import Job

Json = dict[str, Any]


def _envelope(kind: str, model: str) -> Json:
    identity = f"chatcmpl-{uuid.uuid4().hex}"
    return {"id": identity, "object": kind, "created": int(time.time()), "model": model}


def _usage(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {
            "cached_tokens": usage.cached_tokens,
            "image_tokens": usage.image_tokens,
        },
    }


def _logprob(entry: Logprob) -> Json:
    return {"token": entry.token, "logprob": entry.logprob, "bytes": list(entry.token_bytes)}


def _call(call: FunctionCall) -> Json:
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": call.id, "type": "function", "function": function}


def _choice(piece: Piece, **content: Json) -> Json:
    entries = [_logprob(e) | {"top_logprobs": list(map(_logprob, e.top))} for e in piece.logprobs]
    logprobs = {"content": entries, "refusal": None} if entries else None
    return {
        "index": piece.index,
        **content,
        "logprobs": logprobs,
        "finish_reason": piece.finish_reason,
    }


def whole(reply: Reply, model: str) -> Json:
    choices = []
    for choice in reply.choices:
        message: Json = {"role": "assistant", "content": choice.text, "refusal": None}
        if choice.tool_calls:
            message |= {
                "content": choice.text or None,
                "tool_calls": list(map(_call, choice.tool_calls)),
            }
        choices.append(_choice(choice, message=message))
    return _envelope("chat.completion", model) | {"choices": choices, "usage": _usage(reply.usage)}


async def events(
    job: Job, request: ChatRequest, model: str, keep_alive: float
) -> AsyncGenerator[str, None]:
    """Server-sent events, of which `[DONE]` comes only after every choice has finished."""
    envelope = _envelope("chat.completion.chunk", model)
    if request.include_usage:
        envelope["usage"] = None

    def event(*choices: Json, **more: Json) -> str:
        return f"data: {to_json(envelope | {'choices': choices} | more)}\n\n"

    for index in range(request.sampling.n):
        yield event(_choice(Piece(index, ""), delta={"role": "assistant", "content": ""}))
    num_calls: Counter[int] = Counter()
    while True:
        try:
            async with asyncio.timeout(keep_alive):
                piece = await job.next_piece()
        except TimeoutError:
            yield ": keep-alive\n\n"
            continue
        if piece is None:
            break
        delta: Json = {"content": piece.text} if piece.text else {}
        for call in piece.tool_calls:
            delta.setdefault("tool_calls", []).append(
                {"index": num_calls[piece.index]} | _call(call)
            )
            num_calls[piece.index] += 1
        yield event(_choice(piece, delta=delta))
    if request.include_usage:
        yield event(usage=_usage(job.trace.usage))
    yield "data: [DONE]\n\n"
