"""POST /v1/responses: finds the conversation that a request goes on from, and answers it."""

import asyncio
from dataclasses import dataclass, replace

from foveal.api.json_writer import RawJson, to_json
from foveal.api.openai.conversations import referenced_keys, resolve
from foveal.api.openai.requests import ParsedRequest
from foveal.api.openai.responses_builder import ResponseBuilder
from foveal.api.openai.responses_reply import Echo, InputTokenCount, Response
from foveal.api.openai.responses_request import ResponsesRequest
from foveal.api.openai.responses_tools import ClientTool
from foveal.api.wire_format import Body, Endpoint, Events, Json, RequestContext, Route
from foveal.protocol.chat import Chat, Message
from foveal.utils import validation

_DEFAULT_ECHO = Echo(
    instructions=None,
    max_output_tokens=None,
    metadata={},
    parallel_tool_calls=True,
    previous_response_id=None,
    temperature=None,
    text={"format": {"type": "text"}},
    tool_choice="auto",
    tools=[],
    top_p=None,
    truncation="disabled",
)


@dataclass(frozen=True)
class RequestWithEcho:
    request: ParsedRequest
    echo: dict[str, RawJson]  # the fields that the response repeats
    tools: dict[str, ClientTool]  # by the names that the model is shown
    store: bool


def read_with_echo(body: Json) -> RequestWithEcho:
    request = ResponsesRequest.read(body)
    parsed = request.to_parsed(request.to_chat())
    for name in ("metadata", "text", "tools", "tool_choice"):  # parts of these are never read
        validation.json_object({name: body.get(name)}, name)
    echo = {}
    for name, default in _DEFAULT_ECHO.items():
        value = default if body.get(name) is None else body[name]
        echo[name] = RawJson(to_json(value))
    tools = {tool.definition.name: tool for tool in request.client_tools}
    return RequestWithEcho(parsed, echo, tools, store=request.store is not False)


async def _find_chat(context: RequestContext, request: ParsedRequest) -> Chat:
    """Returns the request's chat, with the stored messages that it refers to."""
    assert isinstance(request.source, Chat)
    items = request.source.messages
    stored = await context.store.find(referenced_keys(items), context.handle.charge)
    return replace(request.source, messages=await asyncio.to_thread(resolve, items, stored))


async def count_tokens(context: RequestContext, parsed: RequestWithEcho) -> InputTokenCount:
    chat = await _find_chat(context, parsed.request)
    tokenized = await context.handle.tokenize(replace(chat, may_drop_turns=False))
    return InputTokenCount(object="response.input_tokens", input_tokens=len(tokenized.token_ids))


async def respond(context: RequestContext, parsed: RequestWithEcho) -> Body | Events:
    request = parsed.request
    chat = await _find_chat(context, request)

    # Instructions are not carried over to the next response.
    conversation = tuple(message for message in chat.messages if message.param != "instructions")
    echo = Message("response", tuple(value.text for value in parsed.echo.values()))
    has_room_for = context.store.has_room_for
    is_stored = parsed.store and await asyncio.to_thread(has_room_for, (*conversation, echo))
    builder = ResponseBuilder(
        context, parsed.echo, parsed.tools, conversation if is_stored else None
    )
    if request.stream:
        await context.handle.start(chat, request.sampling)
        return builder.events()
    pieces = await context.handle.generate(chat, request.sampling)
    return await asyncio.to_thread(builder.whole, pieces)


ROUTE = Route(
    Endpoint("OpenAI's Responses API", request=ResponsesRequest, reply=Response, can_stream=True),
    read_with_echo,
    respond,
)
INPUT_TOKENS_ROUTE = Route(
    Endpoint("Count a response's input tokens", request=ResponsesRequest, reply=InputTokenCount),
    read_with_echo,
    count_tokens,
)
