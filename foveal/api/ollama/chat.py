"""POST /api/chat."""

from dataclasses import replace
from functools import partial
from typing import Annotated, Literal, NotRequired

from pydantic import BeforeValidator
from typing_extensions import TypedDict

from foveal.api.ollama import replies
from foveal.api.ollama.requests import (
    USE_NUM_PREDICT,
    GenerationRequest,
    ParsedRequest,
    refuse_misplaced,
    to_parts,
)
from foveal.api.wire_format import Body, Endpoint, Json, Route
from foveal.protocol.chat import Chat, Message, ToolCall
from foveal.protocol.openai.messages import continuing
from foveal.protocol.openai.tools import ChatTool, PastToolCall, with_tools
from foveal.protocol.outputs import FunctionCall, Piece
from foveal.protocol.request_model import Fields, Items, RequestModel, with_params
from foveal.utils.validation import json_or_text

_Role = Literal["system", "user", "assistant", "tool"]
_MISPLACED_IN_MESSAGE = dict.fromkeys(["image", "image_url"], "Put it in the message's images")
_MISPLACED_IN_REQUEST = {
    **_MISPLACED_IN_MESSAGE,
    **USE_NUM_PREDICT,
    "images": "Put them in a message",
    "prompt": "Send messages, or use /api/generate",
    "system": "Send a message of the role system",
}


def _lower(value: object) -> object:
    return value.lower() if isinstance(value, str) else value


class OllamaMessage(RequestModel):
    role: Annotated[_Role, BeforeValidator(_lower)]
    content: str = ""
    images: Items[str] = ()
    thinking: str = ""
    tool_calls: Items[PastToolCall] = ()
    tool_name: str = ""
    tool_call_id: str = ""

    @classmethod
    def prepare(cls, fields: Fields) -> None:
        refuse_misplaced(fields, _MISPLACED_IN_MESSAGE)

    def to_message(self, param: str) -> Message:
        extras = {
            "name": self.tool_name,
            "tool_call_id": self.tool_call_id,
            "reasoning_content": self.thinking,
        }
        calls = with_params(self.tool_calls, f"{param}.tool_calls")
        return Message(
            role=self.role,
            parts=to_parts(self.images, self.content, f"{param}.images"),
            param=param,
            tool_calls=tuple(call.to_call(call_param) for call, call_param in calls),
            extras={name: text for name, text in extras.items() if text},
        )


class OllamaChatRequest(GenerationRequest):
    messages: Items[OllamaMessage] = ()
    tools: Items[ChatTool] = ()

    @classmethod
    def prepare(cls, fields: Fields) -> None:
        refuse_misplaced(fields, _MISPLACED_IN_REQUEST)

    def to_chat(self) -> Chat:
        messages = [one.to_message(param) for one, param in with_params(self.messages, "messages")]
        definitions = {
            f"{param}.function": tool.function for tool, param in with_params(self.tools, "tools")
        }
        chat = self.finish_chat(Chat(_pair_results(messages)))
        chat = with_tools(chat, definitions, choice="auto", is_parallel=True)
        last = chat.messages[-1]
        return continuing(chat) if last.role == "assistant" and not last.tool_calls else chat


def _pair_results(messages: list[Message]) -> tuple[Message, ...]:
    """Gives each call an id, and each result the id and name of its call.

    Templates match them by those, and Ollama's clients often send neither.
    """
    paired = []
    unanswered: list[ToolCall] = []
    for index, message in enumerate(messages):
        if message.tool_calls:
            unanswered = [
                replace(call, id=call.id or f"call_{index}_{number}")
                for number, call in enumerate(message.tool_calls)
            ]
            message = replace(message, tool_calls=tuple(unanswered))
        elif message.role == "tool":
            message = _pair_result(message, unanswered)
        paired.append(message)
    return tuple(paired)


def _pair_result(result: Message, unanswered: list[ToolCall]) -> Message:
    """Takes the first call that agrees with what the result says of itself."""
    for position, call in enumerate(unanswered):
        extras = {"name": call.name, "tool_call_id": call.id}
        if result.extras.items() <= extras.items():
            del unanswered[position]
            return replace(result, extras=extras)
    return result


def read_request(body: Json) -> ParsedRequest:
    request = OllamaChatRequest.read(body)
    return request.to_parsed(request.to_chat() if request.messages else None)


class OllamaFunctionCall(TypedDict):
    name: str
    arguments: object


class OllamaToolCall(TypedDict):
    id: str
    function: OllamaFunctionCall


class OllamaAnswer(TypedDict):
    role: Literal["assistant"]
    content: str
    thinking: NotRequired[str]
    tool_calls: NotRequired[list[OllamaToolCall]]


class OllamaChatReply(replies.OllamaReply):
    message: OllamaAnswer


def _to_fields(piece: Piece) -> Body:
    message = OllamaAnswer(role="assistant", content=piece.text)
    if piece.reasoning:
        message["thinking"] = piece.reasoning
    if piece.tool_calls:
        message["tool_calls"] = [_to_tool_call(call) for call in piece.tool_calls]
    return {"message": message}


def _to_tool_call(call: FunctionCall) -> OllamaToolCall:
    arguments = json_or_text(call.arguments, "arguments")
    return OllamaToolCall(id=call.id, function={"name": call.name, "arguments": arguments})


ROUTE = Route(
    Endpoint("Ollama's chat", request=OllamaChatRequest, reply=OllamaChatReply, can_stream=True),
    read_request,
    partial(replies.respond, to_fields=_to_fields),
)
