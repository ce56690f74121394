"""POST /v1/completions: the request with its raw prompts, and the reply whole or as events."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Annotated, ClassVar

from typing_extensions import TypedDict

from foveal.api.openai import replies
from foveal.api.openai.requests import UNSUPPORTED, OpenAIRequest, ParsedRequest
from foveal.api.wire_format import Body, Endpoint, Events, Json, RequestContext, Route
from foveal.errors import RequestError
from foveal.protocol.completion import RawPrompts
from foveal.protocol.openai.constraints import ConstraintFields
from foveal.protocol.outputs import Logprob, Piece
from foveal.protocol.request_model import Checked, Fields, Unsupported
from foveal.protocol.sampling import CHECKS
from foveal.utils import validation

_MAX_CHOICES = 1024
_DEFAULT_MAX_TOKENS = 16  # as at OpenAI

Prompt = str | tuple[int, ...]


def _check_prompts(value: object, param: str) -> tuple[Prompt, ...]:
    """Checks `prompt`. Only its first item tells a list of token ids from a list of prompts."""
    if not isinstance(value, str | list):
        raise validation.wrong(value, "a string, token ids, or a list of either", param)
    if not value:
        raise RequestError("is empty. Send some text.", param=param, code="invalid_value")
    is_single = isinstance(value, str) or not isinstance(value[0], str | list)
    if is_single:
        return (_check_prompt(value, param),)
    return tuple(
        _check_prompt(item, item_param) for item, item_param in validation.items(value, param)
    )


def _check_prompt(value: object, param: str) -> Prompt:
    if isinstance(value, str):
        return value
    if not isinstance(value, list):
        raise validation.wrong(value, "a string or a list of token ids", param)
    return tuple(validation.integer(token_id, param, 0) for token_id in value)


def _check_logprobs(value: object, param: str) -> object:
    """Checks `logprobs`, which on this route may be the number of alternatives."""
    return value if isinstance(value, bool) else CHECKS["top_logprobs"](value, param)


class CompletionRequest(OpenAIRequest, ConstraintFields):
    unsupported: ClassVar[Unsupported] = UNSUPPORTED | {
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

    prompt: Annotated[tuple[Prompt, ...], Checked(_check_prompts, json_type=Prompt | list[Prompt])]
    logprobs: Annotated[int | bool, Checked(_check_logprobs)] = False
    add_special_tokens: bool = True
    cache_salt: str = ""

    def sampling_values(self) -> Fields:
        values = {"max_tokens": _DEFAULT_MAX_TOKENS} | super().sampling_values()
        if not isinstance(self.logprobs, bool):
            values["logprobs"] = True
            values["top_logprobs"] = self.logprobs
        return values

    def to_prompts(self) -> RawPrompts:
        return RawPrompts(
            prompts=self.prompt,
            add_special_tokens=self.add_special_tokens,
            cache_salt=self.cache_salt,
            constraint=self.to_constraint(),
        )


class CompletionLogprobs(TypedDict):
    tokens: Iterable[str]
    token_logprobs: Iterable[float]
    top_logprobs: Iterable[dict[str, float]]
    text_offset: Iterable[int]


class CompletionChoice(replies.ChoiceFields, replies.PromptFields):
    text: str
    logprobs: CompletionLogprobs | None


class Completion(replies.Envelope):
    choices: list[CompletionChoice]
    usage: replies.CompletionUsage


def read_request(body: Json) -> ParsedRequest:
    request = CompletionRequest.read(body)
    parsed = request.to_parsed(request.to_prompts())
    if len(request.prompt) * parsed.sampling.n > _MAX_CHOICES:
        raise RequestError(
            f"the prompts times n is over {_MAX_CHOICES:,} answers. Send fewer, or lower n.",
            param="prompt",
        )
    return parsed


async def respond(context: RequestContext, request: ParsedRequest) -> Completion | Events:
    envelope = replies.envelope("cmpl", "text_completion", context.model, request)
    num_chars: Counter[int] = Counter()  # of each choice so far

    def to_fields(piece: Piece) -> Body:
        return {"choices": [_choice(piece, num_chars)]}

    if request.stream:
        await context.handle.start(request.source, request.sampling)
        return replies.events(context, request, envelope, [], to_fields)
    reply = await replies.generate(context, request)
    choices = [_choice(choice, num_chars) for choice in reply.choices]
    return {**envelope, "choices": choices, "usage": replies.usage_json(reply.usage)}


def _choice(piece: Piece, num_chars: Counter[int]) -> CompletionChoice:
    logprobs = None
    if piece.logprobs:
        logprobs = CompletionLogprobs(
            tokens=(entry.token for entry in piece.logprobs),
            token_logprobs=(entry.logprob for entry in piece.logprobs),
            top_logprobs=map(_top_logprobs, piece.logprobs),
            text_offset=_text_offsets(piece, num_chars),
        )
    return {
        **replies.choice_fields(piece),
        "text": piece.text,
        "logprobs": logprobs,
        **replies.prompt_fields(piece),
    }


def _top_logprobs(entry: Logprob) -> dict[str, float]:
    logprobs = {alternative.token: alternative.logprob for alternative in entry.top}
    logprobs[entry.token] = entry.logprob  # OpenAI adds the chosen token
    return logprobs


def _text_offsets(piece: Piece, num_chars: Counter[int]) -> Iterator[int]:
    """Yields where each of a piece's tokens begins, and adds its characters to `num_chars`."""
    for entry in piece.logprobs:
        yield num_chars[piece.index]
        # In UTF-8, any byte that does not begin with the bits 10 begins a character.
        num_chars[piece.index] += sum(1 for byte in entry.token_bytes if byte & 0xC0 != 0x80)


ROUTE = Route(
    Endpoint("Raw prompts", request=CompletionRequest, reply=Completion, can_stream=True),
    read_request,
    respond,
)
