"""Formats what all of OpenAI's replies have in common: envelope, usage, logprobs and chunks."""

import time
import uuid
from collections.abc import Callable, Iterable

from foveal.api import sse
from foveal.api.wire_format import Events, Json, RequestContext
from foveal.protocol.outputs import Logprob, Piece, Usage

DONE = "data: [DONE]\n\n"


def envelope(id_prefix: str, kind: str, model: str) -> Json:
    identity = f"{id_prefix}-{uuid.uuid4().hex}"
    return {"id": identity, "object": kind, "created": int(time.time()), "model": model}


def usage_json(usage: Usage) -> Json:
    drafts = {
        "accepted_prediction_tokens": usage.accepted_prediction_tokens,
        "rejected_prediction_tokens": usage.rejected_prediction_tokens,
    }
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {
            "cached_tokens": usage.cached_tokens,
            "image_tokens": usage.image_tokens,
        },
        **({} if None in drafts.values() else {"completion_tokens_details": drafts}),
    }


def logprob_json(entry: Logprob) -> Json:
    def own(one: Logprob) -> Json:
        return {"token": one.token, "logprob": one.logprob, "bytes": list(one.token_bytes)}

    return own(entry) | {"top_logprobs": list(map(own, entry.top))}


async def events(
    context: RequestContext,
    shared: Json,
    openings: Iterable[Json],
    to_choice: Callable[[Piece], Json],
    *,
    include_usage: bool,
) -> Events:
    """Yields a stream's chunks. `[DONE]` comes only after every choice has finished."""
    if include_usage:
        shared = shared | {"usage": None}

    def event(*choices: Json, **more: Json) -> str:
        return sse.event(shared | {"choices": choices} | more)

    for choice in openings:
        yield event(choice)
    async for piece in sse.pieces_or_pauses(context):
        yield event(to_choice(piece)) if piece else sse.KEEP_ALIVE
    if include_usage:
        yield event(usage=usage_json(context.handle.trace.usage))
    yield DONE
