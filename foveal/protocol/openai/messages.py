"""The models of OpenAI's chat messages, and of the other fields that make a chat's prompt."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import Field
from typing_extensions import TypedDict

from foveal.config.processor_kwargs import ProcessorKwargs, read_processor_kwargs
from foveal.config.video_options import merge_sampling, read_video_options
from foveal.errors import RequestError
from foveal.protocol.chat import Chat, Message, Part
from foveal.protocol.openai.constraints import ConstraintFields
from foveal.protocol.openai.parts import ChatPart
from foveal.protocol.openai.parts import read_detail as read_detail
from foveal.protocol.openai.tools import (
    ChatAllowedTools,
    ChatTool,
    ChatToolChoice,
    PastToolCall,
    ToolMode,
    with_tools,
)
from foveal.protocol.reasoning import Effort
from foveal.protocol.request_model import (
    AnyObject,
    ByField,
    ByKind,
    Checked,
    Fields,
    Items,
    RequestModel,
    with_params,
)
from foveal.utils.validation import Integer

_REFUSED_IN_MESSAGE = {
    "audio": "is not supported. Send text.",
    "function_call": "is not supported. Use tool_calls.",
    # Ollama's clients send these.
    "images": "send images as image_url parts of content.",
    "image": "send images as image_url parts of content.",
    "image_url": "send images as image_url parts of content.",
}


class ChatMessage(RequestModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[str | Items[ChatPart], ByKind("a string or a list of parts")] = ""
    reasoning: str | None = None  # vLLM's newer name for reasoning_content
    tool_calls: Items[PastToolCall] = ()
    name: str | None = None
    tool_call_id: str | None = None
    reasoning_content: str | None = None

    @classmethod
    def prepare(cls, fields: Fields) -> None:
        for name, message in _REFUSED_IN_MESSAGE.items():
            if name in fields:
                raise RequestError(message, param=name)
        if fields.get("role") in ("assistant", "tool"):
            fields.setdefault("content", fields.get("refusal", ""))
        else:
            fields.setdefault("content", None)  # which is reported as missing

    def to_message(self, param: str) -> Message:
        reasoning = self.reasoning if self.reasoning_content is None else self.reasoning_content
        extras = {
            "name": self.name,
            "tool_call_id": self.tool_call_id,
            "reasoning_content": reasoning,
        }
        calls = with_params(self.tool_calls, f"{param}.tool_calls")
        return Message(
            role="system" if self.role == "developer" else self.role,
            parts=tuple(part for part in self._parts(f"{param}.content") if part != ""),
            param=param,
            tool_calls=tuple(call.to_call(call_param) for call, call_param in calls),
            extras={name: text for name, text in extras.items() if text is not None},
        )

    def _parts(self, param: str) -> list[Part]:
        if isinstance(self.content, str):
            return [self.content]
        return [
            part if isinstance(part, str) else part.to_part(part_param)
            for part, part_param in with_params(self.content, param)
        ]


# The next three only describe their fields. The readers in `config/` check them, since flags
# take the same values.
class VideoSampling(TypedDict, total=False):
    fps: float | list[float] | None
    num_frames: int | None


class MediaIoKwargs(TypedDict, total=False):
    video: VideoSampling | None


class MmProcessorKwargs(VideoSampling, total=False):
    min_pixels: int | None
    max_pixels: int | None
    size: dict[str, int | None] | None
    max_soft_tokens: int | None
    do_sample_frames: bool | None


class PromptOptions(RequestModel):
    """The fields beyond OpenAI's that shape a prompt. Every API that takes a chat accepts them."""

    max_image_tokens: Annotated[int, Checked(Integer(1))] | None = None
    mm_processor_kwargs: Annotated[
        ProcessorKwargs, Checked(read_processor_kwargs, json_type=MmProcessorKwargs)
    ] = Field(default_factory=lambda: ProcessorKwargs({}, {}))
    media_io_kwargs: Annotated[
        dict[str, float], Checked(read_video_options, json_type=MediaIoKwargs)
    ] = Field(default_factory=dict)
    chat_template_kwargs: AnyObject = Field(default_factory=dict)
    reasoning_effort: Effort | None = None
    cache_salt: str = ""

    def with_options(self, chat: Chat) -> Chat:
        processor_kwargs = self.mm_processor_kwargs
        return replace(
            chat,
            template_kwargs=self.chat_template_kwargs,
            max_image_tokens=self.max_image_tokens,
            image_limits=processor_kwargs.image_limits,
            video_options=merge_sampling(self.media_io_kwargs, processor_kwargs.video_options),
            reasoning_effort=self.reasoning_effort,
            cache_salt=self.cache_salt,
        )


class EndingOptions(RequestModel):
    """The fields that say what a prompt ends with."""

    continue_final_message: bool = False
    add_generation_prompt: bool | None = None

    def with_ending(self, chat: Chat) -> Chat:
        if self.continue_final_message and self.add_generation_prompt:
            raise RequestError(
                "cannot be used with add_generation_prompt. Set that to false.",
                param="continue_final_message",
            )
        if self.continue_final_message:
            return continuing(chat)
        if self.add_generation_prompt is False:
            return replace(chat, ending="closed turn")
        return chat


class ChatPrompt(EndingOptions, PromptOptions, ConstraintFields):
    """The fields of a chat request that make its prompt."""

    messages: Items[ChatMessage]
    tools: Items[ChatTool] = ()
    parallel_tool_calls: bool = True
    tool_choice: Annotated[
        ToolMode | Annotated[ChatToolChoice | ChatAllowedTools, ByField(default="function")],
        ByKind("one of auto, none, required"),
    ] = "auto"

    def to_chat(self) -> Chat:
        if not self.messages:
            raise no_messages("messages")
        messages = tuple(
            message.to_message(param) for message, param in with_params(self.messages, "messages")
        )
        chat = Chat(messages, constraint=self.to_constraint())
        return self.with_options(self.with_ending(self._with_tools(chat)))

    def _with_tools(self, chat: Chat) -> Chat:
        definitions = {
            f"{param}.function": tool.function for tool, param in with_params(self.tools, "tools")
        }
        choice = self.tool_choice
        return with_tools(
            chat,
            definitions,
            choice=choice if isinstance(choice, str) else choice.to_allowed(),
            is_parallel=self.parallel_tool_calls,
        )


def read_chat(request: Mapping[str, Any]) -> Chat:
    """Returns the chat in a request, and ignores its other fields."""
    return ChatPrompt.read(request).to_chat()


def with_extra_fields(chat: Chat, fields: Mapping[str, Any]) -> Chat:
    """Returns the chat with the `PromptOptions` among these fields."""
    return PromptOptions.read(fields).with_options(chat)


def continuing(chat: Chat) -> Chat:
    """Returns a chat whose answer goes on from its last message."""
    *before, last = chat.messages
    if before and last.role == "assistant" and not (last.parts or last.tool_calls):
        return replace(chat, messages=tuple(before))
    if last.tool_calls or not (last.parts and isinstance(last.parts[-1], str)):
        raise RequestError("has to end with text, for the answer to go on from.", param=last.param)
    return replace(chat, ending="open turn")


def no_messages(param: str) -> RequestError:
    return RequestError("is empty. Send at least one message.", param=param)
