"""The models of requests to Anthropic's Messages API. Known fields are honoured or refused."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, ClassVar, Literal

from pydantic import Field, SkipValidation

from foveal.api.anthropic.content import (
    AnthropicMessage,
    PlainBlock,
    PlainContent,
    TextBlock,
    join_reminders,
    to_paragraphs,
)
from foveal.api.paragraphs import join_paragraphs
from foveal.api.wire_format import Json
from foveal.protocol.chat import Chat, Message
from foveal.protocol.constraint import Constraint, read_schema
from foveal.protocol.openai.constraints import Schema
from foveal.protocol.openai.messages import PromptOptions, continuing, no_messages
from foveal.protocol.openai.tools import (
    AllowedCallers,
    AllowedTools,
    FunctionDefinition,
    FunctionName,
    ToolMode,
    with_tools,
)
from foveal.protocol.reasoning import Effort
from foveal.protocol.request_model import (
    AnyObject,
    ByField,
    Checked,
    Fields,
    Items,
    JsonObject,
    MaxTokens,
    RequestModel,
    Unsupported,
    sampling_field,
    with_params,
)
from foveal.protocol.sampling import CHECKS, Sampling
from foveal.utils import validation

_TOOL_MODES: dict[str, ToolMode] = {"auto": "auto", "any": "required", "none": "none"}
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\s*")


class CustomTool(RequestModel):
    type: Literal["custom"] = "custom"
    allowed_callers: AllowedCallers | None = None
    name: str
    description: SkipValidation[str | None] = None
    strict: bool | None = None
    input_examples: Items[JsonObject] = ()
    input_schema: AnyObject

    def to_definition(self, param: str) -> FunctionDefinition:
        fields = {
            "name": self.name,
            "description": self.description,
            "strict": self.strict,
        }
        fields = validation.present(fields, param)
        if self.input_examples:  # templates have no other place for them
            description = validation.string(fields.get("description", ""), f"{param}.description")
            examples = json.dumps(self.input_examples, ensure_ascii=False)
            fields["description"] = join_paragraphs([description, f"Example inputs: {examples}"])
        return FunctionDefinition.read({**fields, "parameters": self.input_schema}, param)


class ToolModeChoice(RequestModel):
    type: Literal["auto", "any", "none"]
    disable_parallel_tool_use: bool = False

    def to_choice(self) -> ToolMode:
        return _TOOL_MODES[self.type]


class NamedToolChoice(FunctionName):
    type: Literal["tool"]
    disable_parallel_tool_use: bool = False

    def to_choice(self) -> AllowedTools:
        return AllowedTools.only(self.name)


class OutputFormat(RequestModel):
    type: Literal["json_schema"]
    schema_: Schema = Field(alias="schema")


class OutputConfig(RequestModel):
    unsupported: ClassVar[Unsupported] = {"task_budget": ()}

    format: OutputFormat | None = None
    effort: Effort | None = None


class ContextEdit(RequestModel):
    """An edit of the conversation. Only one that keeps all of the thinking is accepted."""

    @classmethod
    def prepare(cls, fields: Fields) -> None:
        is_of_thinking = str(fields.get("type")).startswith("clear_thinking_")
        keeps_all = fields.get("keep") in ("all", {"type": "all"})
        if not (is_of_thinking and keeps_all):
            raise validation.not_supported("", "Leave it out, and shorten the messages yourself")


class ContextManagement(RequestModel):
    edits: Items[ContextEdit] = ()


class ThinkingSwitch(RequestModel):
    type: Literal["enabled", "adaptive", "disabled"]


class Thinking(ThinkingSwitch):
    budget_tokens: Annotated[int, Checked(CHECKS["thinking_token_budget"])] = -1
    display: SkipValidation[str | None] = None  # only "omitted" has an effect


def _without_billing_line(system: str | Sequence[PlainBlock]) -> str | Sequence[PlainBlock]:
    """Drops a first line that changes with each request, and would defeat the prefix cache."""
    if isinstance(system, str):
        return _BILLING_LINE.sub("", system)
    if not (system and isinstance(system[0], TextBlock)):
        return system
    return [TextBlock(type="text", text=_BILLING_LINE.sub("", system[0].text)), *system[1:]]


class CountTokensRequest(PromptOptions):
    unsupported: ClassVar[Unsupported] = {
        "compaction": (),
        "container": ("", {}),
        "mcp_servers": ([],),
        "resumption": ({"type": "disabled"},),
        "server_timeout_minutes": (),
        "thread": (),
    }

    model: str | None = None
    context_management: ContextManagement | None = None
    messages: Items[AnthropicMessage]
    system: PlainContent = ""
    tools: Items[CustomTool] = ()
    tool_choice: Annotated[ToolModeChoice | NamedToolChoice, ByField()] = ToolModeChoice(
        type="auto"
    )
    output_config: OutputConfig = Field(default_factory=OutputConfig)
    output_format: OutputFormat | None = None  # the older place of output_config.format
    thinking: ThinkingSwitch | None = None

    def to_chat(self) -> Chat:
        chat = self._with_tools(Chat(self._messages(), constraint=self._constraint()))
        chat = replace(self.with_options(chat), reasoning_effort=self._effort())
        return continuing(chat) if chat.messages[-1].role == "assistant" else chat

    def _messages(self) -> tuple[Message, ...]:
        if not self.messages:
            raise no_messages("messages")
        messages = []
        system = to_paragraphs(_without_billing_line(self.system), "system")
        if system:
            messages.append(Message("system", system, "system"))
        for message, param in with_params(self.messages, "messages"):
            messages += message.to_messages(param)
        return join_reminders(messages)

    def _constraint(self) -> Constraint | None:
        if self.output_config.format:
            return read_schema(self.output_config.format.schema_, "output_config.format.schema")
        if self.output_format:
            return read_schema(self.output_format.schema_, "output_format.schema")
        return None

    def _with_tools(self, chat: Chat) -> Chat:
        definitions = {
            param: tool.to_definition(param) for tool, param in with_params(self.tools, "tools")
        }
        choice = self.tool_choice
        return with_tools(
            chat,
            definitions,
            choice=choice.to_choice(),
            is_parallel=not choice.disable_parallel_tool_use,
        )

    def _effort(self) -> Effort:
        """Returns the reasoning effort. A model thinks only when asked to, as at Anthropic."""
        if self.thinking is None or self.thinking.type == "disabled":
            return "none"
        return self.output_config.effort or "high"


class MessagesRequest(CountTokensRequest):
    thinking: Thinking = Thinking(type="disabled")
    max_tokens: MaxTokens
    stop_sequences: Items[str] = ()
    temperature: SkipValidation[float | None] = sampling_field("temperature")
    top_p: SkipValidation[float | None] = sampling_field("top_p")
    top_k: SkipValidation[int | None] = sampling_field("top_k")
    stream: bool = False

    def to_sampling(self) -> Sampling:
        return Sampling(
            max_tokens=self.max_tokens,
            stop=self.stop_sequences,
            temperature=self.temperature,
            top_p=self.top_p,
            top_k=self.top_k,
            thinking_token_budget=self.thinking.budget_tokens,
            include_reasoning=self.thinking.display != "omitted",
        )


@dataclass(frozen=True)
class ParsedRequest:
    """What a request's body comes to, in the neutral types."""

    chat: Chat
    sampling: Sampling
    stream: bool


def read_request(body: Json) -> ParsedRequest:
    request = MessagesRequest.read(body)
    return ParsedRequest(request.to_chat(), request.to_sampling(), request.stream)


def read_chat(body: Json) -> Chat:
    return CountTokensRequest.read(body).to_chat()
