"""POST /v1/chat/completions: the request, and the reply whole or as events."""

from collections.abc import Iterable
from typing import ClassVar, Literal, NotRequired

from typing_extensions import TypedDict

from foveal.api.openai import replies
from foveal.api.openai.requests import UNSUPPORTED, OpenAIRequest, ParsedRequest
from foveal.api.wire_format import Body, Endpoint, Events, Json, RequestContext, Route
from foveal.protocol.openai.messages import ChatPrompt
from foveal.protocol.outputs import CallDelta, Piece
from foveal.protocol.request_model import Unsupported


class ChatCompletionRequest(OpenAIRequest, ChatPrompt):
    unsupported: ClassVar[Unsupported] = UNSUPPORTED | {"add_special_tokens": (False,)}


class ChatFunctionCall(TypedDict):
    name: str
    arguments: str


class ChatToolCall(TypedDict):
    id: str
    type: Literal["function"]
    function: ChatFunctionCall


class ChatAnswer(TypedDict):
    role: Literal["assistant"]
    content: str | None
    refusal: None
    annotations: list[object]
    reasoning_content: NotRequired[str]
    reasoning: NotRequired[str]  # the same, as clients read one or the other
    tool_calls: NotRequired[list[ChatToolCall]]


class ChatLogprobs(TypedDict):
    content: Iterable[replies.TokenLogprob]
    refusal: None


class ChatChoice(replies.ChoiceFields):
    message: ChatAnswer
    logprobs: ChatLogprobs | None


class ChatCompletion(replies.Envelope, replies.PromptFields):
    choices: list[ChatChoice]
    usage: replies.CompletionUsage


def read_request(body: Json) -> ParsedRequest:
    request = ChatCompletionRequest.read(body)
    return request.to_parsed(request.to_chat())


async def respond(context: RequestContext, request: ParsedRequest) -> ChatCompletion | Events:
    if request.stream:
        await context.handle.start(request.source, request.sampling)
        return _events(context, request)
    reply = await replies.generate(context, request)
    return {
        **replies.envelope("chatcmpl", "chat.completion", context.model, request),
        "choices": [_whole_choice(choice) for choice in reply.choices],
        **replies.prompt_fields(reply.choices[0]),
        "usage": replies.usage_json(reply.usage),
    }


def _whole_choice(piece: Piece) -> ChatChoice:
    message = ChatAnswer(role="assistant", content=piece.text, refusal=None, annotations=[])
    if piece.reasoning:
        message["reasoning_content"] = piece.reasoning
        message["reasoning"] = piece.reasoning
    if piece.call_deltas:  # a call that was cut is there too, as at OpenAI
        message["content"] = piece.text or None
        message["tool_calls"] = [_tool_call(call) for call in piece.call_deltas]
    return {**replies.choice_fields(piece), "message": message, "logprobs": _logprobs(piece)}


def _tool_call(call: CallDelta) -> ChatToolCall:
    function = ChatFunctionCall(name=call.name, arguments=call.arguments)
    return {"id": call.id, "type": "function", "function": function}


def _logprobs(piece: Piece) -> ChatLogprobs | None:
    if not piece.logprobs:
        return None
    return {"content": map(replies.logprob_json, piece.logprobs), "refusal": None}


def _events(context: RequestContext, request: ParsedRequest) -> Events:
    def to_fields(piece: Piece) -> Body:
        prompt = replies.prompt_fields(piece)
        if prompt and piece.index == 0:  # vLLM sends it in the very first chunk
            return {**_opening(0), **prompt}
        if prompt:
            return _opening(piece.index)
        return _chunk(piece, _delta(piece))

    sampling = request.sampling
    # Then each choice's first piece holds the prompt, and opens the choice.
    returns_prompt = sampling.return_token_ids or sampling.return_prompt_text
    openings = [] if returns_prompt else [_opening(index) for index in range(sampling.n)]
    envelope = replies.envelope("chatcmpl", "chat.completion.chunk", context.model, request)
    return replies.events(context, request, envelope, openings, to_fields)


def _opening(index: int) -> Body:
    return _chunk(Piece(index, ""), {"role": "assistant", "content": ""})


def _delta(piece: Piece) -> Json:
    delta: Json = {}
    if piece.reasoning:
        delta["reasoning_content"] = piece.reasoning
        delta["reasoning"] = piece.reasoning
    if piece.text:
        delta["content"] = piece.text
    if piece.call_deltas:
        delta["tool_calls"] = [_call_delta(call) for call in piece.call_deltas]
    return delta


def _call_delta(call: CallDelta) -> Json:
    """Gives the id and the name only once, since clients join all that they get."""
    if call.is_first:
        return {"index": call.index, **_tool_call(call)}
    return {"index": call.index, "function": {"arguments": call.arguments}}


def _chunk(piece: Piece, delta: Json) -> Body:
    choice = {**replies.choice_fields(piece), "delta": delta, "logprobs": _logprobs(piece)}
    return {"choices": [choice]}


ROUTE = Route(
    Endpoint(
        "OpenAI's chat API", request=ChatCompletionRequest, reply=ChatCompletion, can_stream=True
    ),
    read_request,
    respond,
)
