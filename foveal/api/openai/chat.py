"""A chat completion, whole or as a stream's events."""

from collections import Counter
from collections.abc import AsyncGenerator

from foveal.api.openai import replies
from foveal.api.openai.replies import Json
from foveal.api.openai.requests import CompletionRequest
from foveal.protocol.outputs import FunctionCall, Piece, Reply
from foveal.service.job import Job


def _call(call: FunctionCall) -> Json:
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": call.id, "type": "function", "function": function}


def _choice(piece: Piece, **content: Json) -> Json:
    entries = list(map(replies.logprob_json, piece.logprobs))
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


def events(
    job: Job, request: CompletionRequest, model: str, keep_alive: float
) -> AsyncGenerator[str, None]:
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
        job,
        replies.envelope("chatcmpl", "chat.completion.chunk", model),
        [_choice(Piece(index, ""), delta=greeting) for index in range(request.sampling.n)],
        to_choice,
        include_usage=request.include_usage,
        keep_alive=keep_alive,
    )
