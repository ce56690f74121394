"""The model of a request to the Responses API."""

from dataclasses import replace
from functools import cached_property
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from foveal.api.openai.conversations import reference
from foveal.api.openai.requests import UNSUPPORTED, OpenAIRequest
from foveal.api.openai.responses_items import InputItem
from foveal.api.openai.responses_tools import ClientTool, Tool, ToolChoice, find_tool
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
    AllowedTools,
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
    verbosity: Literal["low", "medium", "high"] = "medium"  # a hint that no open model knows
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
    }

    instructions: str = ""
    previous_response_id: str | None = None
    input: Annotated[str | Items[InputItem], ByKind("a string or a list of items")] = ()
    tools: Items[Tool] = ()
    parallel_tool_calls: bool = True
    tool_choice: Annotated[ToolMode | ToolChoice, ByKind("one of auto, none, required")] = "auto"
    truncation: Literal["auto", "disabled"] = "disabled"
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

    @cached_property
    def client_tools(self) -> list[ClientTool]:
        offered = with_params(self.tools, "tools")
        return [tool for one, param in offered for tool in one.list_tools(param)]

    def to_chat(self) -> Chat:
        """Returns a chat with a message for each item, which `resolve` has yet to join."""
        chat = Chat(
            self._messages(),
            constraint=self.to_constraint(),
            may_drop_turns=self.truncation == "auto",
            param="input",
        )
        chat = with_tools(
            chat,
            definitions={tool.param: tool.definition for tool in self.client_tools},
            choice=self._choice(),
            is_parallel=self.parallel_tool_calls,
        )
        effort = self.reasoning.effort or self.reasoning_effort
        return replace(self.with_options(chat), reasoning_effort=effort)

    def _choice(self) -> ToolMode | AllowedTools:
        if isinstance(self.tool_choice, str):
            return self.tool_choice
        allowed = self.tool_choice.to_allowed()
        shown = {tool.definition.name for tool in self.client_tools}
        names = []
        for name in allowed.names:
            tools = [] if name in shown else self._find_tools(name)
            names += [tool.definition.name for tool in tools] or [name]
        return replace(allowed, names=tuple(names))

    def _find_tools(self, name: str) -> list[ClientTool]:
        """Returns the one tool that has this name within its namespace, or a namespace's tools."""
        tool = find_tool(name, self.client_tools)
        return [tool] if tool else [tool for tool in self.client_tools if tool.namespace == name]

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
