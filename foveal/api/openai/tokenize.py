"""POST /tokenize: the prompt that a chat or a text completion request would make."""

from foveal.api.json_writer import LazyList
from foveal.api.openai import chat, completions
from foveal.api.openai.requests import CompletionRequest
from foveal.api.wire_format import Json, RequestContext


def read_request(body: Json) -> CompletionRequest:
    route = chat if body.get("prompt") is None else completions
    request: CompletionRequest = route.read_request(body)
    return request


async def respond(context: RequestContext, request: CompletionRequest) -> Json:
    tokenized = await context.handle.tokenize(request.source)
    tokens = {"tokens": LazyList(int, tokenized.token_ids)}
    return {"max_model_len": context.max_model_len} | tokenized.as_json() | tokens
