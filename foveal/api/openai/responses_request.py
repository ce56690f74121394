"""The model of a request to the Responses API."""

from dataclasses import replace
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from foveal.api.openai.conversations import reference
from foveal.api.openai.requests import UNSUPPORTED, OpenAIRequest, ParsedRequest
from foveal.api.openai.responses_items import InputItem
from foveal.api.wire_format import Json
from foveal.errors import RequestError
from foveal.protocol.chat import Chat, Message
from foveal.protocol.constraint import Constraint
from foveal.protocol.openai.constraints import (
    ConstraintFields,
    DescribedSchema,
    JsonObjectFormat,
    TextFormat,
)
from foveal.protocol.openai.messages import PromptOptions, no_messages
from foveal.protocol.openai.tools import (
    AllowedCallers,
    FunctionDefinition,
    FunctionName,
    OfFunctionType,
    ToolMode,
    with_tools,
)
from foveal.protocol.reasoning import Effort
from foveal.protocol.request_model import (
    AnyObject,
    ByField,
    ByKind,
    Fields,
    Items,
    MaxTokens,
    RequestModel,
    Unsupported,
    with_params,
)
from foveal.utils import validation

_LOGPROBS = "message.output_text.logprobs"


class FlatJsonSchemaFormat(DescribedSchema):
    type: Literal["json_schema"]


class TextOptions(RequestModel):
    unsupported: ClassVar[Unsupported] = {"verbosity": ("medium",)}

    format: Annotated[TextFormat | JsonObjectFormat | FlatJsonSchemaFormat, ByField()] | None = None


class ReasoningOptions(RequestModel):
    unsupported: ClassVar[Unsupported] = {
        "context": ("auto",),
        "experimental": ({},),
        "mode": ("standard",),
    }

    effort: Effort | None = None
    # The whole reasoning is sent in place of a summary of any length.
    summary: Literal["auto", "concise", "detailed"] = "auto"


class ImageOptions(RequestModel):
    unsupported: ClassVar[Unsupported] = {"context_compression": ("auto", "disabled")}


class PromptCacheOptions(RequestModel):
    unsupported: ClassVar[Unsupported] = {"prewarm": (False,)}


class FlatTool(FunctionDefinition, OfFunctionType):
    """A tool whose function's fields are its own."""

    allowed_callers: AllowedCallers | None = None

    @classmethod
    def prepare(cls, fields: Fields) -> None:
        super().prepare(fields)
        fields["as_sent"].pop("type", None)  # it is the tool's, and not the function's


class FlatToolChoice(FunctionName, OfFunctionType):
    pass


class ResponsesRequest(OpenAIRequest, PromptOptions, ConstraintFields):
    unsupported: ClassVar[Unsupported] = UNSUPPORTED | {
        "add_generation_prompt": (True,),
        "add_special_tokens": (False,),
        "continue_final_message": (False,),
        "request_id": (),
        "return_prompt_text": (False,),
        "return_token_ids": (False,),
        "background": (False,),
        "context_management": ([],),
        "max_tool_calls": (),
        "messages": (),
        "n": (1,),
        "prompt": (),
        "response_format": (),
        "truncation": ("disabled",),
    }

    instructions: str = ""
    previous_response_id: str | None = None
    input: Annotated[str | Items[InputItem], ByKind("a string or a list of items")] = ()
    tools: Items[FlatTool] = ()
    parallel_tool_calls: bool = True
    tool_choice: Annotated[ToolMode | FlatToolChoice, ByKind("one of auto, none, required")] = (
        "auto"
    )
    text: TextOptions = Field(default_factory=TextOptions)
    reasoning: ReasoningOptions = Field(default_factory=ReasoningOptions)
    # Reasoning is always sent, unencrypted.
    include: Items[Literal["message.output_text.logprobs", "reasoning.encrypted_content"]] = ()
    max_output_tokens: MaxTokens | None = None
    metadata: AnyObject | None = None
    image: ImageOptions | None = None
    prompt_cache_options: PromptCacheOptions | None = None

    @classmethod
    def prepare(cls, fields: Fields) -> None:
        if "conversation" in fields:
            raise validation.not_supported("conversation", "Use previous_response_id")
        if "previous_response_id" not in fields:
            fields.setdefault("input", None)  # which is reported as missing

    def to_chat(self) -> Chat:
        """Returns a chat with a message for each item, which `resolve` has yet to join."""
        chat = Chat(self._messages(), constraint=self.to_constraint(), param="input")
        definitions = {param: tool for tool, param in with_params(self.tools, "tools")}
        chat = with_tools(chat, definitions, self.tool_choice, self.parallel_tool_calls)
        effort = self.reasoning.effort or self.reasoning_effort
        return replace(self.with_options(chat), reasoning_effort=effort)

    def _messages(self) -> tuple[Message, ...]:
        messages = []
        if self.instructions:
            messages.append(Message("system", (self.instructions,), "instructions"))
        if self.previous_response_id is not None:
            messages.append(reference(self.previous_response_id, "previous_response_id"))
        if isinstance(self.input, str):
            messages.append(Message("user", (self.input,), "input"))
        else:
            messages += [item.to_message(param) for item, param in with_params(self.input, "input")]
        if not messages:
            raise no_messages("input")
        return tuple(messages)

    def to_constraint(self) -> Constraint | None:
        text_format = self.text.format
        openai = text_format.to_constraint("text.format") if text_format else None
        vllm = super().to_constraint()
        if openai and vllm:
            raise RequestError("cannot be used with text.format. Send one.", param=vllm.param)
        return openai or vllm

    def sampling_values(self) -> Fields:
        values = super().sampling_values()
        if _LOGPROBS in self.include:
            values["logprobs"] = True
        elif values.get("top_logprobs"):
            raise RequestError(f'needs "{_LOGPROBS}" in include.', param="top_logprobs")
        if self.max_output_tokens is not None and self.max_completion_tokens is None:
            values["max_tokens"] = self.max_output_tokens
        return values


def read_request(body: Json) -> ParsedRequest:
    request = ResponsesRequest.read(body)
    return request.to_parsed(request.to_chat())
