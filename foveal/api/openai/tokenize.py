"""POST /tokenize: the prompt that a chat or a text completion request would make."""

from dataclasses import replace

from foveal.api.json_writer import LazyList
from foveal.api.openai import chat, completions
from foveal.api.openai.requests import CompletionRequest
from foveal.api.wire_format import Json, RequestContext
from foveal.errors import RequestError
from foveal.protocol.chat import Chat
from foveal.utils import validation


def read_request(body: Json) -> CompletionRequest:
    route = chat if body.get("prompt") is None else completions
    request: CompletionRequest = route.read_request(body)
    if validation.boolean(body.get(name := "return_preview") or False, name):
        if not isinstance(request.source, Chat):
            raise RequestError("needs messages, as a prompt has no image.", param=name)
        return replace(request, source=replace(request.source, wants_preview=True))
    return request


async def respond(context: RequestContext, request: CompletionRequest) -> Json:
    tokenized = await context.handle.tokenize(request.source)
    tokens = {"tokens": LazyList(int, tokenized.token_ids)}
    return {"max_model_len": context.max_model_len} | tokenized.as_json() | tokens
