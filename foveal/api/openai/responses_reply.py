"""The shape of a reply of the Responses API."""

from collections.abc import Iterable
from typing import Literal, NotRequired

from typing_extensions import TypedDict

from foveal.api.openai.replies import TokenLogprob
from foveal.api.wire_format import Json
from foveal.service.trace import Trace

Status = Literal["in_progress", "completed", "incomplete"]


class OutputText(TypedDict):
    type: Literal["output_text"]
    text: str
    annotations: list[object]
    logprobs: Iterable[TokenLogprob]


class ReasoningText(TypedDict):
    type: Literal["reasoning_text"]
    text: str


class OutputMessage(TypedDict):
    id: str
    type: Literal["message"]
    role: Literal["assistant"]
    content: list[OutputText]
    status: Status


class OutputReasoning(TypedDict):
    id: str
    type: Literal["reasoning"]
    summary: list[object]
    content: list[ReasoningText]
    status: Status


class OutputCall(TypedDict):
    id: str
    call_id: str
    name: str
    namespace: NotRequired[str]
    status: Status


class OutputFunctionCall(OutputCall):
    type: Literal["function_call"]
    arguments: str


class OutputCustomToolCall(OutputCall):
    type: Literal["custom_tool_call"]
    input: str


OutputItem = OutputMessage | OutputReasoning | OutputFunctionCall | OutputCustomToolCall


class InputTokensDetails(TypedDict):
    cached_tokens: int
    cache_write_tokens: int
    image_tokens: int


class OutputTokensDetails(TypedDict):
    reasoning_tokens: int


class ResponseUsage(TypedDict):
    input_tokens: int
    input_tokens_details: InputTokensDetails
    output_tokens: int
    output_tokens_details: OutputTokensDetails
    total_tokens: int


class IncompleteDetails(TypedDict):
    reason: str


class ResponseFailure(TypedDict):
    code: str
    message: str


class ResponseState(TypedDict):
    id: str
    object: Literal["response"]
    created_at: int
    model: str
    status: Status | Literal["failed"]
    output: list[OutputItem]
    error: ResponseFailure | None
    incomplete_details: IncompleteDetails | None
    usage: ResponseUsage | None
    store: bool


class Echo(TypedDict):
    """The request's fields that a response repeats."""

    instructions: str | None
    max_output_tokens: int | None
    metadata: Json
    parallel_tool_calls: bool
    previous_response_id: str | None
    temperature: float | None
    text: Json
    tool_choice: str | Json
    tools: list[Json]
    top_p: float | None
    truncation: str


class Response(ResponseState, Echo):
    pass


class InputTokenCount(TypedDict):
    object: Literal["response.input_tokens"]
    input_tokens: int


def describe_usage(trace: Trace) -> ResponseUsage:
    return {
        "input_tokens": trace.prompt_tokens,
        "input_tokens_details": {
            "cached_tokens": trace.cached_tokens,
            "cache_write_tokens": trace.prompt_tokens - trace.cached_tokens,
            "image_tokens": trace.image_tokens,
        },
        "output_tokens": trace.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": trace.reasoning_tokens},
        "total_tokens": trace.prompt_tokens + trace.completion_tokens,
    }
