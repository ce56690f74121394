"""POST /tokenize: the prompt that a chat or a text completion request would make."""

from dataclasses import replace
from typing import Annotated, NotRequired

from typing_extensions import TypedDict

from foveal.api.openai import completions
from foveal.api.openai.chat import ChatCompletionRequest
from foveal.api.openai.requests import ParsedRequest
from foveal.api.wire_format import Body, Endpoint, Json, RequestContext, Route
from foveal.errors import RequestError
from foveal.protocol.chat import Chat
from foveal.protocol.request_model import RequestModel, if_empty


class PreviewOption(RequestModel):
    return_preview: Annotated[bool, if_empty(False)] = False


class TokenizeChatRequest(ChatCompletionRequest, PreviewOption):
    def to_chat(self) -> Chat:
        return replace(super().to_chat(), wants_preview=self.return_preview)


class ImagePlace(TypedDict):
    tokens: int
    start: int
    width: int | None  # in pixels, as the model sees it
    height: int | None


class TokenizeReply(TypedDict):
    max_model_len: int
    count: int
    images: list[ImagePlace]
    prompt: str
    tokens: list[int]
    preview: NotRequired[str]


def read_request(body: Json) -> ParsedRequest:
    if body.get("prompt") is None:
        request = TokenizeChatRequest.read(body)
        return request.to_parsed(request.to_chat())
    parsed = completions.read_request(body)
    if PreviewOption.read(body).return_preview:
        raise RequestError("needs messages, as a prompt has no image.", param="return_preview")
    return parsed


async def respond(context: RequestContext, request: ParsedRequest) -> Body:
    tokenized = await context.handle.tokenize(request.source)
    return {"max_model_len": context.info.max_model_len, **tokenized.as_json()}


ROUTE = Route(
    Endpoint(
        "Show a request's prompt",
        request=TokenizeChatRequest | completions.CompletionRequest,
        reply=TokenizeReply,
    ),
    read_request,
    respond,
)
