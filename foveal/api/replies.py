"""What chat and text completions share: the envelope, the usage and the course of a stream."""

import asyncio
import time
import uuid
from collections.abc import AsyncGenerator, Callable, Iterable
from typing import Any

from foveal.api.errors import to_json
from foveal.replies import Piece, Usage
from foveal.service.job import Job

Json = dict[str, Any]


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
    while True:
        try:
            async with asyncio.timeout(keep_alive):
                piece = await job.next_piece()
        except TimeoutError:
            yield ": keep-alive\n\n"
            continue
        if piece is None:
            break
        yield event(to_choice(piece))
    if include_usage:
        yield event(usage=usage_json(job.trace.usage))
    yield "data: [DONE]\n\n"
