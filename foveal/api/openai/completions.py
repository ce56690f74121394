"""A text completion, whole or as a stream's events."""

from collections import Counter
from collections.abc import AsyncGenerator
from functools import partial

from foveal.api.openai import replies
from foveal.api.openai.replies import Json
from foveal.api.openai.requests import CompletionRequest
from foveal.protocol.outputs import Piece, Reply
from foveal.service.job import Job

_envelope = partial(replies.envelope, "cmpl", "text_completion")


def _choice(offsets: Counter[int], piece: Piece) -> Json:
    """`offsets` counts the characters of each choice's tokens so far."""
    logprobs = None
    if entries := piece.logprobs:
        starts = []
        for entry in entries:
            starts.append(offsets[piece.index])
            offsets[piece.index] += sum(byte & 0xC0 != 0x80 for byte in entry.token_bytes)
        logprobs = {
            "tokens": [entry.token for entry in entries],
            "token_logprobs": [entry.logprob for entry in entries],
            # The chosen token is always among them.
            "top_logprobs": [
                {e.token: e.logprob for e in (*entry.top, entry)} for entry in entries
            ],
            "text_offset": starts,
        }
    return {
        "index": piece.index,
        "text": piece.text,
        "logprobs": logprobs,
        "finish_reason": piece.finish_reason,
    }


def whole(reply: Reply, model: str) -> Json:
    choices = [_choice(Counter(), choice) for choice in reply.choices]
    return _envelope(model) | {"choices": choices, "usage": replies.usage_json(reply.usage)}


def events(
    job: Job, request: CompletionRequest, model: str, keep_alive: float
) -> AsyncGenerator[str, None]:
    return replies.events(
        job,
        _envelope(model),
        [],
        partial(_choice, Counter()),
        include_usage=request.include_usage,
        keep_alive=keep_alive,
    )
