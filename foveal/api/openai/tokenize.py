"""POST /tokenize: the prompt that a chat or a text completion request would make."""

import asyncio

from foveal.api.openai import chat, completions
from foveal.api.wire_format import Json, RequestContext


async def handle(context: RequestContext) -> Json:
    is_raw = context.body.get("prompt") is not None
    read = completions.read_request if is_raw else chat.read_request
    request = await asyncio.to_thread(read, context.body, context.model)
    tokenized = await context.handle.tokenize(request.source)
    return {"max_model_len": context.max_model_len} | tokenized.as_json()
