"""POST /v1/chat/completions: reads the request, and formats the reply whole or as events."""

import asyncio
from collections import Counter
from collections.abc import Mapping
from typing import Any

from foveal.api.json_writer import LazyList
from foveal.api.openai import replies
from foveal.api.openai.requests import CompletionRequest, accepted_fields, with_sampling
from foveal.api.wire_format import Events, Json, RequestContext
from foveal.protocol.openai.messages import read_chat
from foveal.protocol.outputs import FunctionCall, Piece, Reply, join

_REFUSED = {"add_special_tokens": (False,)}


async def respond(context: RequestContext, request: CompletionRequest) -> Json | Events:
    if request.stream:
        await context.handle.start(request.source, request.sampling)
        return _events(context, request)
    pieces = await context.handle.generate(request.source, request.sampling)
    choices = await asyncio.to_thread(join, pieces)
    return _whole(Reply(choices, context.handle.trace.usage), context.model)


def read_request(body: Mapping[str, Any], served_model: str) -> CompletionRequest:
    given = accepted_fields(body, served_model, _REFUSED)
    return with_sampling(read_chat(given), given)


def _call(call: FunctionCall) -> Json:
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": call.id, "type": "function", "function": function}


def _choice(piece: Piece, **content: Json) -> Json:
    entries = LazyList(replies.logprob_json, piece.logprobs)
    logprobs = {"content": entries, "refusal": None} if piece.logprobs else None
    return {
        "index": piece.index,
        **content,
        "logprobs": logprobs,
        "finish_reason": piece.finish_reason,
    }


def _whole(reply: Reply, model: str) -> Json:
    choices = []
    for choice in reply.choices:
        message: Json = {"role": "assistant", "content": choice.text, "refusal": None}
        message["annotations"] = []
        if choice.reasoning:
            message["reasoning_content"] = choice.reasoning
        if choice.tool_calls:
            message |= {
                "content": choice.text or None,
                "tool_calls": list(map(_call, choice.tool_calls)),
            }
        choices.append(_choice(choice, message=message))
    envelope = replies.envelope("chatcmpl", "chat.completion", model)
    return envelope | {"choices": choices, "usage": replies.usage_json(reply.usage)}


def _events(context: RequestContext, request: CompletionRequest) -> Events:
    num_calls: Counter[int] = Counter()

    def to_choice(piece: Piece) -> Json:
        texts = {"reasoning_content": piece.reasoning, "content": piece.text}
        delta: Json = {name: text for name, text in texts.items() if text}
        for call in piece.tool_calls:
            numbered = {"index": num_calls[piece.index]} | _call(call)
            delta.setdefault("tool_calls", []).append(numbered)
            num_calls[piece.index] += 1
        return _choice(piece, delta=delta)

    greeting = {"role": "assistant", "content": ""}
    return replies.events(
        context,
        replies.envelope("chatcmpl", "chat.completion.chunk", context.model),
        [_choice(Piece(index, ""), delta=greeting) for index in range(request.sampling.n)],
        to_choice,
        include_usage=request.include_usage,
    )
