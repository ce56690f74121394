"""What the kinds of reply share: the envelope, the usage and the course of a stream."""

import asyncio
import time
import uuid
from collections.abc import AsyncGenerator, Callable, Iterable
from typing import Any

from foveal.api.openai.errors import to_json
from foveal.protocol.outputs import Logprob, Piece, Usage
from foveal.service.job import Job

Json = dict[str, Any]

KEEP_ALIVE = ": keep-alive\n\n"
DONE = "data: [DONE]\n\n"


def envelope(id_prefix: str, kind: str, model: str) -> Json:
    identity = f"{id_prefix}-{uuid.uuid4().hex}"
    return {"id": identity, "object": kind, "created": int(time.time()), "model": model}


def usage_json(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {
            "cached_tokens": usage.cached_tokens,
            "image_tokens": usage.image_tokens,
        },
    }


def logprob_json(entry: Logprob) -> Json:
    def own(one: Logprob) -> Json:
        return {"token": one.token, "logprob": one.logprob, "bytes": list(one.token_bytes)}

    return own(entry) | {"top_logprobs": list(map(own, entry.top))}


async def pieces_or_pauses(job: Job, seconds: float) -> AsyncGenerator[Piece | None, None]:
    """The job's pieces, and None whenever there has been none for that long."""
    while True:
        try:
            async with asyncio.timeout(seconds):
                piece = await job.next_piece()
        except TimeoutError:
            yield None
            continue
        if piece is None:
            return
        yield piece


async def events(
    job: Job,
    shared: Json,
    openings: Iterable[Json],
    to_choice: Callable[[Piece], Json],
    *,
    include_usage: bool,
    keep_alive: float,
) -> AsyncGenerator[str, None]:
    """Server-sent events, of which `[DONE]` comes only after every choice has finished."""
    if include_usage:
        shared = shared | {"usage": None}

    def event(*choices: Json, **more: Json) -> str:
        return f"data: {to_json(shared | {'choices': choices} | more)}\n\n"

    for choice in openings:
        yield event(choice)
    async for piece in pieces_or_pauses(job, keep_alive):
        yield event(to_choice(piece)) if piece else KEEP_ALIVE
    if include_usage:
        yield event(usage=usage_json(job.trace.usage))
    yield DONE
