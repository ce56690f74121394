"""What all of OpenAI's replies have in common: envelope, usage, logprobs and chunks."""

import asyncio
import time
import uuid
from collections.abc import Callable, Iterable, Sequence
from typing import NotRequired

from typing_extensions import TypedDict

from foveal.api import sse
from foveal.api.openai.requests import ParsedRequest
from foveal.api.wire_format import Body, Events, RequestContext
from foveal.protocol.outputs import FinishReason, Logprob, Piece, Reply, Usage, join

DONE = "data: [DONE]\n\n"


class Envelope(TypedDict):
    id: str
    object: str
    created: int
    model: str


class PromptTokensDetails(TypedDict):
    cached_tokens: int
    image_tokens: int


class CompletionTokensDetails(TypedDict):
    accepted_prediction_tokens: int
    rejected_prediction_tokens: int


class CompletionUsage(TypedDict):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptTokensDetails
    completion_tokens_details: NotRequired[CompletionTokensDetails]


class TopLogprob(TypedDict):
    token: str
    logprob: float
    bytes: list[int]


class TokenLogprob(TopLogprob):
    top_logprobs: list[TopLogprob]


class ChoiceFields(TypedDict):
    index: int
    finish_reason: FinishReason | None
    # vLLM adds these two.
    stop_reason: NotRequired[str]
    token_ids: NotRequired[Sequence[int]]


class PromptFields(TypedDict, total=False):
    prompt_token_ids: Sequence[int]
    prompt_text: str


def envelope(id_prefix: str, kind: str, model: str, request: ParsedRequest) -> Envelope:
    return Envelope(
        id=f"{id_prefix}-{request.request_id or uuid.uuid4().hex}",
        object=kind,
        created=int(time.time()),
        model=model,
    )


def usage_json(usage: Usage) -> CompletionUsage:
    counts = CompletionUsage(
        prompt_tokens=usage.prompt_tokens,
        completion_tokens=usage.completion_tokens,
        total_tokens=usage.prompt_tokens + usage.completion_tokens,
        prompt_tokens_details={
            "cached_tokens": usage.cached_tokens,
            "image_tokens": usage.image_tokens,
        },
    )
    accepted = usage.accepted_prediction_tokens
    rejected = usage.rejected_prediction_tokens
    if accepted is not None and rejected is not None:
        counts["completion_tokens_details"] = {
            "accepted_prediction_tokens": accepted,
            "rejected_prediction_tokens": rejected,
        }
    return counts


def logprob_json(entry: Logprob) -> TokenLogprob:
    alternatives = [_top_logprob_json(alternative) for alternative in entry.top]
    return {**_top_logprob_json(entry), "top_logprobs": alternatives}


def _top_logprob_json(entry: Logprob) -> TopLogprob:
    return {"token": entry.token, "logprob": entry.logprob, "bytes": list(entry.token_bytes)}


def choice_fields(piece: Piece) -> ChoiceFields:
    fields: ChoiceFields = {"index": piece.index, "finish_reason": piece.finish_reason}
    if piece.stop_reason:
        fields["stop_reason"] = piece.stop_reason
    if piece.token_ids:
        fields["token_ids"] = piece.token_ids
    return fields


def prompt_fields(piece: Piece) -> PromptFields:
    fields: PromptFields = {}
    if piece.prompt_token_ids:
        fields["prompt_token_ids"] = piece.prompt_token_ids
    if piece.prompt_text:
        fields["prompt_text"] = piece.prompt_text
    return fields


async def generate(context: RequestContext, request: ParsedRequest) -> Reply:
    pieces = await context.handle.generate(request.source, request.sampling)
    choices = await asyncio.to_thread(join, pieces)
    return Reply(choices, context.handle.trace.usage)


async def events(
    context: RequestContext,
    request: ParsedRequest,
    envelope: Envelope,
    openings: Iterable[Body],
    to_fields: Callable[[Piece], Body],
) -> Events:
    """Yields a stream's chunks. `[DONE]` comes only after every choice has finished."""

    def event(fields: Body, is_last: bool = False) -> str:
        chunk = {**envelope, **fields}
        if request.usage != "never":
            is_due = is_last or request.usage == "always"
            chunk["usage"] = usage_json(context.handle.trace.usage) if is_due else None
        return sse.event(chunk)

    for fields in openings:
        yield event(fields)
    async for piece in sse.pieces_or_pauses(context):
        yield event(to_fields(piece)) if piece else sse.KEEP_ALIVE
    if request.usage != "never":
        yield event({"choices": []}, is_last=True)
    yield DONE
