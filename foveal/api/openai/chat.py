"""POST /v1/chat/completions: reads the request, and formats the reply whole or as events."""

from collections import Counter
from collections.abc import Mapping
from functools import partial
from typing import Any

from foveal.api.json_writer import LazyList
from foveal.api.openai import replies
from foveal.api.openai.requests import CompletionRequest, accepted_fields, with_sampling
from foveal.api.wire_format import Events, Json, RequestContext
from foveal.protocol.openai.messages import read_chat
from foveal.protocol.outputs import FunctionCall, Piece, Reply

_REFUSED = {"add_special_tokens": (False,)}
_REASONING = ("reasoning_content", "reasoning")  # clients read one or the other


async def respond(context: RequestContext, request: CompletionRequest) -> Json | Events:
    whole, stream = partial(_whole, context, request), partial(_events, context, request)
    return await replies.respond(context, request, whole, stream)


def read_request(body: Mapping[str, Any]) -> CompletionRequest:
    given = accepted_fields(body, _REFUSED)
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
        **replies.vllms_fields(piece),
    }


def _whole(context: RequestContext, request: CompletionRequest, reply: Reply) -> Json:
    choices = []
    for choice in reply.choices:
        message: Json = {"role": "assistant", "content": choice.text, "refusal": None}
        message["annotations"] = []
        if choice.reasoning:
            message |= dict.fromkeys(_REASONING, choice.reasoning)
        if choice.tool_calls:
            message |= {
                "content": choice.text or None,
                "tool_calls": list(map(_call, choice.tool_calls)),
            }
        choices.append(_choice(choice, message=message))
    envelope = replies.envelope("chatcmpl", "chat.completion", context.model, request)
    return envelope | {"choices": choices} | replies.prompt_fields(reply.choices[0])


def _events(context: RequestContext, request: CompletionRequest) -> Events:
    num_calls: Counter[int] = Counter()

    greeting = {"role": "assistant", "content": ""}

    def opening(index: int) -> Json:
        return {"choices": [_choice(Piece(index, ""), delta=greeting)]}

    def to_fields(piece: Piece) -> Json:
        if prompt := replies.prompt_fields(piece):  # vLLM sends it in the very first chunk
            return opening(piece.index) | ({} if piece.index else prompt)
        texts = dict.fromkeys(_REASONING, piece.reasoning) | {"content": piece.text}
        delta: Json = {name: text for name, text in texts.items() if text}
        for call in piece.tool_calls:
            numbered = {"index": num_calls[piece.index]} | _call(call)
            delta.setdefault("tool_calls", []).append(numbered)
            num_calls[piece.index] += 1
        return {"choices": [_choice(piece, delta=delta)]}

    sampling = request.sampling
    num_openings = 0 if sampling.return_token_ids or sampling.return_prompt_text else sampling.n
    envelope = replies.envelope("chatcmpl", "chat.completion.chunk", context.model, request)
    return replies.events(context, request, envelope, map(opening, range(num_openings)), to_fields)
