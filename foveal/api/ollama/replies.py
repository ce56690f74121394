"""Answers a chat or a prompt, whole or as lines of JSON. The two differ only in a few fields."""

import asyncio
import time
from collections.abc import Callable, Iterable
from datetime import UTC, datetime
from typing import NotRequired

from typing_extensions import TypedDict

from foveal.api import sse
from foveal.api.json_writer import to_json
from foveal.api.ollama.requests import ParsedRequest
from foveal.api.wire_format import Body, Events, RequestContext
from foveal.errors import RequestError
from foveal.protocol.outputs import Logprob, Piece, join
from foveal.service.trace import FIRST_TOKEN, Trace

END_OF_LAST_LINE = '"done":true}\n'
_NOTHING = Piece(0, "")

ToFields = Callable[[Piece], Body]


class OllamaLogprob(TypedDict):
    token: str
    logprob: float
    bytes: list[int]
    top_logprobs: NotRequired[list["OllamaLogprob"]]


class Costs(TypedDict, total=False):
    """Durations are in nanoseconds."""

    total_duration: int
    load_duration: int
    prompt_eval_count: int
    prompt_eval_duration: int
    eval_count: int
    eval_duration: int


class OllamaReply(Costs):
    model: str
    created_at: str
    logprobs: NotRequired[Iterable[OllamaLogprob]]
    done_reason: NotRequired[str]
    done: bool


def to_line(data: Body) -> str:
    return to_json(data) + "\n"


def to_timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat().replace("+00:00", "Z")


def apply_keep_alive(context: RequestContext, seconds: float | None) -> None:
    if seconds is not None:
        context.admission.keep_loaded(seconds)


async def load_or_unload(context: RequestContext, keep_alive: float | None) -> str:
    """Does what an empty request stands for, and returns its `done_reason`."""
    if keep_alive == 0:
        context.admission.unload()
        return "unload"
    await context.admission.load()
    return "load"


def count_costs(trace: Trace) -> Costs:
    total = trace.elapsed
    load = trace.seconds.get("load", 0)
    first_token = trace.seconds.get(FIRST_TOKEN, total)
    return Costs(
        total_duration=_to_nanoseconds(total),
        load_duration=_to_nanoseconds(load),
        prompt_eval_count=trace.prompt_tokens,
        prompt_eval_duration=_to_nanoseconds(first_token - load),
        eval_count=trace.completion_tokens,
        eval_duration=_to_nanoseconds(total - first_token),
    )


async def respond(
    context: RequestContext, request: ParsedRequest, to_fields: ToFields
) -> Body | Events:
    apply_keep_alive(context, request.keep_alive)
    if request.source is None:
        reason = await load_or_unload(context, request.keep_alive)
        return {**_start(context, _NOTHING, to_fields), "done_reason": reason, "done": True}
    if request.must_think:
        _check_thinking(context)
    if request.stream:
        await context.handle.start(request.source, request.sampling)
        return _lines(context, to_fields)
    pieces = await context.handle.generate(request.source, request.sampling)
    (whole,) = await asyncio.to_thread(join, pieces)
    return {**_start(context, whole, to_fields), **_end(context, whole)}


def _check_thinking(context: RequestContext) -> None:
    capabilities = context.info.facts.capabilities
    if "completion" in capabilities and "thinking" not in capabilities:
        raise RequestError(
            f"{context.model} does not support thinking. Set it to false, or leave it out.",
            param="think",
            code="unsupported_parameter",
        )


async def _lines(context: RequestContext, to_fields: ToFields) -> Events:
    """Yields the stream. NDJSON has no comments, so a line without text keeps it alive."""
    async for piece in sse.pieces_or_pauses(context):
        if piece is None or piece.text or piece.reasoning or piece.tool_calls or piece.logprobs:
            yield to_line({**_start(context, piece or _NOTHING, to_fields), "done": False})
        if piece and piece.finish_reason:  # some clients read no text from the last line
            yield to_line({**_start(context, _NOTHING, to_fields), **_end(context, piece)})


def _start(context: RequestContext, piece: Piece, to_fields: ToFields) -> Body:
    created_at = to_timestamp(time.time())
    fields = {"model": context.model, "created_at": created_at, **to_fields(piece)}
    if piece.logprobs:
        fields["logprobs"] = map(_to_logprob, piece.logprobs)
    return fields


def _end(context: RequestContext, piece: Piece) -> Body:
    reason = "length" if piece.finish_reason == "length" else "stop"
    return {"done_reason": reason, **count_costs(context.handle.trace), "done": True}


def _to_logprob(entry: Logprob) -> OllamaLogprob:
    fields = OllamaLogprob(token=entry.token, logprob=entry.logprob, bytes=list(entry.token_bytes))
    if entry.top:
        fields["top_logprobs"] = [_to_logprob(alternative) for alternative in entry.top]
    return fields


def _to_nanoseconds(seconds: float) -> int:
    return max(0, round(seconds * 1e9))
