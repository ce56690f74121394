"""Formats what all of OpenAI's replies have in common: envelope, usage, logprobs and chunks."""

import asyncio
import time
import uuid
from collections.abc import Callable, Iterable

from foveal.api import sse
from foveal.api.json_writer import LazyList
from foveal.api.openai.requests import CompletionRequest
from foveal.api.wire_format import Events, Json, RequestContext
from foveal.protocol.outputs import Logprob, Piece, Reply, Usage, join

DONE = "data: [DONE]\n\n"


def envelope(id_prefix: str, kind: str, model: str, request: CompletionRequest) -> Json:
    identity = f"{id_prefix}-{request.request_id or uuid.uuid4().hex}"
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


async def respond(
    context: RequestContext,
    request: CompletionRequest,
    whole: Callable[[Reply], Json],
    stream: Callable[[], Events],
) -> Json | Events:
    if request.stream:
        await context.handle.start(request.source, request.sampling)
        return stream()
    pieces = await context.handle.generate(request.source, request.sampling)
    reply = Reply(await asyncio.to_thread(join, pieces), context.handle.trace.usage)
    return whole(reply) | {"usage": usage_json(reply.usage)}


def vllms_fields(piece: Piece) -> Json:
    """Returns the fields that vLLM adds to a choice, where they have a value."""
    token_ids = LazyList(int, piece.token_ids) if piece.token_ids else None
    fields = {"stop_reason": piece.stop_reason, "token_ids": token_ids}
    return {name: value for name, value in fields.items() if value}


def prompt_fields(piece: Piece) -> Json:
    token_ids = LazyList(int, piece.prompt_token_ids) if piece.prompt_token_ids else None
    fields = {"prompt_token_ids": token_ids, "prompt_text": piece.prompt_text}
    return {name: value for name, value in fields.items() if value}


async def events(
    context: RequestContext,
    request: CompletionRequest,
    shared: Json,
    openings: Iterable[Json],
    to_fields: Callable[[Piece], Json],
) -> Events:
    """Yields a stream's chunks. `[DONE]` comes only after every choice has finished."""

    def event(fields: Json, is_last: bool = False) -> str:
        if request.usage != "never":
            is_due = is_last or request.usage == "always"
            fields = fields | {"usage": usage_json(context.handle.trace.usage) if is_due else None}
        return sse.event(shared | fields)

    for fields in openings:
        yield event(fields)
    async for piece in sse.pieces_or_pauses(context):
        yield event(to_fields(piece)) if piece else sse.KEEP_ALIVE
    if request.usage != "never":
        yield event({"choices": []}, is_last=True)
    yield DONE
