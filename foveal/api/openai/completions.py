"""POST /v1/completions: reads raw prompts, and formats the reply whole or as events."""

from collections import Counter
from collections.abc import Mapping
from operator import attrgetter
from typing import Any

from foveal.api.json_writer import LazyList
from foveal.api.openai import replies
from foveal.api.openai.requests import CompletionRequest, accepted_fields, with_sampling
from foveal.api.wire_format import Events, Json, RequestContext
from foveal.errors import RequestError
from foveal.protocol.completion import RawPrompts
from foveal.protocol.openai.constraints import read_constraint
from foveal.protocol.outputs import Logprob, Piece, Reply
from foveal.utils import validation

_REFUSED: dict[str, tuple[Any, ...]] = {
    "add_generation_prompt": (True,),
    "chat_template_kwargs": ({},),
    "continue_final_message": (False,),
    "include_reasoning": (True,),
    "reasoning_effort": ("none",),
    "return_prompt_text": (False,),
    "thinking_token_budget": (-1,),
    "media_io_kwargs": ({},),
    "messages": (),
    "prompt_embeds": (),
    "suffix": ("",),
    "tools": ([],),
}
_MAX_TEXT_CHOICES = 1024


async def respond(context: RequestContext, request: CompletionRequest) -> Json | Events:
    envelope = replies.envelope("cmpl", "text_completion", context.model, request)

    def whole(reply: Reply) -> Json:
        return envelope | {"choices": [_choice(Counter(), choice) for choice in reply.choices]}

    def stream() -> Events:
        offsets = Counter[int]()
        return replies.events(
            context, request, envelope, [], lambda piece: {"choices": [_choice(offsets, piece)]}
        )

    return await replies.respond(context, request, whole, stream)


def read_request(body: Mapping[str, Any]) -> CompletionRequest:
    given = {"max_tokens": 16} | accepted_fields(body, _REFUSED)  # OpenAI's default
    # On this route it is a count.
    if "logprobs" in given and not isinstance(given["logprobs"], bool):
        count = validation.integer(given["logprobs"], "logprobs", 0, 20)
        given |= {"logprobs": True, "top_logprobs": count}
    request = with_sampling(raw := _read_prompts(given), given)
    if len(raw.prompts) * request.sampling.n > _MAX_TEXT_CHOICES:
        raise RequestError(
            f"the prompts times n is over {_MAX_TEXT_CHOICES:,} answers. Send fewer, or lower n.",
            param="prompt",
        )
    return request


def _read_prompts(request: Mapping[str, Any]) -> RawPrompts:
    """Reads `prompt`, which is text, token ids, or a list of either. `request` has no nulls."""
    prompt = request.get("prompt")
    if not isinstance(prompt, str | list):
        raise validation.wrong(prompt, "a string, token ids, or a list of either", "prompt")
    if not prompt:
        raise RequestError("is empty. Send some text.", param="prompt", code="invalid_value")
    is_single = isinstance(prompt, str) or not isinstance(prompt[0], str | list)
    listed = [(prompt, "prompt")] if is_single else validation.items(prompt, "prompt")
    return RawPrompts(
        tuple(_read_prompt(*item) for item in listed),
        validation.boolean(request.get("add_special_tokens", True), "add_special_tokens"),
        validation.string(request.get("cache_salt", ""), "cache_salt"),
        read_constraint(request),
    )


def _read_prompt(value: object, param: str) -> str | tuple[int, ...]:
    if isinstance(value, str):
        return value
    if not isinstance(value, list):
        raise validation.wrong(value, "a string or a list of token ids", param)
    return tuple(validation.integer(token_id, param, 0) for token_id in value)


def _top_logprobs(entry: Logprob) -> Json:
    return {one.token: one.logprob for one in (*entry.top, entry)}  # OpenAI adds the chosen token


def _choice(offsets: Counter[int], piece: Piece) -> Json:
    """Formats a piece as a choice. `offsets` counts the characters of each choice so far."""

    def text_offset(entry: Logprob) -> int:
        start = offsets[piece.index]
        offsets[piece.index] += sum(byte & 0xC0 != 0x80 for byte in entry.token_bytes)
        return start

    logprobs = None
    if entries := piece.logprobs:
        logprobs = {
            "tokens": LazyList(attrgetter("token"), entries),
            "token_logprobs": LazyList(attrgetter("logprob"), entries),
            "top_logprobs": LazyList(_top_logprobs, entries),
            "text_offset": LazyList(text_offset, entries),
        }
    return {
        "index": piece.index,
        "text": piece.text,
        "logprobs": logprobs,
        "finish_reason": piece.finish_reason,
        **replies.vllms_fields(piece),
        **replies.prompt_fields(piece),
    }
